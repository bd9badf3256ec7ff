"""Generated data sets of kinds that the balloons and BCCD are not: objects laid over photographs.

`python benchmarks/generated.py FOLDER` writes them all.
"""

import colorsys
import functools
import json
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from timing import COCO, SHARED

_SIZE, _IMAGES = (512, 384), {"train": 120, "val": 50}
_BOXES_SIZE = (320, 240)
_BOXES_PER_IMAGE = 5


@dataclass(frozen=True)
class Kind:
    classes: int
    widths: tuple[float, float]
    stretch: tuple[float, float]
    """Height over width."""
    most: int
    points: tuple[int, ...] = ()
    """A class is a star with one of these counts, and a hue if there are more classes than that.
    Without them it is one of CIFAR-10's, which only pretrained features tell apart."""
    lengths: tuple[float, float] | None = None
    """With these, an object is a curve of such a length, and of one of the `widths`."""


KINDS = {
    "tall": Kind(2, (18, 50), (3, 7), 6, (3, 6)),
    "small": Kind(2, (12, 28), (0.8, 1.25), 20, (3, 6)),
    "many": Kind(24, (40, 130), (0.7, 1.4), 6, (3, 4, 5, 8)),
    "things": Kind(10, (70, 150), (0.8, 1.25), 9),
    "curves": Kind(1, (2, 4), (1, 1), 3, lengths=(200, 400)),
}


@functools.cache
def _cifar(split: str) -> list[list[bytes]]:
    classes: dict[str, list[bytes]] = {}
    with tarfile.open(SHARED / "data/cifar10_subset.tar.xz") as archive:
        for file in archive:
            if file.isfile() and ("/train/" in file.name) == (split == "train"):
                content = archive.extractfile(file).read()
                classes.setdefault(Path(file.name).parent.name, []).append(content)
    return [classes[name] for name in sorted(classes)]


