"""The drawn copies of `predict`'s inputs. One that cannot be written costs nothing else."""

import unicodedata
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.media.encoding import encode_picture
from maskrcnn_benchmark.data.media.finding import RESULT_FILES, TRACKS
from maskrcnn_benchmark.data.media.frames import Frame, read_frames, writing_frames
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.predicting.inputs import MediaFile, Tell
from maskrcnn_benchmark.predicting.prediction import Prediction
from maskrcnn_benchmark.utils.outputs import OutputFolder, is_out_of_room

Pixels = NDArray[np.uint8]
Drawing = Pixels | bytes | Exception
"""A drawn frame, the file's content for a single image, or the reason that there is neither."""


def picture_paths(sources: Sequence[MediaFile], output: Path) -> list[Path]:
    """Return the path of each input's drawn copy.

    None takes the path of another, of a folder or of a result, even on a disk that ignores case.
    """
    names = [_apart_from_results(source.name) for source in sources]
    taken = {_folded(str(folder)) for name in names for folder in name.parents}
    paths = []
    for source, name in zip(sources, names, strict=True):
        suffixes = source.drawn_suffixes
        text = str(name) if name.suffix.lower() in suffixes else f"{name}{suffixes[0]}"
        while _folded(text) in taken:
            text += suffixes[0]
        taken.add(_folded(text))
        paths.append(output / text)
    return paths


def _apart_from_results(name: PurePosixPath) -> PurePosixPath:
    """Put "_" before a name that would clash with a result file or a hidden file of `predict`."""
    first, *rest = name.parts
    is_taken = _folded(first) in (*RESULT_FILES, TRACKS) or first.startswith(".maskrcnn")
    return PurePosixPath(f"_{first}", *rest) if is_taken else name


def _folded(name: str) -> str:
    """Return a name as a disk compares it that ignores case and Unicode's forms."""
    return unicodedata.normalize("NFC", name).casefold()


def draw_for(
    found: Prediction, source: MediaFile, target: Path, parts: Sequence[str] | None
) -> Drawing:
    """Draw a prediction for the `DrawnCopy` of `source` at `target`. Any thread may do that."""
    try:
        pixels = found.drawn_pixels(parts)
        return pixels if source.has_frames else encode_picture(pixels, target.suffix)
    except Exception as error:  # The copy reports it when its turn comes.
        return error


class DrawnCopy:
    """The picture, video or stack that is drawn for one input. Use it as a context manager.

    Only a full disk is raised. After any other fault, `complain` is told once, and drawing stops.
    """

    def __init__(
        self, folder: OutputFolder, source: MediaFile, target: Path, complain: Tell
    ) -> None:
        self._folder = folder
        self._source = source
        self._target = target
        self._complain = complain
        self._draft = folder.draft_folder("pictures") / f"picture{target.suffix}"
        self._open = ExitStack()
        self._add_frame: Callable[[Pixels, Frame], None] | None = None
        self._earlier = self._earlier_frames()
        self._is_new = False
        """Whether the draft has anything that an earlier copy lacks."""
        self._has_failed = False

    def __enter__(self) -> "DrawnCopy":
        return self

    def add(self, drawing: Drawing, frame: Frame) -> None:
        """Take the drawing of the image, or of the next frame."""
        with self._guarded():
            if self._has_failed:
                return
            self._is_new = True
            if isinstance(drawing, Exception):
                raise drawing
            if isinstance(drawing, bytes):
                self._write_whole(drawing)
            else:
                self._write(drawing, frame)

    def _write_whole(self, content: bytes) -> None:
        """Write the draft of a single picture. One that breaks off is never published."""
        self._is_new = False
        self._draft.write_bytes(content)
        self._is_new = True

    def add_earlier(self, frame: Frame) -> bool:
        """Take the next frame from the copy that a stopped command left. False if it has none."""
        if (pixels := next(self._earlier, None)) is None:
            return False
        with self._guarded():
            if not self._has_failed:
                self._write(pixels, frame)
        return True

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Close the draft and publish it, even if incomplete, provided that it can be opened."""
        self._earlier.close()
        try:
            # The first error is the one to report.
            with suppress(Exception) if kind else self._guarded():
                self._open.close()
        finally:
            with suppress(OSError) if kind else self._guarded():
                if self._is_new and not self._has_failed and self._can_be_shown():
                    self._folder.publish(self._draft, self._target)
            self._draft.unlink(missing_ok=True)

    def _write(self, pixels: Pixels, frame: Frame) -> None:
        """Append a frame to the draft of a video or a stack, which the first frame opens."""
        if self._add_frame is None:
            writing = writing_frames(self._draft, self._source.path, self._source.every)
            self._add_frame = self._open.enter_context(writing)
        self._add_frame(pixels, frame)

    def _earlier_frames(self) -> Generator[Pixels, None, None]:
        """Yield the drawn frames that an earlier command left at the target, if any."""
        if self._source.has_frames and self._folder.owns(self._target):
            with suppress(InputError):  # It may break off.
                for frame in read_frames(self._target):
                    yield np.asarray(frame.pixels)

    def _can_be_shown(self) -> bool:
        """Whether the draft exists, and for a video or a stack has a frame that can be read."""
        if not self._source.has_frames:
            return self._draft.exists()
        try:
            return next(read_frames(self._draft), None) is not None
        except InputError:
            return False

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Catch any error but a full disk, report the first, and mark the copy as failed."""
        try:
            yield
        except Exception as error:  # Pillow's, FFmpeg's and the system's errors share no base.
            if is_out_of_room(error):
                raise
            if not self._has_failed:
                cause = getattr(error, "strerror", None) or error
                self._complain(f"{self._target} was not drawn, but its results are kept: {cause}")
            self._has_failed = True
