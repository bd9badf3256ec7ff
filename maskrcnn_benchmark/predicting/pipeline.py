"""Detect in many images, while other threads read the next ones and finish the last ones.

There are three stages: reading and resizing, the model, and whatever a task does with the result.
Each has threads of its own, keeps the images' order, and holds at most `STAGE_PIXELS`.

On a CPU, a few images go through the model side by side, each on its share of the cores. That keeps
them busier than one image can. On a GPU, neighbouring images of one shape form a batch.
"""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Generic, Protocol, TypeVar

import torch

from maskrcnn_benchmark.data.media.images import Raster
from maskrcnn_benchmark.predicting.predictor import Predictor
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.image_list import ImageBatch
from maskrcnn_benchmark.utils.threads import map_beside

STAGE_PIXELS = 2**25
"""The most pixels of the images that a stage has begun. A larger image goes through alone."""
_MOST_LANES = 4
"""The most images that a CPU detects in at once. Each needs the memory of a pass of the model."""
_MOST_HELPERS = 8
_FEWEST_TASKS = 3
"""With fewer, the calling thread does all the work."""


class Task(Protocol):
    """One image to detect in. Any thread may call its methods, one after the other."""

    @property
    def name(self) -> str:
        """What warnings call the image."""

    @property
    def pixel_count(self) -> int:
        """The image's width times its height, which is known before it is decoded."""

    def read(self) -> Raster | None:
        """Return the image as the model sees it, or None if there is nothing to detect."""

    def finish(self, found: BoxList | None) -> None:
        """Take the detections, as `Predictor.detect` gives them."""


T = TypeVar("T", bound=Task)


@dataclass
class _Passage(Generic[T]):
    """A task on its way through the stages. After an `error`, they pass it on untouched."""

    task: T
    image: Raster | None = None
    rendered: ImageBatch | None = None
    found: BoxList | None = None
    error: Exception | None = None

    def attempt(self, work: Callable[["_Passage[T]"], None]) -> "_Passage[T]":
        """Do one stage's work, and keep its exception for whoever takes the result."""
        if self.error is None:
            try:
                work(self)
            except Exception as error:
                self.error = error
        return self

    def pixel_count(self) -> int:
        return self.task.pixel_count


def detect_each(
    predictor: Predictor, tasks: Iterable[T], lowest: float, features: bool
) -> Generator[tuple[T, Exception | None], None, None]:
    """Yield each task in order when it is finished, with the exception that stopped it, if any.

    `lowest` and `features` are as in `Predictor.detect`.
    """
    predictor.runner.notice_changes()
    tasks = iter(tasks)
    first = list(islice(tasks, _FEWEST_TASKS))
    is_worth_threads = len(first) == _FEWEST_TASKS
    cores = torch.get_num_threads()
    helpers = min(cores, _MOST_HELPERS) if is_worth_threads else 0
    lanes = 0
    if is_worth_threads and cores > 1 and not features and predictor.detects_side_by_side():
        lanes = min(cores, _MOST_LANES)
    passages = map(_Passage, chain(_taken_from(first), tasks))
    stages = _Stages(predictor, lowest, features)
    with ExitStack() as stack:

        def by_helpers(
            work: Callable[[_Passage[T]], None], items: Iterable[_Passage[T]]
        ) -> Iterator[_Passage[T]]:
            """Start a stage that takes one image at a time."""
            attempt = partial(_Passage.attempt, work=work)
            stage = map_beside(attempt, items, helpers, 1, _Passage.pixel_count, STAGE_PIXELS)
            return stack.enter_context(closing(stage))

        read = by_helpers(stages.read, passages)
        batches = _batches(read, predictor.batch_size)
        # The first pass prepares the weights, which the others then share.
        warming_up = map(stages.detect, islice(batches, 1))
        threads = cores // max(lanes, 1)
        others = map_beside(
            stages.detect, batches, lanes, threads, _pixel_count, STAGE_PIXELS, stages.stopped
        )
        detected = chain(warming_up, stack.enter_context(closing(others)))
        finished = by_helpers(stages.finish, stages.until_interrupted(detected))
        stack.callback(stages.stopped.set)
        for passage in finished:
            yield passage.task, passage.error
    if stages.interruption:
        raise stages.interruption


class _Stages:
    """The work of each stage."""

    def __init__(self, predictor: Predictor, lowest: float, features: bool) -> None:
        self._predictor = predictor
        self._lowest = lowest
        self._features = features
        self.stopped = threading.Event()
        """Set when no more results are wanted, so that no thread goes on through its tiles."""
        self.interruption: BaseException | None = None

    def until_interrupted(self, batches: Iterable[list[_Passage[T]]]) -> Iterator[_Passage[T]]:
        """Yield the passages. Ctrl-C or SIGTERM ends them, so that those before are finished."""
        try:
            yield from chain.from_iterable(batches)
        except (KeyboardInterrupt, SystemExit) as interruption:
            self.interruption = interruption

    def read(self, passage: _Passage[T]) -> None:
        passage.image = passage.task.read()
        if passage.image is not None:
            passage.rendered = self._predictor.render(passage.image)

    def detect(self, batch: list[_Passage[T]]) -> list[_Passage[T]]:
        """Detect in a batch. If that fails, each image is tried alone."""
        if len(batch) > 1:
            with suppress(Exception):
                self._detect_whole(batch)
                return batch
        return [passage.attempt(self._detect_alone) for passage in batch]

    def _detect_whole(self, batch: list[_Passage[T]]) -> None:
        rendered = [passage.rendered for passage in batch if passage.rendered is not None]
        results = self._predictor.detect_rendered(rendered, self._features, self._lowest)
        for passage, found in zip(batch, results, strict=True):
            assert passage.image is not None
            self._predictor.note_shrinking(passage.image, passage.task.name)
            passage.found = found

    def _detect_alone(self, passage: _Passage[T]) -> None:
        if passage.rendered is not None:
            self._detect_whole([passage])
        elif passage.image is not None:
            passage.found = self._predictor.detect_in_tiles(
                passage.image, self._features, passage.task.name, self.stopped
            )

    def finish(self, passage: _Passage[T]) -> None:
        passage.image = passage.rendered = None
        passage.task.finish(passage.found)


def _batches(passages: Iterable[_Passage[T]], most: int) -> Iterator[list[_Passage[T]]]:
    """Group neighbours whose padded shapes are equal, up to `most` and to `STAGE_PIXELS`."""
    batch: list[_Passage[T]] = []
    for passage in passages:
        is_large = _pixel_count([*batch, passage]) > STAGE_PIXELS
        if batch and (is_large or _shape(passage) != _shape(batch[0])):
            yield batch
            batch = []
        batch.append(passage)
        if len(batch) == most or _shape(passage) is None or _pixel_count(batch) > STAGE_PIXELS:
            yield batch
            batch = []
    if batch:
        yield batch


def _shape(passage: _Passage[T]) -> torch.Size | None:
    return None if passage.rendered is None else passage.rendered.pixels.shape


def _pixel_count(batch: list[_Passage[T]]) -> int:
    return sum(passage.pixel_count() for passage in batch)


def _taken_from(tasks: list[T]) -> Iterator[T]:
    """Yield the tasks and empty the list, so that it keeps no image alive."""
    while tasks:
        yield tasks.pop(0)