def _star(kind: Kind, label: int, box: np.ndarray, canvas: np.ndarray, rng) -> dict:
    hues = kind.classes // len(kind.points)
    points = kind.points[label // hues]
    angles = rng.uniform(0, 2 * np.pi) + np.arange(2 * points) * np.pi / points
    unit = np.stack([np.cos(angles), np.sin(angles)], 1) * np.resize([1, 0.6], 2 * points)[:, None]
    outline = (unit - unit.min(0)) / np.ptp(unit, axis=0) * box[2:] + box[:2]
    hue = (label % hues + rng.random() * (0.3 if hues > 1 else 1)) / hues
    colour = 255 * np.array(colorsys.hsv_to_rgb(hue, *rng.uniform(0.4, 1, 2)))
    solid = canvas.copy()
    cv2.fillPoly(solid, [np.int32(16 * (outline - 0.5))], colour.tolist(), cv2.LINE_AA, 4)
    cv2.addWeighted(solid, 0.7, canvas, 0.3, 0, canvas)
    return {"segmentation": [outline.ravel().tolist()]}


def _curve(kind: Kind, canvas: np.ndarray, rng) -> dict:
    """Draw a line that bends at random, in any colour, and return its label."""
    while True:
        bends = np.interp(np.linspace(0, 5, 80), np.arange(6), rng.normal(0, 0.04, 6))
        angles = rng.uniform(0, 2 * np.pi) + bends.cumsum()
        along = np.stack([np.cos(angles), np.sin(angles)], 1)
        middle = (along * rng.uniform(*kind.lengths) / len(along)).cumsum(0)
        room = np.subtract(_SIZE, 8) - np.ptp(middle, axis=0)
        if (room > 0).all():
            break
    middle += 4 + rng.uniform(0, room) - middle.min(0)
    across = along[:, ::-1] * (1, -1) * rng.uniform(*kind.widths) / 2
    outline = np.vstack([middle + across, (middle - across)[::-1]])
    # OpenCV draws a polygon a pixel too wide, so it draws on a finer grid.
    fine = np.zeros((_SIZE[1] * 8, _SIZE[0] * 8), np.uint8)
    cv2.fillPoly(fine, [np.int32(16 * (8 * outline - 0.5))], 255, cv2.LINE_8, 4)
    cover = 0.7 / 255 * cv2.resize(fine, _SIZE, interpolation=cv2.INTER_AREA)[..., None]
    colour = 255 * np.array(colorsys.hsv_to_rgb(rng.random(), *rng.uniform(0.4, 1, 2)))
    canvas[:] = cover * colour + (1 - cover) * canvas
    box = [*outline.min(0).tolist(), *np.ptp(outline, axis=0).tolist()]
    return {"category_id": 1, "bbox": box, "segmentation": [outline.ravel().tolist()]}


def _draw(kind: Kind, split: str, canvas: np.ndarray, rng) -> list[dict]:
    """Curves may cross. Other objects overlap by at most a fifth of a box."""
    if kind.lengths:
        return [_curve(kind, canvas, rng) for _ in range(rng.integers(kind.most) + 1)]
    taken, objects = np.zeros(_SIZE[::-1], bool), []
    for label in rng.integers(kind.classes, size=rng.integers(kind.most) + 1).tolist():
        sides = np.int64(rng.uniform(*kind.widths) * np.array([1, rng.uniform(*kind.stretch)]))
        x, y, width, height = box = np.hstack([rng.integers(_SIZE - sides), sides])
        if taken[window := np.s_[y : y + height, x : x + width]].mean() > 0.2:
            continue
        taken[window] = True
        objects.append({"category_id": label + 1, "bbox": box.tolist()})
        if kind.points:
            objects[-1] |= _star(kind, label, box, canvas, rng)
        else:
            files = _cifar(split)[label]
            picture = cv2.imdecode(np.frombuffer(files[rng.integers(len(files))], np.uint8), 1)
            canvas[window] = cv2.resize(picture, sides.tolist(), interpolation=cv2.INTER_CUBIC)
    return objects


def write(name: str, folder: Path) -> Path:
    """In COCO's layout."""
    kind, rng = KINDS[name], np.random.default_rng(0)
    (folder / "annotations").mkdir(parents=True)
    for split, count in _IMAGES.items():
        (folder / split).mkdir()
        photos, images, objects = sorted((COCO / f"{split}2017").glob("*.jpg")), [], []
        for n in range(count):
            canvas = cv2.resize(cv2.imread(str(photos[n % len(photos)])), _SIZE)
            for one in _draw(kind, split, canvas, rng):
                objects.append(one | {"id": len(objects), "image_id": n})
            cv2.imwrite(str(folder / split / f"{n}.jpg"), canvas)
            images.append({"id": n, "file_name": f"{n}.jpg", "width": _SIZE[0], "height": _SIZE[1]})
        classes = [{"id": n + 1, "name": f"class {n}"} for n in range(kind.classes)]
        content = {"images": images, "annotations": objects, "categories": classes}
        (folder / f"annotations/instances_{split}.json").write_text(json.dumps(content))
    return folder


def write_boxes(top: Path, form: str, count: int) -> None:
    """Write `count` distinct noise images with boxes, in a format. A tenth are for validation."""
    rng = np.random.default_rng(0)
    for split, images in (("train", count - count // 10), ("val", count // 10)):
        listed, objects = [], []
        for folder in ("images", "labels") if form == "yolo" else ("images",):
            (top / split / folder).mkdir(parents=True)
        for number in range(images):
            path = top / split / f"images/{split}{number}.jpg"
            noise = rng.integers(256, size=(6, 8, 3), dtype=np.uint8)
            Image.fromarray(noise).resize(_BOXES_SIZE, Image.Resampling.NEAREST).save(path)
            boxes = rng.integers((1, 1, 20, 20), (200, 140, 90, 90), (_BOXES_PER_IMAGE, 4))
            if form == "yolo":
                shares = np.hstack([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]]) / (
                    _BOXES_SIZE * 2
                )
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


if __name__ == "__main__":
    for name in KINDS:
        write(name, Path(sys.argv[1], name))
