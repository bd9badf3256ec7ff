"""Time each way to predict beside an earlier commit, and check that both find the same objects.

A command is timed from its start to its end. MODEL must be one that both sides can load.
"""

import argparse
import compileall
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pycocotools.mask
import release
from PIL import Image
from timing import CPU, SHARED, describe

_SIDES = "now", "earlier"
_DATA = SHARED / "data"
_PHOTO_FOLDERS = "hit_uav/JPEGImages", "coco/val2017", "balloon/train"
_LARGE_PHOTOS = 24
_LARGE_SIZE = 4000, 3000
_MOSAIC_SIDE = 5
_LISTED_IMAGES = 16
_SURE_SCORE = 0.55
"""The threshold is 0.5, so rounding may move a weaker detection to its other side."""
_SAME_IOU = 0.75
_LEAST_SAME = 0.98


@dataclass
class Bench:
    """The two trees, the model with its overrides, and the inputs."""

    trees: dict[str, Path]
    folder: Path
    model: str
    overrides: list[str]
    photos: list[Path]
    video: Path
    data: Path
    rounds: int
    has_differed: bool = False

    def seconds(self, side: str, *words: object) -> float:
        """The time of one Python process on a side's tree."""
        started = time.perf_counter()
        command = [sys.executable, *map(str, words)]
        done = subprocess.run(command, cwd=self.trees[side], capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
        return time.perf_counter() - started

    def race(self, name: str, *words: object, rounds: int = 1) -> tuple[float, float]:
        """Each side's median time for a command. The word OUT stands for a new path."""
        laps = defaultdict(list)
        for number in range(rounds * self.rounds):
            for side in _SIDES[:: -1 if number % 2 else 1]:
                output = self.output(name, side)
                shutil.rmtree(output, ignore_errors=True)
                filled = [str(word).replace("OUT", str(output)) for word in words]
                laps[side].append(self.seconds(side, "-m", "maskrcnn_benchmark", *filled))
        return statistics.median(laps["now"]), statistics.median(laps["earlier"])

    def output(self, name: str, side: str) -> Path:
        return self.folder / f"{name}-{side}"

    def copies(self, name: str, files: Sequence[Path]) -> Path:
        """A folder with these files, which may repeat."""
        folder = self.folder / name
        if not folder.exists():
            folder.mkdir()
            for number, file in enumerate(files):
                shutil.copyfile(file, folder / f"{number:04d}{file.suffix}")
        return folder


def _ratio(now: float, earlier: float) -> str:
    return f"{now / earlier:.3f}  {now:.3g} s against {earlier:.3g} s"


def _records(folder: Path) -> dict[tuple, list[dict]]:
    """A command's detections, by image, frame and class."""
    groups = defaultdict(list)
    for record in json.loads((folder / "predictions.json").read_bytes()):
        groups[record["file_name"], record.get("frame"), record["category_id"]].append(record)
    return groups


def _same_objects(bench: Bench, name: str) -> str:
    """Count either side's sure detections that the other has too, by mask if they have one."""
    sides = [_records(bench.output(name, side)) for side in _SIDES]
    same = 0
    total = 0
    for own, other in (sides, sides[::-1]):
        for key, records in own.items():
            shapes = [record.get("segmentation", record["bbox"]) for record in other.get(key, ())]
            for record in (record for record in records if record["score"] >= _SURE_SCORE):
                shape = record.get("segmentation", record["bbox"])
                overlaps = pycocotools.mask.iou([shape], shapes, [0] * len(shapes))
                same += np.max(overlaps, initial=0) >= _SAME_IOU
                total += 1
    bench.has_differed |= same < _LEAST_SAME * total
    return f"{same} of both sides' {total} objects are the same"


def _predict(bench: Bench, name: str, given: Path, *flags: str, rounds: int = 1) -> str:
    words = "predict", bench.model, given, *flags, "--output", "OUT", *bench.overrides
    return f"{_ratio(*bench.race(name, *words, rounds=rounds))}; {_same_objects(bench, name)}"


def photos(bench: Bench, name: str, *flags: str) -> str:
    return _predict(bench, name, bench.copies("photos", bench.photos), *flags)


def large_photos(bench: Bench, name: str) -> str:
    folder = bench.folder / name
    folder.mkdir()
    for number, file in enumerate(bench.photos[:_LARGE_PHOTOS]):
        Image.open(file).convert("RGB").resize(_LARGE_SIZE).save(folder / f"{number}.jpg")
    return _predict(bench, name, folder, "--no-tiles")


def tiles(bench: Bench, name: str, *flags: str) -> str:
    width, height = Image.open(bench.photos[0]).size
    mosaic = Image.new("RGB", (_MOSAIC_SIDE * width, _MOSAIC_SIDE * height))
    for number, file in enumerate(islice(cycle(bench.photos), _MOSAIC_SIDE**2)):
        row, column = divmod(number, _MOSAIC_SIDE)
        mosaic.paste(Image.open(file).resize((width, height)), (column * width, row * height))
    mosaic.save(bench.folder / "mosaic.jpg", quality=95)
    return _predict(bench, name, bench.folder / "mosaic.jpg", "--tiles", *flags)


def video(bench: Bench, name: str, *flags: str) -> str:
    return _predict(bench, name, bench.video, *flags)


def one_image(bench: Bench, name: str) -> str:
    """Also against the least that any program needs: to import torch, and one pass of the model."""
    words = "predict", bench.model, bench.photos[0], "--output", "OUT", *bench.overrides
    now, earlier = bench.race(name, *words, rounds=3)
    importing = statistics.median(bench.seconds("now", "-c", "import torch") for _ in range(3))
    with release.running(bench.trees["now"], partial(_detecting, 1), bench) as side:
        one_pass = side.recv()[1]
    floor = importing + one_pass
    return (
        f"{_ratio(now, earlier)}; {now / floor:.2f} times importing torch ({importing:.3g} s) and "
        f"the model's first pass ({one_pass:.3g} s)"
    )


def _detecting(count: int, bench: Bench, turn: release.Turn) -> None:
    """A round is `Detector.predict` on one array, or on a list. Its note is its seconds."""
    from maskrcnn_benchmark import Detector

    detector = Detector.load(bench.model, bench.overrides)
    images = [np.asarray(Image.open(file).convert("RGB")) for file in bench.photos[:count]]
    while True:
        started = time.perf_counter()
        detector.predict(images if count > 1 else images[0])
        turn(round(time.perf_counter() - started, 3))


def detector(bench: Bench, name: str, count: int) -> str:
    row = partial(_detecting, count)
    line = release.compare(name, row, bench.trees["earlier"], bench, 6 * bench.rounds)
    return line.removeprefix(name).partition(";")[0].strip()


def scoring(bench: Bench, name: str) -> str:
    words = "test", bench.model, "--data", bench.data, "--output", "OUT", *bench.overrides
    return _ratio(*bench.race(name, *words))


def report(bench: Bench, name: str) -> str:
    """Each side reports on its own test."""
    if not bench.output("test", "now").exists():
        scoring(bench, "test")
    command = "-m", "maskrcnn_benchmark", "report"
    return _ratio(*(bench.seconds(side, *command, bench.output("test", side)) for side in _SIDES))


def export(bench: Bench, name: str) -> str:
    words = "export", bench.model, "--output", "OUT/model.onnx", *bench.overrides
    return _ratio(*bench.race(name, *words))


ROWS = {
    "one-image": (one_image,),
    "photos": (photos,),
    "photos-undrawn": (photos, "--no-pictures"),
    "large-photos": (large_photos,),
    "tiles": (tiles,),
    "tiles-undrawn": (tiles, "--no-pictures"),
    "video": (video,),
    "video-undrawn": (video, "--no-pictures"),
    "detector-one": (detector, 1),
    "detector-many": (detector, _LISTED_IMAGES),
    "test": (scoring,),
    "report": (report,),
    "export": (export,),
}
"""Each row's function, and its further arguments."""


def _photos_in(folders: Sequence[Path], count: int) -> list[Path]:
    """The folders' photos in turn, and again from the start until there are `count`."""
    suffixes = ".jpg", ".jpeg", ".png"
    files = [file for folder in folders for file in sorted(folder.resolve().iterdir())]
    return list(islice(cycle(file for file in files if file.suffix.lower() in suffixes), count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="any name that git knows")
    parser.add_argument("models", nargs="+", metavar="MODEL", help="each gets a table")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    folders = [_DATA / name for name in _PHOTO_FOLDERS]
    parser.add_argument("--photos", nargs="+", type=Path, default=folders, metavar="DIR")
    parser.add_argument("--count", type=int, default=300, help="of photos")
    parser.add_argument("--video", type=Path, default=_DATA / "cars.mp4")
    parser.add_argument("--data", type=Path, default=_DATA / "hit_uav", help="with MODEL's classes")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY VALUE", help="overrides")
    arguments = parser.parse_args()
    print(describe(CPU))
    has_differed = False
    with tempfile.TemporaryDirectory() as top:
        earlier = release.unpack(arguments.commit, Path(top, "earlier"))
        trees = {"now": release.CHECKOUT, "earlier": earlier}
        for tree in trees.values():  # As installing does.
            compileall.compile_dir(tree / "maskrcnn_benchmark", quiet=1)
        for model in arguments.models:
            bench = Bench(
                trees,
                folder=Path(tempfile.mkdtemp(dir=top)),
                model=model if "://" in model else str(Path(model).resolve()),
                overrides=arguments.set,
                photos=_photos_in(arguments.photos, arguments.count),
                video=arguments.video.resolve(),
                data=arguments.data.resolve(),
                rounds=arguments.rounds,
            )
            print(f"Time of the working tree over that of {arguments.commit}, with {model}:")
            for name in arguments.rows:
                function, *more = ROWS[name]
                print(f"{name:15} {function(bench, name, *more)}", flush=True)
            has_differed |= bench.has_differed
    if has_differed:
        sys.exit("The two sides find different objects.")


if __name__ == "__main__":
    main()
