"""Score a checkpoint and its ONNX files on the same images, and time int8 against float32.

Exits non-zero if the float32 file's scores differ from the checkpoint's.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from timing import CPU, SHARED, describe, race, versus

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.data.media.images import read_image
from maskrcnn_benchmark.export.runtime import Session

_MOST_GAP, _TIMED_IMAGES = 0.005, 8


def detect(session: Session, images: list[np.ndarray]) -> None:
    for image in images:
        session(image)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--data", type=Path, default=SHARED / "data/balloon")
    arguments = parser.parse_args()
    print(describe(CPU))
    eager = Detector.load(arguments.checkpoint, {"DTYPE": "float32"}, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        files = {
            "int8": eager.export(Path(folder, "int8.onnx"), int8=True, data=arguments.data),
            "float32": eager.export(Path(folder, "float32.onnx")),
        }
        sessions = {name: Session(str(path)) for name, path in files.items()}
        detectors = {"eager": eager} | {name: Detector.load(path) for name, path in files.items()}

    scores = {}
    for name, detector in detectors.items():
        (tasks,) = detector.evaluate(arguments.data).values()
        scores[name] = np.array([metrics["AP"] for metrics in tasks.values()])
        print(f"{name:8}", *(f"{task} AP {ap:.4f}" for task, ap in zip(tasks, scores[name])))
    images = list(map(read_image, sorted(arguments.data.rglob("*.jpg"))[:_TIMED_IMAGES]))
    times = race({name: partial(detect, one, images) for name, one in sessions.items()}, 5)
    print(f"int8 on {len(images)} images: {versus(times, 'float32')}")
    if np.abs(scores["eager"] - scores["float32"]).max() > _MOST_GAP:
        sys.exit(f"The float32 file is more than {_MOST_GAP} from the checkpoint")


if __name__ == "__main__":
    main()
