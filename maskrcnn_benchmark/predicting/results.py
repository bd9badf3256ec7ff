"""What `predict` found, in `predictions.json` and `images.json`, which agree however it ends."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hotcoco

from maskrcnn_benchmark.data.media.finding import RESULT_FILES
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.utils.outputs import write_at

PREDICTIONS, IMAGES = RESULT_FILES[:2]
LIMIT_REACHED = "limit_reached"
"""The field, and the column, that marks an image whose result a limit of the model has cut."""
TRACK_ID = "track_id"
"""The field, and the column, with the id of the confirmed track that a detection is in."""

Record = dict[str, Any]
"""A JSON object in COCO's form: one detection, or one image."""


@dataclass(frozen=True)
class ImageResult:
    """The result for one image or frame."""

    image: Record
    """The image's entry in `images.json`."""
    detections: list[Record]
    """The image's records in `predictions.json`."""
    doubt: float
    """`tables.doubt` of all the image's scores, also of those below the threshold."""


def area_of(record: Record) -> float:
    """Return the number of pixels in a detection's mask, or without one the area of its box.

    That is the rotated box, if the detection has one.
    """
    if mask := record.get("segmentation"):
        return int(hotcoco.mask.area(mask))
    if corners := record.get("obb"):
        x1, y1, x2, y2, x3, y3, x4, y4 = corners
        return round(abs((x3 - x1) * (y4 - y2) - (y3 - y1) * (x4 - x2)) / 2, 2)
    return round(record["bbox"][2] * record["bbox"][3], 2)


def parse_detection(line: bytes) -> Record | None:
    """Parse one line of `predictions.json`, which holds one record, or only a bracket (None)."""
    text = line.strip(b"[],\n")
    return json.loads(text) if text else None


def read_detections(folder: Path) -> Iterator[Record]:
    """Yield the records in the folder's `predictions.json`, one at a time."""
    with open(folder / PREDICTIONS, "rb") as file:
        yield from filter(None, map(parse_detection, file))


class ResultWriter:
    """Writes `predictions.json` and `images.json`, an image at a time, into a folder of drafts.

    Each addition also writes the files' endings, so that a full disk has room for them.
    """

    def __init__(self, drafts: Path, classes: Classes) -> None:
        """Open the draft files of the predictions and of the image list."""
        categories = [{"id": id, "name": name} for id, name in zip(classes.ids, classes.names)]
        images_opening = b'{"categories": %s,\n"images": [' % json.dumps(categories).encode()
        self._openings = (b"[", images_opening)
        self._ends = [0, 0]
        """The offset in each file at which its last record ends."""
        with ExitStack() as stack:
            paths = drafts / PREDICTIONS, drafts / IMAGES
            self._files = [stack.enter_context(open(path, "wb", buffering=0)) for path in paths]
            self._open = stack.pop_all()

    def add(self, result: ImageResult) -> None:
        """Add an image to both files or, if that fails, to neither."""
        ends = []
        additions = (result.detections, [result.image])
        endings = _endings(is_complete=False)
        for file, end, opening, records, ending in zip(
            self._files, self._ends, self._openings, additions, endings, strict=True
        ):
            text = b"".join(b",\n" + json.dumps(record).encode() for record in records)
            if end > len(opening):
                end = write_at(file, end, text)
            else:
                end = write_at(file, 0, opening + text[1:])
            write_at(file, end, ending)
            ends.append(end)
        self._ends = ends

    def close(self, is_complete: bool) -> None:
        """Leave both files valid, with the images that were added."""
        with self._open:
            for file, end, ending in zip(self._files, self._ends, _endings(is_complete)):
                if end:
                    file.truncate(write_at(file, end, ending))


def _endings(is_complete: bool) -> tuple[bytes, bytes]:
    """Return the text that closes the JSON of `predictions.json`, and that of `images.json`."""
    return b"\n]\n", b'\n], "complete": %s}\n' % json.dumps(is_complete).encode()
