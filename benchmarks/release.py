"""Time the working tree beside an earlier commit on the CPU, through public names only.

Each row starts a process for each side, and the two take turns at the same work. The package is
imported inside those processes alone, so each gets its own tree's.
"""

import argparse
import io
import json
import logging
import multiprocessing
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import generated
import numpy as np
import torch
from PIL import Image
from timing import COCO, CPU, SHARED, describe

CHECKOUT = Path(__file__).resolve().parents[1]
_KERNELS = "maskrcnn_benchmark/layers/_kernels.so"
_MASK_RCNN, _RETINANET = "e2e_mask_rcnn_R_18_FPN_1x", "retinanet/retinanet_R-50-FPN_1x"
_THRESHOLD = "MODEL.ROI_HEADS.SCORE_THRESH"
_IMAGES, _DETECTIONS, _FEWEST_ROUNDS = 2, 40, 3
_SETTINGS = {
    "SEED": 0,
    "DTYPE": "float32",
    "OUTPUT_DIR": "",
    "MODEL.DEVICE": "cpu",
    "MODEL.WEIGHT": "",
    "INPUT.MIN_SIZE_TRAIN": [320],
    "INPUT.MIN_SIZE_TEST": 320,
    "INPUT.PIXEL_STD": [57.0] * 3,
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.BASE_LR": 0,  # Both sides keep the same weights, and so sample the same RoIs.
    "TEST.IMS_PER_BATCH": 1,
}

Turn = Callable[[Any], None]
"""Ends a round with a note of what it found, and waits for the next."""
Row = Callable[[Any, Turn], None]


@dataclass
class Work:
    folder: Path
    images: list[Path]
    overrides: list[Any]
    threshold: float = 0.0

    @property
    def checkpoint(self) -> Path:
        return self.folder / "run/model_final.pth"

    def config(self, name: str, *overrides: Any) -> Any:
        from maskrcnn_benchmark.config import load_config

        return load_config(name, [*self.overrides, *overrides])

    def pixels(self) -> list[np.ndarray]:
        return [np.asarray(Image.open(file).convert("RGB")) for file in self.images]


def make_checkpoint(work: Work, turn: Turn) -> None:
    """Save seeded weights, and find the threshold that leaves a trained model's detection count."""
    from maskrcnn_benchmark import Detector
    from maskrcnn_benchmark.engine.training import train

    run = work.checkpoint.parent
    train(work.config(_MASK_RCNN, "OUTPUT_DIR", str(run), "SOLVER.MAX_ITER", 1), 0, False, True)
    if json.loads((run / "summary.json").read_bytes())["operators"] != "native":
        sys.exit(f"The earlier commit has no working {_KERNELS}.")
    found = Detector.load(work.checkpoint, {_THRESHOLD: 0}, device="cpu").predict(work.images, 0)
    scores = np.sort(np.concatenate([each.scores for each in found]))[::-1]
    turn(float(scores[: _DETECTIONS * len(found)][-1]))


def training_step(name: str, overrides: list[Any], work: Work, turn: Turn) -> None:
    """A round is one step of `train`, with the reading of its batch."""
    from maskrcnn_benchmark.engine.training import train
    from maskrcnn_benchmark.extend import HOOKS, Hook

    class TakeTurns(Hook):
        def after_step(self, trainer: Any, record: Any) -> None:
            turn(f"loss {float(sum(record.losses.values())):.3f}")

    HOOKS.register("take_turns")(lambda cfg: TakeTurns())
    train(work.config(name, *overrides, "SOLVER.HOOKS", ["take_turns"]), 0, False, True)


