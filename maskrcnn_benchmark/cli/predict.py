"""`maskrcnn predict`."""

import os
import sys
import time
import unicodedata
from argparse import Namespace
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from maskrcnn_benchmark.data.media.finding import PICTURES, RESULT_FILES
from maskrcnn_benchmark.data.media.frames import Frame, count_frames, read_frames, writing_frames
from maskrcnn_benchmark.engine.detector import Detector, check_threshold
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.predicting.inputs import Inputs, MediaFile
from maskrcnn_benchmark.predicting.output_folder import OutputFolder
from maskrcnn_benchmark.predicting.prediction import Prediction
from maskrcnn_benchmark.predicting.prelabels import Prelabels, refuse_data_set
from maskrcnn_benchmark.predicting.result_files import Record, writing_results
from maskrcnn_benchmark.predicting.tables import Tables
from maskrcnn_benchmark.reporting.console import progress
from maskrcnn_benchmark.utils import env  # noqa: F401  (runs a site's start-up code)
from maskrcnn_benchmark.utils.logger import escaped
from maskrcnn_benchmark.utils.memory import keep_freed_pages

_LINE_SECONDS = 10
"""The time between lines of progress, where there is no terminal to show a bar."""


def _note(message: str) -> None:
    print(escaped(message), file=sys.stderr, flush=True)


class _Faults:
    """Names each input that cannot be read, at once."""

    count = 0

    def __call__(self, message: object) -> None:
        self.count += 1
        print(f"error: {escaped(message)}", file=sys.stderr, flush=True)


@dataclass
class _Job:
    """Holds one image at a time. Its records go straight to `add`."""

    detector: Detector
    threshold: float | Mapping[str, float]
    folder: OutputFolder
    add: Callable[[Record, Sequence[Record]], None]
    tables: Tables
    labels: Prelabels | None
    faults: _Faults
    last_id: int
    images: int = 0
    records: int = 0

    def steps(
        self, sources: Sequence[MediaFile], targets: Sequence[Path | None]
    ) -> Generator[None, None, None]:
        """One for each image or frame."""
        for source, target in zip(sources, targets, strict=True):
            yield from (self._frames if source.has_frames else self._image)(source, target)

    def _image(self, source: MediaFile, target: Path | None) -> Iterator[None]:
        try:
            for frame in self.detector.frames(source):
                found = self._predict(frame, source)
        except InputError as error:
            self.faults(error)
        else:
            if target:
                found.save(draft := self.folder.draft(target))
                self.folder.publish(draft, target)
        yield

    def _frames(self, source: MediaFile, target: Path | None) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                count = count_frames(source.path)
                due = 0.0
                if target:
                    draft = stack.enter_context(self._kept_if_it_plays(target))
                    add = stack.enter_context(writing_frames(draft, source.path))
                for number, frame in enumerate(self.detector.frames(source)):
                    found = self._predict(frame, source)
                    if target:
                        add(np.asarray(found.draw()), frame)
                    if time.monotonic() >= due and not sys.stdout.isatty():
                        length = f" of about {count}" if count else ""
                        _note(f"{source.name}: frame {number + 1}{length}")
                        due = time.monotonic() + _LINE_SECONDS
                    yield
            except InputError as error:
                self.faults(error)

    @contextmanager
    def _kept_if_it_plays(self, target: Path) -> Iterator[Path]:
        draft, plays = self.folder.draft(target), False
        try:
            yield draft
        finally:
            with suppress(InputError):
                plays = next(read_frames(draft), None) is not None
            if plays:
                self.folder.publish(draft, target)
            draft.unlink(missing_ok=True)

    def _predict(self, frame: Frame, source: MediaFile) -> Prediction:
        pixels = frame.pixels
        place = {} if frame.number is None else {"frame": frame.number}
        everything = self.detector.find(pixels, 0, name=str(source.name))
        everything.file_name = None
        found = everything.filter(threshold=self.threshold)
        self.last_id += source.id is None
        image_id = self.last_id if source.id is None else source.id
        named = {"file_name": str(source.name), **place}
        image = {"id": image_id, **named, "width": pixels.shape[1], "height": pixels.shape[0]}
        image |= {"source": source.source} if source.source else {}
        self.add(image, [{"image_id": image_id} | named | r for r in found.to_coco(image_id)])
        self.images, self.records = self.images + 1, self.records + len(found)
        self.tables.add(image, found, None if source.is_labelled else everything.scores)
        if self.labels:
            try:
                self.labels.add(source, image, found, frame)
            except InputError as error:
                self.faults(error)
        return found


