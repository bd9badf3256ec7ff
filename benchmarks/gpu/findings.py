"""What the program of every stage shares: its arguments, its data, and the file of its findings."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from timing import SHARED

from gpu.stages import COCO_LABELS
from maskrcnn_benchmark.data.preparation.shapes import write_shapes
from maskrcnn_benchmark.utils.files import atomic_write


class Findings:
    """A stage's results. Each is saved at once, so that a stage that is cut short leaves them."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "findings.json"
        self._fields: dict[str, Any] = {}
        self._faults: list[str] = []

    def add(self, **fields: Any) -> None:
        self._fields |= fields
        with atomic_write(self._file, "w") as file:
            json.dump(self._fields, file)

    def expect(self, holds: bool, fault: str) -> None:
        """Unless it `holds`, the stage goes on, and fails at its `end`."""
        if not holds:
            self._faults.append(fault)
            self.add(faults=self._faults)

    def end(self) -> None:
        sys.exit("\n".join(self._faults) or 0)


def stage_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=("cuda", "cpu"), required=True)
    parser.add_argument("--folder", type=Path, required=True, help="an empty scratch folder")
    return parser


def labels_for_timing(folder: Path) -> tuple[str, Path]:
    """The name and the annotation file of COCO's images, or else of generated ones."""
    if (SHARED / COCO_LABELS).exists():
        return "COCO", SHARED / COCO_LABELS
    write_shapes(folder / "shapes", train=64, val=2, size=256)
    return "generated", folder / "shapes/annotations/instances_train.json"
