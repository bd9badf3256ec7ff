"""Tell splits by their names."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

Place = tuple[str, ...]
"""The names of the folders from the top of a data set down to one in it."""

SPLITS = ("train", "val", "test")

_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing|val)?)"
    r"|(?P<val>val(?:id|idation|idate)?|eval(?:uation)?|minival|dev)"
    r"|(?P<test>test(?:ing)?|h[eo]ld[-_ ]?out))(?:set|data)?(?![a-z])"
)
_AFFIXES = re.compile(r"(\d|[\W_]|data|set|split|obj|dir|folder|images?|imgs?|labels?)*")
"""What a split's folder may have in its name beside the split."""
_SPLIT_DEPTH = 3
"""How far below its split's folder an image may lie, as in `val/images/day1/`."""


def split_in(name: str) -> str | None:
    """The split that a name mentions: "val" for `instances_valid2017`."""
    match = _WORD.search(_snake_case(name))
    return match.lastgroup if match else None


def _snake_case(name: str) -> str:
    """A name in lower case, with an underscore where a capital began a word."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def split_named(name: str) -> str | None:
    """The split that a whole name stands for: "val" for `valid`, but None for `valid2017`."""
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
    """Find the folders that stand for splits, and the split of each.

    `places` are the folders that have labelled data. A folder's name counts only together with its
    siblings', since a class can be called "train" and a day "test_run". The outermost split counts.
    A folder beside a whole set of splits is in none, and gets an empty name.
    """
    inner: dict[str, set[Place]] = defaultdict(set)
    for place in places:
        inner[place[0] if place else ""].add(place[1:])
    mentions = {}
    for name in inner:
        if split := split_in(name):
            mentions[name] = split
    rests = {name: _WORD.sub("", _snake_case(name), count=1) for name in mentions}
    stems = {rests[name] for name, split in mentions.items() if split == "train"}
    stems &= {rests[name] for name, split in mentions.items() if split != "train"}
    are_alike = len(inner) > 1 and len(rests) == len(inner) and len(set(rests.values())) == 1
    named = {
        name: mentions[name]
        for name, rest in rests.items()
        if are_alike
        or rest in stems
        or _AFFIXES.fullmatch(rest)
        or (mentions[name] != "train" and rest.startswith(tuple(stems)))
    }
    splits = set(named.values())
    others = inner.keys() - named.keys()
    if splits == {"train"} and others:
        named = {}
        others = set(inner)
    found: dict[Place, str] = {(name,): split for name, split in named.items()}
    is_whole = "train" in splits and ("val" in splits or ("test" in splits and len(others) < 2))
    for name in others:
        if is_whole:
            place = (name,) if name else ()
            found[place] = ""
        elif name:
            found |= {(name, *rest): split for rest, split in split_folders(inner[name]).items()}
    return found


def split_at(place: Place, folders: Mapping[Place, str]) -> str | None:
    """The split of a place or of the nearest folder above it, by `split_folders`' result."""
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
