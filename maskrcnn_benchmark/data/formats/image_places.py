"""Find a table's image files."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.formats.parsing import folded
from maskrcnn_benchmark.data.table import AnnotationTable

_PROBES = 32
_GENERIC_WORDS = r"instances|person_keypoints|annotations?|labels?|result|coco"


class _Folder:
    """Answers questions about the files under `root` with one listing for each directory."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[str, set[str]] = {}
        self._folded: dict[str, dict[str, str]] = {}

    def _listing(self, directory: str) -> set[str]:
        if directory not in self._listings:
            try:
                self._listings[directory] = set(os.listdir(self.root / directory))
            except (OSError, ValueError):
                self._listings[directory] = set()
        return self._listings[directory]

    def __contains__(self, name: str) -> bool:
        directory, slash, base = name.rpartition("/")
        return base in self._listing(directory + slash)

    def find(self, name: str) -> str | None:
        """The longest tail of `name` that is here, whatever its base name's case or NFC form."""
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
    """Where an annotation file's images may be, the most specific place first."""
    here = Path(os.path.abspath(ann_file)).parent
    split = split_name(ann_file)
    folders = []
    if split:
        for base in (here, here.parent):
            folders += [base / split, base / "images" / split, base / split / "images"]
    for base in (here, here.parent):
        folders += [base, base / "images", base / "data", base / "JPEGImages"]
    return list(dict.fromkeys(folders))


def find_images(source: Path, names: Sequence[str], root: Path | None) -> tuple[Path, list[str]]:
    """The images' folder (`root`, if given) and their names in it. Missing ones keep theirs."""
    if root is None:
        probes = names[:: max(1, len(names) // _PROBES)]
        folders = [_Folder(path) for path in usual_folders(source)]
        folder = max(folders, key=lambda f: sum(f.find(name) is not None for name in probes))
        if not any(folder.find(name) for name in probes):
            folder = _Folder(source.parent)
    else:
        folder = _Folder(root)

    # Shortening must not turn two images, such as a/1.jpg and b/1.jpg, into one.
    renamed = {name: folder.find(name) for name in names if name not in folder}
    claims = dict.fromkeys(names, 1)
    for found in filter(None, renamed.values()):
        claims[found] = claims.get(found, 0) + 1
    safe = {name: found for name, found in renamed.items() if found and claims[found] == 1}
    return folder.root, [safe.get(name, name) for name in names]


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
