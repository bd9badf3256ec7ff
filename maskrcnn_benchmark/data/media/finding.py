"""Find the images and videos among a user's files and folders."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES

SKIP_MARKER = ".maskrcnn-output"
"""A folder that holds this file was filled with drawn pictures, and is not searched."""

_VIDEOS = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".mts"}


@dataclass(frozen=True, slots=True)
class MediaFile:
    path: Path
    name: PurePosixPath
    """Its path from the deepest folder that holds all inputs, so no two files share one."""

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in _VIDEOS


def find_media(inputs: Sequence[str], complain: Callable[[str], None]) -> list[MediaFile]:
    """Each file once, in the inputs' order. `complain` is told of inputs that give none."""
    paths: list[Path] = []
    folders: list[tuple[str, ...]] = []
    for given in inputs:
        path = Path(os.path.abspath(os.path.expanduser(given)))
        if not os.path.exists(path):
            complain(f"{given} does not exist.")
        elif found := list(_search(path, (), complain)) if path.is_dir() else [path]:
            paths += found
            folders.append((path if path.is_dir() else path.parent).parts)
        else:
            complain(f"There are no images or videos in {given}.")
    depth = len(os.path.commonprefix(folders))
    return [
        MediaFile(path, PurePosixPath(*(path.parts[depth:] if depth else _with_drive(path))))
        for path in dict.fromkeys(paths)
    ]


def _with_drive(path: Path) -> tuple[str, ...]:
    return ("".join(filter(str.isalnum, path.drive)), *path.parts[1:])


def _search(
    folder: Path, above: tuple[Path, ...], complain: Callable[[str], None]
) -> Iterator[Path]:
    """The media files in a folder that are not hidden. Links are followed, unless to `above`."""
    if (real := folder.resolve()) in above:
        return
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        complain(f"The folder {folder} cannot be read ({error.strerror}).")
        return
    for entry in entries:
        if os.path.isdir(entry):
            if not os.path.exists(entry / SKIP_MARKER):
                yield from _search(entry, (*above, real), complain)
        elif (suffix := entry.suffix.lower()) in IMAGE_SUFFIXES or suffix in _VIDEOS:
            yield entry
