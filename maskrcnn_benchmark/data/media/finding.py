"""List a user's folders, and find the images and videos in them."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES
from maskrcnn_benchmark.data.splits import split_named
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils import run_files
from maskrcnn_benchmark.utils.outputs import UNFINISHED, WRITTEN_LIST

SKIP_MARKER = ".maskrcnn-output"
"""A folder that holds this file was filled with drawn pictures, and is not searched."""
PICTURES = "drawn_predictions"
"""The folder of drawn pictures within a data set that `predict` wrote. It is not searched."""
RESULT_FILES = "predictions.json", "images.json", "objects.csv", "counts.csv", "to_label.csv"
"""The names of the results that `predict` writes."""
TRACKS = "tracks.csv"
"""The name of the further result that `predict --track` writes."""

_VIDEOS = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv"}
_VIDEOS |= {".ts", ".mts", ".m2ts", ".3gp", ".3g2", ".asf", ".ogv", ".mxf", ".vob", ".f4v", ".dv"}
_VIDEOS |= {".h264", ".264", ".h265", ".265", ".hevc", ".m2v", ".mjpeg", ".mjpg", ".y4m", ".dav"}
_RUN_FILES = {run_files.LAST_CHECKPOINT, run_files.METRICS, run_files.DATA_RECORD}
"""A folder that holds one of these is a run's, and is not searched."""
_ULTRALYTICS_TASKS = {"detect", "segment", "pose", "obb"}


@dataclass
class Tree:
    """The files at any depth in a folder, without hidden ones such as macOS's `._` twins.

    Paths are text, since a large data set has millions.
    """

    files: dict[str, list[str]] = field(default_factory=dict)
    """The sorted names in each folder. Folders that are reached through a link come last."""
    passed_over: dict[str, str] = field(default_factory=dict)
    """Folders that hold no data, with what each is."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """Folders that cannot be listed, with the cause."""

    def paths(self, *suffixes: str) -> Iterator[str]:
        """Yield the path of each file whose lower-case name ends with one of the `suffixes`."""
        for folder, names in self.files.items():
            yield from (folder + os.sep + n for n in names if n.lower().endswith(suffixes))


def walk(top: str | os.PathLike[str], depth: int | None = None) -> Tree:
    """The files under `top`, in folders down to `depth` levels below it if that is given.

    Hidden entries, runs, predictions and packages are skipped. A half-written folder is refused.
    Links are followed, unless they lead to a folder above them or lie in one seen before.
    """
    tree = Tree()
    seen = set()
    top = os.fspath(top)
    plain = deque([top])
    linked: deque[str] = deque()
    while plain or linked:
        folder = plain.popleft() if plain else linked.popleft()
        try:
            with os.scandir(folder) as listing:
                entries = [e for e in listing if e.name not in (".git", "__MACOSX")]
        except OSError as error:
            tree.unreadable[folder] = str(error.strerror)
            continue
        is_unfinished = any(entry.name == UNFINISHED for entry in entries)
        hidden = [e.path for e in entries if e.name.startswith(".") and os.path.isdir(e)]
        tree.passed_over |= dict.fromkeys(hidden, "hidden files")
        entries = sorted((e for e in entries if e.name[0] != "."), key=attrgetter("name"))
        inner = [e for e in entries if (os.path.isdir(e) if e.is_symlink() else e.is_dir())]
        kinds = (e for e in entries if e.is_symlink() or e.is_file())  # no pipes or devices
        names = sorted({entry.name for entry in kinds} - {entry.name for entry in inner})
        kind = "" if folder == top else _kind_of_output(Path(folder), names)
        if kind:
            tree.passed_over[folder] = kind
            continue
        if is_unfinished:
            raise InputError(
                f"{folder} is incomplete, since the command that wrote it was killed while it "
                "moved its files there. Repeat that command, or delete the folder."
            )
        tree.files[folder] = names
        real = os.path.realpath(folder)
        if depth is not None and len(Path(folder).relative_to(top).parts) >= depth:
            continue
        for entry in inner:
            if not entry.is_symlink():
                plain.append(entry.path)
            elif real not in seen and not _leads_up(entry.path):
                linked.append(entry.path)
        seen.add(real)
    return tree


def _leads_up(link: str) -> bool:
    """Whether a link points to a folder above itself, so that following it would never end."""
    target = Path(link).resolve()
    return any(parent.resolve().is_relative_to(target) for parent in Path(link).parents)


def _kind_of_output(folder: Path, names: Sequence[str]) -> str:
    """What a folder with these file `names` holds if that is not data, such as "a run". Or ""."""
    if folder.name == PICTURES or (folder / SKIP_MARKER).exists():
        return "predictions"
    is_run = _RUN_FILES.intersection(names) or {"args.yaml", "results.csv"}.issubset(names)
    if is_run and not split_named(folder.name):  # A run may have been started in a split's folder.
        return "a run"
    if folder.parent.name == "runs" and folder.name in _ULTRALYTICS_TASKS:
        return "runs of Ultralytics"
    return "installed packages" if "pyvenv.cfg" in names or folder.name == "node_modules" else ""


def is_result(path: Path) -> bool:
    """Whether `predict` wrote the file. A copy of its folder may lack the hidden list."""
    if path.name not in (*RESULT_FILES, TRACKS):
        return False
    folder = path.parent
    return (folder / WRITTEN_LIST).exists() or all((folder / n).exists() for n in RESULT_FILES[:2])


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _VIDEOS


class FolderContents(NamedTuple):
    """All that is in a folder at any depth, but for hidden files. The lists are sorted."""

    media: list[Path]
    """The images and videos."""
    others: list[Path]
    passed_over: dict[str, str]
    """The folders that are not searched, with what each holds."""


def search_media(folder: Path, complain: Callable[[str], None]) -> FolderContents:
    """Find the images and videos at any depth in a folder.

    `complain` is called with a message for each folder that cannot be listed.
    """
    tree = walk(folder)
    for path, cause in tree.unreadable.items():
        complain(f"The folder {path} cannot be read ({cause}).")
    candidates = map(Path, tree.paths(*IMAGE_SUFFIXES, *_VIDEOS))
    media = {path for path in candidates if not _is_typescript(path)}
    others = set(map(Path, tree.paths(""))) - media
    shown = {path: kind for path, kind in tree.passed_over.items() if Path(path).name[0] != "."}
    return FolderContents(sorted(media), sorted(others), shown)


def _is_typescript(path: Path) -> bool:
    """Whether a `.ts` or `.mts` file is TypeScript, and not an MPEG transport stream.

    Those streams have zero bytes, and text has none.
    """
    if path.suffix.lower() in (".ts", ".mts"):
        with suppress(OSError), open(path, "rb") as file:
            return b"\0" not in file.read(4096)
    return False
