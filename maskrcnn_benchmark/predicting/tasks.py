"""The pipeline's tasks: the frames of files, and the images that a program gives."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from maskrcnn_benchmark.data.media.faults import FileName
from maskrcnn_benchmark.data.media.frames import Frame
from maskrcnn_benchmark.data.media.images import LargeValues, Raster, read_size
from maskrcnn_benchmark.data.media.intensities import Values
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.predicting.inputs import MediaFile
from maskrcnn_benchmark.structures.bounding_box import BoxList

R = TypeVar("R")
Original = Values | LargeValues
"""All channels of an image, in the values of its file or array."""


def pixel_count_of(path: FileName) -> int:
    """The pixels of an image file, by its header. One that cannot be read fails when decoded."""
    with suppress(InputError):
        return math.prod(read_size(path))
    return 0


@dataclass
class ImageTask(Generic[R]):
    """One image, which `load` reads. `conclude` makes the result of it and of its detections."""

    name: str
    pixel_count: int
    load: Callable[[], tuple[Raster, Original]]
    conclude: Callable[[Raster, Original, BoxList], R]
    result: R = field(init=False)

    def read(self) -> Raster:
        self._pixels, self._original = self.load()
        return self._pixels

    def finish(self, found: BoxList | None) -> None:
        assert found is not None
        self.result = self.conclude(self._pixels, self._original, found)


@dataclass(frozen=True)
class Shot:
    """An image file, a page or a video's frame that has been read."""

    source: MediaFile
    index: int
    """How many of the source's frames were read before this one."""
    frame: Frame
    original: Original


@dataclass(frozen=True)
class FileWork(Generic[R]):
    """What is done with each frame of each file."""

    frames_of: Callable[[MediaFile], Generator[Frame, None, None]]
    original_of: Callable[[Frame], Original]
    name_of: Callable[[MediaFile], str]
    known_frames: Callable[[MediaFile], int]
    """How many of a file's first frames are read, but not given to the model."""
    conclude: Callable[[Shot, BoxList | None], R]


@dataclass
class FrameTask(Generic[R]):
    """One frame of a video or a stack, a single image that is yet to be read, or a file's end."""

    work: FileWork[R]
    source: MediaFile
    index: int = 0
    frame: Frame | None = None
    pixel_count: int = 0
    fault: Exception | None = None
    """At a file's end, why no more frames could be read."""
    results: list[R] = field(default_factory=list)
    """The frame's result, once it is finished. A file's end has none."""
    _shot: Shot | None = None

    @property
    def name(self) -> str:
        return self.work.name_of(self.source)

    @property
    def is_last(self) -> bool:
        return self.frame is None

    def read(self) -> Raster | None:
        if self.fault:
            raise self.fault
        if self.frame:
            return self._take(self.frame)
        if self.source.has_frames:
            return None
        with closing(self.work.frames_of(self.source)) as frames:
            return self._take(next(frames))

    def _take(self, frame: Frame) -> Raster | None:
        """Keep a frame whose file is still open, and return the pixels for the model, if any."""
        self._shot = Shot(self.source, self.index, frame, self.work.original_of(frame))
        return frame.pixels if self.index >= self.work.known_frames(self.source) else None

    def finish(self, found: BoxList | None) -> None:
        if self._shot:
            self.results.append(self.work.conclude(self._shot, found))


Outcomes = Generator[tuple[FrameTask[R], Exception | None], None, None]
"""Finished tasks, each with the error that stopped it, if any."""


def by_file(
    files: Sequence[MediaFile],
    work: FileWork[R],
    run: Callable[[Iterator[FrameTask[R]]], Outcomes[R]],
) -> Generator[Iterator[R], None, None]:
    """Yield for each file the results of its frames, which end with any error of that file.

    `run` takes all files' tasks through the pipeline. What a caller leaves of a file is dropped.
    """
    dropped: set[int] = set()
    has_ended = False

    def tasks() -> Iterator[FrameTask[R]]:
        for number, source in enumerate(files):
            if not source.has_frames:
                yield FrameTask(work, source, pixel_count=pixel_count_of(source.path))
                continue
            end = FrameTask(work, source)
            try:
                for index, frame in enumerate(work.frames_of(source)):
                    yield FrameTask(work, source, index, frame, math.prod(frame.pixels.shape[:2]))
                    if number in dropped:
                        break
            except Exception as error:
                end.fault = error
            yield end

    def of_one_file() -> Iterator[R]:
        nonlocal has_ended
        while not has_ended:
            task, error = next(outcomes)
            has_ended = task.is_last
            if error:
                raise error
            yield from task.results

    with closing(run(tasks())) as outcomes:
        for number in range(len(files)):
            has_ended = False
            yield of_one_file()
            dropped.add(number)
            while not has_ended:
                has_ended = next(outcomes)[0].is_last
