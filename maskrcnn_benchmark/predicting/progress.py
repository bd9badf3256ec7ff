"""What a `predict` that stopped early has done, so that the same command can go on from there."""

import hashlib
import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import msgspec

from maskrcnn_benchmark.predicting.inputs import MediaFile
from maskrcnn_benchmark.predicting.results import (
    IMAGES,
    PREDICTIONS,
    ImageResult,
    Record,
    parse_detection,
)
from maskrcnn_benchmark.utils.outputs import UNFINISHED, OutputFolder

PROGRESS = ".maskrcnn-progress"


class InputProgress(msgspec.Struct):
    """How far one input has come."""

    ids: list[int | str] = []
    """The ids of its finished images or frames in `images.json`."""
    doubts: list[float] = []
    is_done: bool = False
    picture: str | None = None
    """Where in the folder these results were drawn. Any other picture is of other results."""


class Progress(msgspec.Struct):
    """The content of the file PROGRESS, which is published together with the results."""

    command: str
    """A hash of the model and of the options that change the results."""
    inputs: dict[str, InputProgress] = {}
    """Each input's progress, under the text that `key_of` gives for it."""

    @staticmethod
    def of(command: str) -> "Progress":
        """Return the empty progress of the command that this text describes."""
        return Progress(hashlib.sha256(ascii(command).encode()).hexdigest())

    def count(self) -> int:
        """Count the images and frames that are finished."""
        return sum(len(one.ids) for one in self.inputs.values())

    def write(self, folder: Path) -> None:
        """Save this progress as JSON in the folder."""
        (folder / PROGRESS).write_bytes(msgspec.json.encode(self))


def key_of(source: MediaFile) -> str:
    """Return a text that identifies an input, and changes when its file does."""
    stamp = None
    with suppress(OSError):  # It is named when it is read.
        status = source.path.stat()
        stamp = status.st_size, status.st_mtime_ns
    names = [str(source.path), str(source.name), source.id]
    return json.dumps([*names, source.size, source.every, stamp])


class EarlierResults:
    """The results that a stopped try of the same command left in a folder. They may be empty."""

    def __init__(self, folder: OutputFolder, command: str) -> None:
        """Read the folder's results, if they are whole and are of this very `command`."""
        self.progress = Progress.of(command)
        self._path = folder.path / PREDICTIONS
        self._images: dict[int | str, Record] = {}
        self._offsets: dict[int | str, list[int]] = defaultdict(list)
        """Where in `predictions.json` the lines of each image's detections start."""
        is_whole = all(folder.owns(folder.path / name) for name in (PROGRESS, PREDICTIONS, IMAGES))
        if not is_whole or (folder.path / UNFINISHED).exists():
            return
        stored = msgspec.json.decode((folder.path / PROGRESS).read_bytes(), type=Progress)
        if stored.command != self.progress.command:
            return
        self.progress = stored
        for image in json.loads((folder.path / IMAGES).read_bytes())["images"]:
            self._images[image["id"]] = image
        with open(self._path, "rb") as file:
            offset = 0
            for line in file:
                if record := parse_detection(line):
                    self._offsets[record["image_id"]].append(offset)
                offset += len(line)

    def of_input(self, key: str) -> InputProgress:
        """Return how far the input with this key had come, which may be nowhere."""
        return self.progress.inputs.get(key) or InputProgress()

    def result(self, done: InputProgress, number: int) -> ImageResult:
        """Read back the result for an input's image or frame of this number, counted from 0."""
        image_id = done.ids[number]
        records = []
        with open(self._path, "rb") as file:
            for offset in self._offsets[image_id]:
                file.seek(offset)
                records.append(parse_detection(file.readline()) or {})
        return ImageResult(self._images[image_id], records, done.doubts[number])
