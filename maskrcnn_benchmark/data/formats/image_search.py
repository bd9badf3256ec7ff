"""Look for listed images in the folders below a data set's, when they are in no usual place."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from maskrcnn_benchmark.data.formats.pairing import is_derived, tree_of
from maskrcnn_benchmark.data.formats.parsing import folded
from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES
from maskrcnn_benchmark.data.splits import split_in

_DEPTH = 5
_LISTS = (".json", ".xml", ".csv", ".yaml")


def search_below(
    top: Path, source: Path, wanted: Sequence[str], known: Collection[str]
) -> dict[str, str]:
    """The absolute path of each `wanted` name for which exactly one file under `top` fits best.

    `known` has the absolute paths of the images of `source` that are already found. A folder with
    a namesake of one of those holds other images, or other versions of them.
    """
    files = namesakes_below(top)
    others = {
        os.path.dirname(path)
        for image in known
        for path in files.get(folded(os.path.basename(image)), ())
        if path not in known
    }
    others |= _folders_of_others(top, source)
    split = split_in(source.name)
    found = {}
    for name in wanted:
        listed = folded(name).split("/")
        agreements = {}
        for path in files.get(listed[-1], ()):
            parts = folded(os.path.relpath(path, top)).split(os.sep)
            is_free = path not in known and os.path.dirname(path) not in others
            if is_free and _may_be(listed, parts, split):
                agreements[path] = len(os.path.commonprefix([listed[::-1], parts[::-1]]))
        most = max(agreements.values(), default=0)
        best = [path for path in agreements if agreements[path] == most]
        if len(best) == 1:
            found[name] = best[0]
    claims = Counter(found.values())
    return {name: path for name, path in found.items() if claims[path] == 1}


def namesakes_below(top: Path) -> dict[str, list[str]]:
    """The paths of the images under `top`, by their folded file names."""
    files = defaultdict(list)
    for path in tree_of(top, _DEPTH).paths(*IMAGE_SUFFIXES):
        files[folded(os.path.basename(path))].append(path)
    return dict(files)


def _folders_of_others(top: Path, source: Path) -> set[str]:
    """The folders under `top` whose images cannot be those of the annotation file `source`.

    They hold masks or drawn pictures, or lie at or under another data set's annotation file.
    """
    source_folders = {str(top), os.path.dirname(os.path.abspath(source))}
    others = set()
    for folder, names in sorted(tree_of(top, _DEPTH).files.items()):
        if folder in source_folders:
            continue
        stems = {n.rpartition(".")[0] for n in names if n.lower().endswith(IMAGE_SUFFIXES)}
        has_list = any(
            n.lower().endswith(_LISTS) and n.rpartition(".")[0] not in stems for n in names
        )
        if has_list or os.path.dirname(folder) in others or is_derived(os.path.basename(folder)):
            others.add(folder)
    return others


def _may_be(listed: Sequence[str], parts: Sequence[str], split: str | None) -> bool:
    """Whether the file whose path has these `parts` may be the image that is `listed`.

    It may not if it lies in the folder of another split, or of another number such as a day.
    """
    splits = {split_in(part) for part in parts[:-1]} - {None}
    named = {split, *map(split_in, listed[:-1])} - {None}
    if splits and named and splits.isdisjoint(named):
        return False
    if len(listed) < 2 or len(parts) < 2 or listed[-2] == parts[-2]:
        return True
    return re.sub(r"\d+", "", listed[-2]) != re.sub(r"\d+", "", parts[-2])