def run(arguments: Namespace) -> None:
    if arguments.threshold != "auto":
        check_threshold(arguments.threshold)
    output, faults = Path(arguments.output).expanduser(), _Faults()
    inputs = Inputs(arguments.inputs, faults, _note)
    if not (sources := inputs.files):
        raise InputError("There is nothing to predict on. Name images, videos or their folders.")
    pictures = output / PICTURES if arguments.format else output
    targets = [None] * len(sources) if arguments.no_pictures else _targets(sources, pictures)
    folder, results, labels = OutputFolder(output), output / RESULT_FILES[0], None
    written = [*(output / name for name in RESULT_FILES), *filter(None, targets)]
    if arguments.format:
        labels = Prelabels(folder, arguments.format, inputs)
        _refuse_overwriting(sources, labels.replaced())
    else:
        refuse_data_set(folder)
    _refuse_overwriting(sources, written)
    folder.refuse_foreign(written)
    keep_freed_pages()
    detector = Detector.load(
        arguments.checkpoint,
        arguments.opts,
        device=arguments.device,
        config_file=arguments.config_file,
    )
    threshold = detector.lowest_scores(arguments.threshold)
    _advise_on_scoring(inputs, detector, arguments.threshold)
    total, job = sum(count_frames(source.path) for source in sources), None
    try:
        with folder.claimed(), ExitStack() as stack:
            if labels:
                stack.enter_context(labels.writing(detector.classes, written, _note))
            tables = stack.enter_context(Tables(folder, detector.classes).writing())
            add = stack.enter_context(writing_results(folder, detector.classes))
            job = _Job(detector, threshold, folder, add, tables, labels, faults, inputs.last_id)
            with closing(job.steps(sources, targets)) as steps:
                for _ in progress(steps, "Predicting", total):
                    pass
    except (KeyboardInterrupt, OSError):
        if job and job.images and results.exists():
            _note(f"Stopped early. {results} has the first {job.images} image(s) or frame(s).")
        raise
    if not job.images:
        raise InputError(f"No input could be read, so {results} was not written.")
    print(f"{job.records} detection(s) in {job.images} image(s) or frame(s): {escaped(results)}")
    if faults.count:
        raise InputError(f"{faults.count} input(s), named above, failed. The rest are done.")


def _advise_on_scoring(inputs: Inputs, detector: Detector, threshold: float | str) -> None:
    if inputs.tables and threshold:
        _note(f"--threshold {threshold} leaves out low scores. To compute AP, add --threshold 0.")
    trained = dict(zip(detector.classes.names, detector.classes.ids, strict=True))
    for table in inputs.tables:
        for name, id in zip(table.classes.names, table.classes.ids, strict=True):
            if trained.get(name, id) != id:
                _note(
                    f"{name!r} has the category id {trained[name]} of the training data, but {id} "
                    f"in {table.source}. Match them by name, as `maskrcnn test` does."
                )
                return


def _targets(sources: Sequence[MediaFile], output: Path) -> list[Path]:
    """Each one's picture. The names differ even on a disk that ignores case."""
    targets, taken = [], set()
    for source in sources:
        kept = source.drawn_suffixes
        name = str(source.name) + ("" if source.name.suffix.lower() in kept else kept[0])
        while (folded := unicodedata.normalize("NFC", name).casefold()) in taken:
            name += kept[0]
        taken.add(folded)
        targets.append(output / name)
    return targets


def _refuse_overwriting(sources: Sequence[MediaFile], targets: Sequence[Path]) -> None:
    inputs = {_identity(source.path) for source in sources} - {None}
    for target in targets:
        if _identity(target) in inputs:
            raise InputError(f"The input {target} would be overwritten. Choose another --output.")


def _identity(path: Path) -> tuple[int, int] | None:
    """The same under each of a file's names."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