def scoring(work: Work, turn: Turn) -> None:
    """A round is `test`, from the image files to their scores."""
    from maskrcnn_benchmark.engine.tester import test
    from maskrcnn_benchmark.modeling.detector import build_detection_model
    from maskrcnn_benchmark.utils.checkpoint import DetectronCheckpointer

    cfg = work.config(_MASK_RCNN, _THRESHOLD, work.threshold)
    model = build_detection_model(cfg)
    DetectronCheckpointer(cfg, model).load(str(work.checkpoint))
    while True:
        ((_, records),) = test(cfg, model, False) or ()
        turn(f"{len(records['segm'])} detections")


def predicting(work: Work, turn: Turn) -> None:
    from maskrcnn_benchmark import Detector

    detector = Detector.load(work.checkpoint, {_THRESHOLD: work.threshold}, device="cpu")
    images = work.pixels()
    while True:
        turn(f"{sum(len(detector.predict(image, 0).masks) for image in images)} detections")


def exported(work: Work, turn: Turn) -> None:
    import onnxruntime

    tree, file = sys.path[0], Path(tempfile.mkdtemp(dir=work.folder), "model.onnx")
    command = ["export", work.checkpoint, "--output", file, _THRESHOLD, work.threshold]
    command = [sys.executable, "-m", "maskrcnn_benchmark", *map(str, command)]
    subprocess.run(command, cwd=tree, check=True, stdout=subprocess.DEVNULL)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # The other side is next.
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    images = work.pixels()
    while True:
        turn(f"{sum(len(session.run(None, {'image': image})[0]) for image in images)} detections")


_RETINANET_SETTINGS = ["MODEL.BACKBONE.CONV_BODY", "R-18-FPN-RETINANET"]
_SMALL_RECIPE = {
    "DTYPE": "auto",
    "SOLVER.IMS_PER_BATCH": 4,
    "MODEL.ROI_BOX_HEAD.NUM_CLASSES": 2,
    "DATASETS.TEST": [],
    "DATASETS.TRAIN": [str(SHARED / "data/balloon/annotations/instances_train.json")],
}


def small_step(work: Work, turn: Turn) -> None:
    """Both sides follow the earlier commit's small recipe, on the balloons."""
    recipe = str(work.folder / "earlier/configs/finetune/mask_rcnn_R_18_FPN_cpu.yaml")
    training_step(recipe, [word for pair in _SMALL_RECIPE.items() for word in pair], work, turn)


def checking(top: Path, turn: Turn) -> None:
    """A round is one command, without the start of Python."""
    from maskrcnn_benchmark.cli import main

    while True:
        with redirect_stdout(io.StringIO()) as printed:
            main(["check", str(top), "--json"])
        sets = json.loads(printed.getvalue())["sets"]
        turn(f"{sum(found['contents']['objects'] for found in sets)} objects")


ROWS: dict[str, Row] = {
    "small-step": small_step,
    "maskrcnn-step": partial(training_step, _MASK_RCNN, []),
    "retinanet-step": partial(training_step, _RETINANET, _RETINANET_SETTINGS),
    "test": scoring,
    "predict": predicting,
    "onnx": exported,
}
CHECK_ROWS = ("check-coco", "check-voc", "check-yolo")
"""The rows that time `maskrcnn check` on a generated data set of that format."""


def _serve(tree: Path, row: Row, work: Any, pipe: Connection) -> None:
    sys.path.insert(0, str(tree))
    import maskrcnn_benchmark

    assert Path(maskrcnn_benchmark.__file__).is_relative_to(tree), maskrcnn_benchmark.__file__
    logging.disable(logging.WARNING)
    started = time.perf_counter()

    def turn(note: Any) -> None:
        nonlocal started
        pipe.send((time.perf_counter() - started, note))
        pipe.recv()
        started = time.perf_counter()

    row(work, turn)


