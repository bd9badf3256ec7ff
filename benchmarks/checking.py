"""Time `maskrcnn check` beside an earlier commit, on generated sets of growing size."""

import argparse
import io
import json
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from PIL import Image
from release import Turn, compare, unpack
from timing import CPU, describe

_SIZE, _OBJECTS = (320, 240), 5


def write_data(top: Path, form: str, count: int) -> None:
    """A tenth of the images are for validation. No two are identical."""
    rng = np.random.default_rng(0)
    for split, images in (("train", count - count // 10), ("val", count // 10)):
        listed, objects = [], []
        for folder in ("images", "labels") if form == "yolo" else ("images",):
            (top / split / folder).mkdir(parents=True)
        for number in range(images):
            path = top / split / f"images/{split}{number}.jpg"
            noise = rng.integers(256, size=(6, 8, 3), dtype=np.uint8)
            Image.fromarray(noise).resize(_SIZE, Image.Resampling.NEAREST).save(path)
            boxes = rng.integers((1, 1, 20, 20), (200, 140, 90, 90), (_OBJECTS, 4))
            if form == "yolo":
                shares = np.hstack([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]]) / (_SIZE * 2)
                lines = "".join("0 {:.6f} {:.6f} {:.6f} {:.6f}\n".format(*s) for s in shares)
                (top / split / f"labels/{path.stem}.txt").write_text(lines)
            elif form == "voc":
                path.with_suffix(".xml").write_text(_voc(boxes.tolist()))
            else:
                listed += [{"id": number, "file_name": path.name, "width": 320, "height": 240}]
                objects += [
                    {"image_id": number, "category_id": 1, "bbox": b, "area": b[2] * b[3]}
                    for b in boxes.tolist()
                ]
        if listed:
            objects = [one | {"id": n, "iscrowd": 0} for n, one in enumerate(objects, 1)]
            classes = [{"id": 1, "name": "nut"}]
            content = {"images": listed, "annotations": objects, "categories": classes}
            (top / split / "_annotations.coco.json").write_text(json.dumps(content))
    if form == "yolo":
        (top / "data.yaml").write_text("train: train/images\nval: val/images\nnames: [nut]\n")


def _voc(boxes: list[list[int]]) -> str:
    objects = "".join(
        f"<object><name>nut</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
        f"<xmax>{x + width}</xmax><ymax>{y + height}</ymax></bndbox></object>"
        for x, y, width, height in boxes
    )
    return f"<annotation><size><width>320</width><height>240</height></size>{objects}</annotation>"


def checking(top: Path, turn: Turn) -> None:
    """A round is one command, without the start of Python."""
    from maskrcnn_benchmark.cli import main

    while True:
        with redirect_stdout(io.StringIO()) as printed:
            main(["check", str(top), "--json"])
        sets = json.loads(printed.getvalue())["sets"]
        turn(f"{sum(found['contents']['objects'] for found in sets)} objects")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="0977576", help="default: %(default)s")
    parser.add_argument("--formats", nargs="+", default=["coco", "voc", "yolo"])
    parser.add_argument("--images", nargs="+", type=int, default=[2_000, 20_000])
    arguments = parser.parse_args()
    print(f"{describe(CPU)}\nTime of the working tree over that of {arguments.commit}:")
    with tempfile.TemporaryDirectory() as folder:
        earlier = unpack(arguments.commit, Path(folder, "earlier"))
        for form in arguments.formats:
            for count in arguments.images:
                write_data(top := Path(folder, f"{form}_{count}"), form, count)
                print(compare(f"{form} {count}", checking, earlier, top, 0), flush=True)


if __name__ == "__main__":
    main()
