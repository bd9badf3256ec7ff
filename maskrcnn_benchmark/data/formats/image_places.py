"""Find a table's image files."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.formats.image_search import search_below
from maskrcnn_benchmark.data.formats.pairing import holds_labels
from maskrcnn_benchmark.data.formats.parsing import children, folded
from maskrcnn_benchmark.data.splits import split_named
from maskrcnn_benchmark.data.table import AnnotationTable

_PROBES = 32
_LABEL_FOLDER = re.compile(r"annotations?|annots?|anns?|labels?|jsons?|gt", re.IGNORECASE)
_LABEL_SUFFIXES = (".json", ".xml", ".csv", ".yaml")
_GENERIC_WORDS = r"instances|person_keypoints|annotations?|labels?|result|coco"


class _Folder:
    """Answers questions about the files under `root` with one listing for each directory."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[str, set[str]] = {}
        self._folded: dict[str, dict[str, str]] = {}

    def _listing(self, directory: str) -> set[str]:
        """The names in a directory under the root. There are none if it cannot be listed."""
        if directory not in self._listings:
            try:
                self._listings[directory] = set(os.listdir(self.root / directory))
            except (OSError, ValueError):
                self._listings[directory] = set()
        return self._listings[directory]

    def __contains__(self, name: str) -> bool:
        """Whether the folder holds this relative path, by the cached listing of its directory."""
        directory, slash, base = name.rpartition("/")
        return base in self._listing(directory + slash)

    def find(self, name: str) -> str | None:
        """The path under the root that `name` stands for, or None if there is no such file.

        Leading folders are dropped until it is found. The base name may differ in case or NFC form.
        """
        while name:
            if name in self:
                return name
            directory, slash, base = name.rpartition("/")
            directory += slash
            if directory not in self._folded:
                self._folded[directory] = {folded(n): n for n in sorted(self._listing(directory))}
            if match := self._folded[directory].get(folded(base)):
                return directory + match
            name = name.partition("/")[2]
        return None


def split_name(ann_file: Path) -> str:
    """What a file's name says of its split: `val` for `instances_val.json`. May be empty."""
    return re.sub(rf"(?i)(?<![a-z])({_GENERIC_WORDS})(?![a-z])", "", ann_file.stem).strip("_-. ")


def usual_folders(ann_file: Path) -> list[Path]:
    """Where an annotation file's images may be, the likeliest place first."""
    return [folder for group in _places(ann_file) for folder in group]


def _places(ann_file: Path) -> list[list[Path]]:
    """The usual folders in groups. A group counts only if the earlier ones have no listed image.

    A folder named for labels or for a split is a part of the data set above it. Any other is a
    data set of its own, which never takes the images of another beside it.
    """
    here = Path(os.path.abspath(ann_file)).parent
    split = split_name(ann_file)
    of_split, inside = _places_in(here, split)
    outer_of_split, outside = _places_in(here.parent, split)
    if _LABEL_FOLDER.fullmatch(here.name):
        return [list(dict.fromkeys([*of_split, *outer_of_split, *inside, *outside]))]
    inside = [*of_split, *inside]
    outside = [folder for folder in (*outer_of_split, *outside) if folder not in inside]
    if holds_labels(here.name) or split_named(here.name):
        return [[*inside, *outside]]
    return [inside, [folder for folder in outside if not _is_labelled(folder, here.parent)]]


def _places_in(base: Path, split: str) -> tuple[list[Path], list[Path]]:
    """The usual image folders at or under `base`: those for one split, and those for any."""
    of_split = [base / split, base / "images" / split, base / split / "images"] if split else []
    return of_split, [base, base / "images", base / "data", base / "JPEGImages"]


def _is_labelled(folder: Path, top: Path) -> bool:
    """Whether a folder of images, or one above it up to `top`, has labels of its own."""
    for place in (folder, *folder.parents):
        if not place.is_relative_to(top):
            continue
        is_top_above = place == top and place != folder
        suffixes = _LABEL_SUFFIXES if is_top_above else (*_LABEL_SUFFIXES, ".txt")
        for child in children(place):
            if child.suffix.lower() in suffixes or _LABEL_FOLDER.fullmatch(child.name):
                return True
    return False


def top_of(ann_file: Path) -> Path:
    """The folder of the data set that an annotation file belongs to."""
    here = Path(os.path.abspath(ann_file)).parent
    return here.parent if _LABEL_FOLDER.fullmatch(here.name) else here


def find_images(source: Path, names: Sequence[str], root: Path | None) -> tuple[Path, list[str]]:
    """The images' folder (`root`, if given) and their names in it. Missing ones keep theirs."""
    if root is not None:
        return root, _names_in(_Folder(root), names)
    probes = names[:: max(1, len(names) // _PROBES)]
    for places in _places(source):
        counts = {
            candidate: sum(candidate.find(name) is not None for name in probes)
            for candidate in map(_Folder, places)
        }
        is_usual = any(counts.values())
        folder = max(counts, key=counts.__getitem__) if is_usual else _Folder(source.parent)
        spelled = _names_in(folder, names)
        if elsewhere := _search(source, folder, spelled):
            return elsewhere
        if is_usual:
            break
    return folder.root, spelled


def _names_in(folder: _Folder, names: Sequence[str]) -> list[str]:
    """Each name as it is spelled in `folder`. One that is missing or ambiguous stays as it is."""
    # Shortening must not turn two images, such as a/1.jpg and b/1.jpg, into one.
    renamed = {name: folder.find(name) for name in names if name not in folder}
    claims = dict.fromkeys(names, 1)
    for found in filter(None, renamed.values()):
        claims[found] = claims.get(found, 0) + 1
    safe = {name: found for name, found in renamed.items() if found and claims[found] == 1}
    return [safe.get(name, name) for name in names]


def _search(source: Path, folder: _Folder, names: Sequence[str]) -> tuple[Path, list[str]] | None:
    """Search deeper in the data set for the images that `folder` lacks.

    The result is a new root with all names relative to it, or None if nothing more was found.
    """
    missing = [name for name in names if name not in folder]
    if not missing:
        return None
    root = Path(os.path.abspath(folder.root))
    paths = {name: os.path.normpath(root / name) for name in names if name in folder}
    top = top_of(source) if root.is_relative_to(top_of(source)) else root
    found = search_below(top, source, missing, set(paths.values()))
    if not found:
        return None
    paths |= found
    common = os.path.commonpath({os.path.dirname(path) for path in paths.values()})
    inside = {name: Path(path).relative_to(common).as_posix() for name, path in paths.items()}
    # Under the new root, the name of a missing image could be that of another file.
    return Path(common), [inside.get(name) or (root / name).as_posix() for name in names]


def locate_images(table: AnnotationTable, root: Path | None) -> AnnotationTable:
    """Point a table at its images as they lie on this machine."""
    root, names = find_images(table.source, table.file_names, root)
    repairs = [
        f"image found under another path: {old} is {new}"
        for old, new in zip(table.file_names, names, strict=True)
        if old != new
    ]
    return dataclasses.replace(
        table, root=root, file_names=names, repairs=(*table.repairs, *repairs)
    )


def missing_images(table: AnnotationTable) -> NDArray[np.int64]:
    """The rows whose files are not there."""
    folder = _Folder(table.root)
    return np.flatnonzero([name not in folder for name in table.file_names])
