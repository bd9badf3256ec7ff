"""What the reliability checks share: the command of a very small run, and what must not differ."""

import json
import sys
from pathlib import Path
from typing import Any

import torch

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from tiny import THIN, tiny_data, words

__all__ = ["arguments", "require_same", "rows", "tiny_data"]


def arguments(folder: Path, settings: dict[str, Any]) -> list[str]:
    """What follows `maskrcnn` on the command line."""
    model = "--config-file", "e2e_mask_rcnn_R_18_FPN_1x"
    return ["train", *model, *words(THIN | settings | {"OUTPUT_DIR": folder})]


def rows(folder: Path) -> list[dict[str, float]]:
    """The whole lines of `metrics.jsonl` so far, without their timings."""
    path = folder / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [{k: v for k, v in json.loads(x).items() if not k.endswith("_seconds")} for x in lines]


def require_same(found: Path, expected: Path) -> None:
    """Exit unless the runs have equal weights, losses and scores, and each step once."""
    for file in ("model_final.pth", "model_best.pth"):
        ours, theirs = (torch.load(f / file, weights_only=True) for f in (found, expected))
        for name, tensor in theirs["model"].items():
            if not torch.equal(ours["model"][name], tensor):
                sys.exit(f"{found / file} differs from the uninterrupted run's in {name}")
    last = json.loads((expected / "summary.json").read_text())["iteration"]
    if [row["iteration"] for row in rows(found) if "loss" in row] != list(range(1, last + 1)):
        sys.exit(f"{found}/metrics.jsonl does not have each step once")
    # Scores from the background arrive after whichever step.
    if sorted(map(repr, rows(found))) != sorted(map(repr, rows(expected))):
        sys.exit(f"{found}/metrics.jsonl differs from the uninterrupted run's")