@contextmanager
def running(tree: Path, row: Row, work: Any) -> Iterator[Connection]:
    """Start `row` on `tree`. It sends (seconds, note) after each round, and waits for a message."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(tree, row, work, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    except EOFError:
        sys.exit("A side failed; its error is above.")
    finally:
        process.kill()
        process.join()


def compare(name: str, row: Row, earlier: Path, work: Any, seconds: float) -> str:
    """The row's line. Two rounds of warm-up are not counted, and the sides go first in turn."""
    with ExitStack() as stack:
        sides = [stack.enter_context(running(t, row, work)) for t in (CHECKOUT, earlier)]
        notes = [side.recv()[1] for side in sides]

        def lap(side: Connection) -> float:
            side.send(None)
            return side.recv()[0]

        for side in sides:
            lap(side)
        laps: list[list[float]] = []
        while len(laps) < _FEWEST_ROUNDS or np.sum(laps) < seconds:
            order = -1 if len(laps) % 2 else 1
            laps.append([lap(side) for side in sides[::order]][::order])
    now, before = np.median(laps, 0)
    low, middle, high = statistics.quantiles([a / b for a, b in laps], method="inclusive")
    return (
        f"{name:15} {middle:.3f} ({low:.3f} to {high:.3f})  {now:.3g} s against {before:.3g} s, "
        f"{len(laps)} rounds; {notes[0]} against {notes[1]}"
    )


def unpack(commit: str, folder: Path) -> Path:
    if not (CHECKOUT / _KERNELS).is_file():
        sys.exit(f"{_KERNELS} is missing. Build it with `pip install -e .`.")
    archive = subprocess.check_output(["git", "archive", commit], cwd=CHECKOUT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    if subprocess.check_output(["git", "diff", "--name-only", commit, "csrc"], cwd=CHECKOUT):
        # Its code would call today's kernels with other arguments.
        build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        subprocess.run(build, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    else:
        shutil.copy(CHECKOUT / _KERNELS, folder / _KERNELS)
    return folder


def _work(folder: Path, overrides: list[str]) -> Work:
    """Train on the COCO sample, and predict on its first validation images."""
    content = json.loads((COCO / "annotations/instances_val2017.json").read_bytes())
    content["images"] = content["images"][:_IMAGES]
    ids = {image["id"] for image in content["images"]}
    content["annotations"] = [item for item in content["annotations"] if item["image_id"] in ids]
    few = folder / "annotations/instances_val2017.json"
    few.parent.mkdir()
    few.write_text(json.dumps(content))
    (folder / "val2017").mkdir()
    names = [f"val2017/{image['file_name']}" for image in content["images"]]
    images = [shutil.copyfile(COCO / name, folder / name) for name in names]
    training = COCO / "annotations/instances_train2017.json"
    settings = _SETTINGS | {"DATASETS.TRAIN": [str(training)], "DATASETS.TEST": [str(few)]}
    return Work(folder, images, [*(word for pair in settings.items() for word in pair), *overrides])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="any name that git knows, such as HEAD~3")
    parser.add_argument("--rows", nargs="+", choices=[*ROWS, *CHECK_ROWS], default=list(ROWS))
    parser.add_argument("--images", type=int, default=2000, help="in the check rows' data")
    parser.add_argument("--seconds", type=float, default=18, help="of timed rounds in each row")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY VALUE", help="overrides")
    arguments = parser.parse_args()
    print(f"{describe(CPU)}\nTime of the working tree over that of {arguments.commit}:")
    print(f"{'row':15} median (quartiles)", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        earlier = unpack(arguments.commit, Path(folder, "earlier"))
        work = _work(Path(folder), arguments.set)
        if ROWS.keys() & arguments.rows:
            with running(earlier, make_checkpoint, work) as side:
                work.threshold = side.recv()[1]
        for name in arguments.rows:
            if name in CHECK_ROWS:
                data = Path(folder, name)
                generated.write_boxes(data, name.removeprefix("check-"), arguments.images)
                line = compare(name, checking, earlier, data, arguments.seconds)
            else:
                line = compare(name, ROWS[name], earlier, work, arguments.seconds)
            print(line, flush=True)


if __name__ == "__main__":
    main()
