"""YOLO data of distinct images of noise, and settings that train on it in a moment."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from tiny import THIN

SMALL = {key: value for key, value in THIN.items() if "NUM_CLASSES" not in key} | {
    "DTYPE": "float32",
    "INPUT.CROP_SIZE": (64, 64),
    "SOLVER.EVALUATIONS": 2,
    "SOLVER.CHECKPOINT_PERIOD": 1,
    "SOLVER.KEEP_CHECKPOINTS": 2,
}


def label(folder, numbers, box="0.5 0.5 0.5 0.5", seed="", prefix=""):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in numbers:
        rng = np.random.default_rng(zlib.crc32(f"{seed}{number}".encode()))
        pixels = rng.integers(90, size=(64, 64, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(Path(folder, f"{prefix}{number}.png"))
        Path(folder, f"{prefix}{number}.txt").write_text(f"0 {box}\n")
