"""Tell splits by their names, and hold images out where a data set has no validation split."""

import hashlib
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.identical import identical
from maskrcnn_benchmark.data.table import AnnotationTable

Place = tuple[str, ...]
"""The names of the folders from the top of a data set down to one in it."""

SPLITS = ("train", "val", "test")
HOLD_OUT = 0.2
"""The share of images that validates a data set without a validation split."""

_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing|val)?)"
    r"|(?P<val>val(?:id|idation|idate)?|eval(?:uation)?|minival|dev)"
    r"|(?P<test>test(?:ing)?|h[eo]ld[-_ ]?out))(?:set|data)?(?![a-z])"
)
_AFFIXES = re.compile(r"(\d|[\W_]|data|set|split|obj|dir|folder|images?|imgs?|labels?)*")
"""What a split's folder may have in its name beside the split."""
_SPLIT_DEPTH = 3
"""How far below its split's folder an image may lie, as in `val/images/day1/`."""
_COPY_SUFFIX = re.compile(r"\.rf\.[0-9a-f]{32}\.\w+$")
"""Roboflow's augmented copies of one image differ in this alone."""


def split_in(name: str) -> str | None:
    """The split that a name mentions: "val" for `instances_valid2017`."""
    match = _WORD.search(_spaced(name))
    return match.lastgroup if match else None


def _spaced(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def split_named(name: str) -> str | None:
    """The split that is the whole name."""
    match = _WORD.fullmatch(name.lower())
    return match.lastgroup if match else None


def parse_entry(entry: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """An entry's absolute path, and the split that may follow it, as in `data.yaml#val`."""
    whole = os.path.abspath(os.path.expanduser(entry))
    path, _, split = whole.rpartition("#")
    if split in SPLITS and not os.path.exists(whole):
        return Path(path), split
    return Path(whole), None


def split_folders(places: Collection[Place]) -> dict[Place, str]:
    """Which folders stand for splits, given the `places` that have labelled data.

    A folder's name counts only together with its siblings', since a class can be called "train" and
    a day "test_run". The outermost split counts. A folder beside a whole set of splits is in none,
    and gets an empty name.
    """
    inner: dict[str, set[Place]] = defaultdict(set)
    for place in places:
        inner[place[0] if place else ""].add(place[1:])
    mentions = {name: split for name in inner if (split := split_in(name))}
    rests = {name: _WORD.sub("", _spaced(name), count=1) for name in mentions}
    stems = {rests[name] for name, split in mentions.items() if split == "train"}
    stems &= {rests[name] for name, split in mentions.items() if split != "train"}
    are_alike = len(rests) == len(inner) > 1 and len(set(rests.values())) == 1
    named = {
        name: mentions[name]
        for name, rest in rests.items()
        if are_alike
        or rest in stems
        or _AFFIXES.fullmatch(rest)
        or (mentions[name] != "train" and rest.startswith(tuple(stems)))
    }
    splits, others = set(named.values()), inner.keys() - named.keys()
    if splits == {"train"} and others:
        named, others = {}, set(inner)
    found: dict[Place, str] = {(name,): split for name, split in named.items()}
    is_whole = "train" in splits and ("val" in splits or ("test" in splits and len(others) < 2))
    for name in others:
        if is_whole:
            found[(name,) if name else ()] = ""
        elif name:
            found |= {(name, *rest): split for rest, split in split_folders(inner[name]).items()}
    return found


def split_at(place: Place, folders: Mapping[Place, str]) -> str | None:
    """The split, by `split_folders`, of a place or the nearest folder above it."""
    above = (place[:depth] for depth in range(len(place), -1, -1))
    return next((folders[folder] for folder in above if folder in folders), None)


def split_of_folder(folder: Path) -> str:
    """The split of unlabelled images: "train", unless they lie in a split beside a training one."""
    for place in (folder, *folder.parents)[:_SPLIT_DEPTH]:
        if split_in(place.name):
            _, beside, _ = next(os.walk(place.parent), ("", [], []))
            splits = split_folders({(name,) for name in beside})
            if "train" in splits.values() and (split := splits.get((place.name,))):
                return split
    return "train"


def held_out(
    tables: Sequence[AnnotationTable],
    shares: Sequence[float],
    earlier: Sequence[tuple[NDArray[np.bool_], NDArray[np.bool_]]] = (),
) -> list[NDArray[np.bool_]]:
    """Which images of each training table are for validation, [I]. Copies stay together.

    They are those whose names have the lowest hashes. Both sides get labelled images, so a table
    with too few gives none. Where it can be, every class stays in training. `earlier` says for
    each table which images were trained on and which were held out before. Those keep their side.
    """
    earlier = earlier or [(none := np.zeros(len(table), bool), none) for table in tables]
    hashes = [[_hash_of(name) for name in table.file_names] for table in tables]
    families = _families(tables, hashes)
    held = [_lowest(*each) for each in zip(tables, shares, hashes, families, earlier, strict=True)]
    trained = np.concatenate([own[~is_held] for own, is_held in zip(families, held, strict=True)])
    return [~np.isin(own, trained) for own in families]


def _hash_of(name: str) -> bytes:
    original = unicodedata.normalize("NFC", _COPY_SUFFIX.sub("", name))
    return hashlib.sha256(original.encode(errors="replace")).digest()


def _families(
    tables: Sequence[AnnotationTable], hashes: Sequence[Sequence[bytes]]
) -> list[NDArray[np.int64]]:
    """For each table, [I]: a number that an image shares with its copies, by name or by content."""
    numbers: dict[tuple[int, bytes], int] = {}
    keys = [(place, key) for place, own in enumerate(hashes) for key in own]
    originals = [numbers.setdefault(key, len(numbers)) for key in keys]
    parents = list(range(len(numbers)))

    def root(number: int) -> int:
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    paths = [path for table in tables for path in table.image_paths(np.arange(len(table)))]
    for first, *copies in identical(paths):
        for copy in copies:
            parents[root(originals[copy])] = root(originals[first])
    families = np.array([root(number) for number in originals], np.int64)
    return np.split(families, np.cumsum([len(table) for table in tables])[:-1])


def _lowest(
    table: AnnotationTable,
    share: float,
    hashes: Sequence[bytes],
    families: NDArray[np.int64],
    earlier: tuple[NDArray[np.bool_], NDArray[np.bool_]],
) -> NDArray[np.bool_]:
    copies = defaultdict(list)
    for row in sorted(range(len(table)), key=hashes.__getitem__):
        copies[families[row]].append(row)
    groups, held = list(copies.values()), np.zeros(len(table), bool)
    labels = [{n for row in g for n in table.labels[table.objects(row)].tolist()} for g in groups]
    if not share or sum(map(bool, labels)) < 2:
        return held
    trained, kept = (set(families[rows].tolist()) for rows in earlier)
    free = [index for index, family in enumerate(copies) if family not in trained]
    chosen = sorted(set(free) & {index for index, family in enumerate(copies) if family in kept})
    new = sorted(set(free) - set(chosen))
    labelled, empty = ([i for i in new if bool(labels[i]) == side] for side in (True, False))
    most = sum(map(bool, labels)) - 1
    wanted = min(max(len(chosen) + round(share * len(labelled)), 1), max(most, len(chosen)))
    left = Counter(label for own in labels for label in own)
    left.subtract(label for index in chosen for label in labels[index])
    for index in labelled:
        if len(chosen) < wanted and all(left[label] > 1 for label in labels[index]):
            chosen.append(index)
            left.subtract(labels[index])
    for index in (chosen or labelled[:1]) + empty[: round(share * len(empty))]:
        held[groups[index]] = True
    return held
