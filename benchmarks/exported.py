"""Score checkpoints and their default and static ONNX files, in onnxruntime and in OpenVINO.

Exits non-zero if a float32 file's scores differ from its checkpoint's.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from timing import CPU, describe, race, versus

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.data.media.images import read_image
from maskrcnn_benchmark.export.runtime import Session

_MOST_GAP, _TIMED_IMAGES = 0.005, 8


def score(name: str, detector: Detector, data: Path | None) -> np.ndarray:
    """Print and return the AP of each task, on the first test set."""
    tasks = next(iter(detector.evaluate(data).values()))
    figures = (f"{task} AP {metrics['AP']:.4f}" for task, metrics in tasks.items())
    print(f"{name:32}", *figures, flush=True)
    return np.array([metrics["AP"] for metrics in tasks.values()])


def detect(session: Session, images: list[np.ndarray]) -> None:
    for image in images:
        session(image)


def compare_int8(eager: Detector, float32: Path, data: Path) -> None:
    """Score the model as int8, and time that against its float32 file."""
    int8 = eager.export(float32.with_name("int8.onnx"), int8=True, data=data)
    score("int8 in onnxruntime", Detector.load(int8), data)
    images = list(map(read_image, sorted(data.rglob("*.jpg"))[:_TIMED_IMAGES]))
    files = {"int8": int8, "float32": float32}
    times = race({name: partial(detect, Session(file), images) for name, file in files.items()}, 5)
    print(f"int8 on {len(images)} images: {versus(times, 'float32')}")


def largest_gap(checkpoint: str, arguments: argparse.Namespace, folder: Path) -> float:
    """Score one model in all its forms, and return how far a file's AP is from its own at most."""
    # A file sees each image alone, where a test batch would pad it to its neighbours' size.
    eager = Detector.load(checkpoint, {"DTYPE": "float32", "TEST.IMS_PER_BATCH": 1}, device="cpu")
    options = eager.cfg.INPUT
    width, height = arguments.static or options.FIXED_SIZE or (options.MAX_SIZE_TEST,) * 2
    files = {
        "default": eager.export(folder / "default.onnx"),
        f"static {width}x{height}": eager.export(folder / "static.onnx", static=(width, height)),
    }
    print(checkpoint)
    wanted = score("eager", eager, arguments.data)
    gaps = []
    for name, file in files.items():
        for runtime in "onnxruntime", "openvino":
            loaded = Detector.load(file, runtime=runtime)
            gaps.append(np.abs(score(f"{name} in {runtime}", loaded, arguments.data) - wanted))
    if arguments.int8:
        compare_int8(eager, files["default"], arguments.data)
    return float(np.max(gaps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--static", type=int, nargs=2, help="default: what holds any test image")
    parser.add_argument("--int8", action="store_true", help="also score and time an int8 file")
    arguments = parser.parse_args()
    print(describe(CPU))
    with tempfile.TemporaryDirectory() as folder:
        gap = max(largest_gap(name, arguments, Path(folder)) for name in arguments.checkpoints)
    if gap > _MOST_GAP:
        sys.exit(f"A float32 file is {gap:.4f} AP from its checkpoint, and {_MOST_GAP} is allowed")


if __name__ == "__main__":
    main()
