"""`maskrcnn predict`."""

import json
import os
import sys
import unicodedata
from argparse import Namespace
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO

import numpy as np

from maskrcnn_benchmark.data.media.finding import SKIP_MARKER, MediaFile, find_media
from maskrcnn_benchmark.data.media.images import read_image
from maskrcnn_benchmark.data.media.video import Video, writing_video
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.predicting.detector import Detector, check_threshold
from maskrcnn_benchmark.predicting.prediction import Prediction
from maskrcnn_benchmark.reporting.console import progress
from maskrcnn_benchmark.reporting.drawing import Picture
from maskrcnn_benchmark.utils import env  # noqa: F401  (runs a site's start-up code)
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.utils.logger import escaped
from maskrcnn_benchmark.utils.memory import keep_freed_pages
from maskrcnn_benchmark.utils.miscellaneous import mkdir


class _Faults:
    """Names each input that cannot be read, at once."""

    count = 0

    def __call__(self, message: object) -> None:
        self.count += 1
        print(f"error: {escaped(message)}", file=sys.stderr, flush=True)


class _Job:
    """Holds one image at a time. Its records go straight to `file`."""

    def __init__(
        self, detector: Detector, threshold: float, file: IO[str], faults: _Faults
    ) -> None:
        self.detector, self.threshold, self.file, self.faults = detector, threshold, file, faults
        self.images = self.records = 0

    def steps(
        self, sources: Sequence[MediaFile], targets: Sequence[Path | None]
    ) -> Generator[None, None, None]:
        """One for each image or frame."""
        for source, target in zip(sources, targets, strict=True):
            yield from (self._video if source.is_video else self._image)(source, target)

    def _image(self, source: MediaFile, target: Path | None) -> Iterator[None]:
        try:
            pixels = read_image(source.path)
        except InputError as error:
            self.faults(error)
        else:
            found = self._predict(pixels, file_name=str(source.name))
            if target:
                found.save(target)
        yield

    def _video(self, source: MediaFile, target: Path | None) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                video = Video(source.path)
                if target:
                    mkdir(target.parent)
                    add = stack.enter_context(writing_video(target, video.rate))
                for number, frame in enumerate(video):
                    found = self._predict(frame, file_name=str(source.name), frame=number)
                    if target:
                        add(np.asarray(found.draw()))
                    yield
            except InputError as error:
                self.faults(error)

    def _predict(self, pixels: Picture, **place: object) -> Prediction:
        found = self.detector.predict(pixels, self.threshold)
        self.images += 1
        for record in found.to_coco(self.images):
            line = json.dumps({"image_id": self.images, **place, **record})
            self.file.write(f"{',' if self.records else ''}\n{line}")
            self.records += 1
        return found


def run(arguments: Namespace) -> None:
    check_threshold(arguments.threshold)
    output, faults = Path(arguments.output).expanduser(), _Faults()
    sources = find_media(arguments.inputs, faults)
    if not sources:
        raise InputError("There is nothing to predict on. Name images, videos or their folders.")
    targets = [None] * len(sources) if arguments.no_pictures else _targets(sources, output)
    results = output / "predictions.json"
    _refuse_overwriting(sources, [results, *targets])
    keep_freed_pages()
    detector = Detector.load(
        arguments.checkpoint,
        arguments.opts,
        device=arguments.device,
        config_file=arguments.config_file,
    )
    mkdir(output)
    if not any(output.iterdir()):
        (output / SKIP_MARKER).touch()
    with atomic_write(results, "w") as file:
        job = _Job(detector, arguments.threshold, file, faults)
        file.write("[")
        with closing(job.steps(sources, targets)) as steps:
            for _ in progress(steps, "Predicting", sum(map(_length, sources))):
                pass
        file.write("\n]\n")
        if not job.images:
            raise InputError(f"No input could be read, so {results} was not written.")
    print(f"{job.records} detection(s) in {job.images} image(s) or frame(s): {escaped(results)}")
    if faults.count:
        raise InputError(f"{faults.count} input(s), named above, failed. The rest are done.")


def _length(source: MediaFile) -> int:
    try:
        return Video(source.path).length if source.is_video else 1
    except InputError:  # It is named when its turn comes.
        return 0


def _targets(sources: Sequence[MediaFile], output: Path) -> list[Path]:
    """Each one's picture. The names differ even on a disk that ignores case."""
    targets, taken = [], set()
    for source in sources:
        kept = (".mp4",) if source.is_video else (".jpg", ".jpeg", ".png")
        name = str(source.name) + ("" if source.name.suffix.lower() in kept else kept[0])
        while (folded := unicodedata.normalize("NFC", name).casefold()) in taken:
            name += kept[0]
        taken.add(folded)
        targets.append(output / name)
    return targets


def _refuse_overwriting(sources: Sequence[MediaFile], targets: Sequence[Path | None]) -> None:
    inputs = {_identity(source.path) for source in sources} - {None}
    for target in targets:
        if target and _identity(target) in inputs:
            raise InputError(f"The input {target} would be overwritten. Choose another --output.")


def _identity(path: Path) -> tuple[int, int] | None:
    """The same under each of a file's names."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
