"""Tell masks from photos, and find the image of each.

A mask has a word such as `mask` in its name or its folder's, and is made of flat areas. It belongs
to the image whose name and folders are the same but for such words.
"""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from maskrcnn_benchmark.data.formats.cache import once
from maskrcnn_benchmark.data.formats.pairing import Pairs, holds_images, real_paths, tree_of
from maskrcnn_benchmark.data.formats.parsing import folded, read_lines
from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES, read_all_channels
from maskrcnn_benchmark.data.splits import split_named
from maskrcnn_benchmark.errors import InputError

_MASK = (
    r"masks?|seg|segs|segmentations?|inst|instances?|semantic|labels?|annotations?|anns?|gt|truth"
)
_IS_MASK = re.compile(_MASK)
_IN_NAME = re.compile(rf"(?<![a-z])({_MASK})(?![a-z])", re.IGNORECASE)
_ENDING = re.compile(rf"[-_. ]({_MASK})([-_ ]?\d+)?$")
_OBJECTS = re.compile(r"objects?|inst|instances?")
_CLASSES = re.compile(r"class|classes|semantic|category")
_PICTURES = re.compile(r"vis|viz|visuali[sz]\w+|previews?|overlays?")
_FILLER = re.compile(r"rgb|png|ground|binary")
_SNIFFED, _FLAT = 3, 0.7

Words = tuple[str, ...]


@dataclass(frozen=True)
class MaskPairs(Pairs):
    """The label files are masks. An image has several where each object has a file of its own."""

    kinds: dict[str, str] = field(default_factory=dict)
    """For a mask whose name or folder says what its values are, "objects" or "classes"."""
    companions: dict[str, list[str]] = field(default_factory=dict)
    """An image's further masks, and the pictures that were drawn from them."""
    listed: dict[str, str] = field(default_factory=dict)
    """The split of each mask, if VOC's `ImageSets/Segmentation` gives the splits."""
    lists: list[str] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)
    """The files that look like masks, if none of them has an image."""

    def by_split(self) -> dict[str | None, Pairs]:
        if not self.listed:
            return super().by_split()
        parts: dict[str | None, Pairs] = defaultdict(lambda: Pairs(self.top))
        for mask, image in self.images.items():
            parts[self.listed.get(mask, "")].images[mask] = image
        for mask in self.lone:
            parts[self.listed.get(mask, "")].lone.append(mask)
        for mask, message in self.ambiguous.items():
            parts[self.listed.get(mask, "")].ambiguous[mask] = message
        return dict(parts)

    def files(self) -> set[str]:
        """All that were made from an image, and so are not images of the data set."""
        return {*self.images, *self.ambiguous}.union(*self.companions.values())


class _File(NamedTuple):
    path: str
    folders: Words
    """The names of the folders from the top down to it."""
    stem: str


@once
def pair_masks(top: Path) -> MaskPairs:
    tree, masks, pictures, pairs = tree_of(top), dict[_File, str](), list[_File](), MaskPairs(top)
    for folder, names in tree.files.items():
        masks |= dict(_masks_in(top, folder, names))
    if not masks:
        return pairs
    masks = {file: masks[file] for file in _distinct(masks)}
    taken, photos = {file.path for file in masks}, list[_File]()
    for folder, names in tree.files.items():
        for file in _files(top, folder, names):
            if file.path not in taken:
                is_picture = any(map(_PICTURES.fullmatch, _words(" ".join(file.folders))))
                (pictures if is_picture else photos).append(file)
    images, owned = _Images(_distinct(photos)), defaultdict(list)
    for mask, kind in masks.items():
        if kind:
            pairs.kinds[mask.path] = kind
        found, is_part = images.of(mask)
        if len(found) == 1:
            owned[found[0]].append((mask.path, is_part))
        elif found:
            pairs.ambiguous[mask.path] = (
                f"{mask.path} could be the mask of {' or of '.join(found[:3])}. Give each image a "
                "name of its own, or give the masks the same folders as the images."
            )
        else:
            pairs.lone.append(mask.path)
    if not owned and not pairs.ambiguous:
        return MaskPairs(top, strays=pairs.lone)
    for image, own in owned.items():
        _choose(image, own, pairs)
    for picture in pictures:
        for image in images.of(picture)[0]:
            pairs.companions.setdefault(image, []).append(picture.path)
    _read_lists(pairs, masks)
    return pairs


def _choose(image: str, own: Sequence[tuple[str, bool]], pairs: MaskPairs) -> None:
    """Masks of objects come before plain ones, and those before masks of classes."""
    ranks = {mask: ("objects", None, "classes").index(pairs.kinds.get(mask)) for mask, _ in own}
    best = min(ranks.values())
    pairs.companions[image] = [mask for mask in ranks if ranks[mask] > best]
    chosen = [mask for mask in ranks if ranks[mask] == best]
    wholes = [mask for mask, is_part in own if ranks[mask] == best and not is_part]
    if len(wholes) < 2 and len(set(map(os.path.dirname, chosen))) == 1:
        pairs.images.update(dict.fromkeys(chosen, image))
    else:
        message = (
            f"{image} has several masks, {chosen[0]} and {chosen[-1]}. Keep one, with a value for "
            "each object."
        )
        pairs.ambiguous.update(dict.fromkeys(chosen, message))


def _read_lists(pairs: MaskPairs, masks: Iterable[_File]) -> None:
    """`trainval` holds for the images that neither `train` nor `val` lists."""
    files = [Path(path) for path in tree_of(pairs.top).paths(".txt")]
    splits: dict[tuple[Path, str], str] = {}
    for file in sorted(files, key=lambda file: folded(file.stem) != "trainval"):
        if folded(f"{file.parent.parent.name}/{file.parent.name}") == "imagesets/segmentation":
            pairs.lists.append(str(file))
            if split := split_named(file.stem):
                splits |= {(file.parents[2], folded(id)): split for id in read_lines(file)}
    for mask in masks if splits else ():
        path = Path(mask.path).with_suffix("")
        for folder in path.parents[:-1]:
            if split := splits.get((folder.parent, folded(path.relative_to(folder).as_posix()))):
                pairs.listed[mask.path] = split


def _files(top: Path, folder: str, names: Iterable[str]) -> list[_File]:
    folders = Path(folder).relative_to(top).parts
    images = (name for name in names if name.lower().endswith(IMAGE_SUFFIXES))
    return [_File(folder + os.sep + name, folders, name.rpartition(".")[0]) for name in images]


def _distinct(files: Iterable[_File]) -> list[_File]:
    """Each file once, whichever links lead to it."""
    files, firsts = list(files), dict[str, _File]()
    for file, real in zip(files, real_paths(file.path for file in files), strict=True):
        firsts.setdefault(real, file)
    return list(firsts.values())


def _masks_in(top: Path, folder: str, names: Sequence[str]) -> Iterator[tuple[_File, str]]:
    """Each with what its values are said to be."""
    said: Words = ()
    for part in Path(folder).relative_to(top).parts:
        words = _words(part)
        if any(map(_PICTURES.fullmatch, words)):
            return
        if any(map(_IS_MASK.fullmatch, words)):
            said = words
        else:
            said = () if holds_images(" ".join(words)) or not said else said + words
    named = set(filter(_IN_NAME.search, names))
    for group in (sorted(named), [name for name in names if said and name not in named]):
        files = _files(top, folder, group)
        if files and all(_is_flat(file.path) for file in files[:_SNIFFED]):
            for file in files:
                own = _words(file.stem) if _IN_NAME.search(file.stem) else ()
                if not any(map(_PICTURES.fullmatch, own)):
                    yield file, _kind(own[-2:]) or _kind(said)


def _kind(words: Words) -> str:
    if any(map(_CLASSES.fullmatch, words)):
        return "classes"
    return "objects" if any(map(_OBJECTS.fullmatch, words)) else ""


def _is_flat(path: str) -> bool:
    """Whether most pixels equal their neighbours. One that cannot be read is left to a reader."""
    try:
        pixels = read_all_channels(path)
    except InputError:
        return True
    return bool((pixels[:, 1:] == pixels[:, :-1]).all(axis=2).sum() > _FLAT * pixels[..., 0].size)


@functools.lru_cache(maxsize=2**16)
def _words(name: str) -> Words:
    """Those of `PedMasks` are "ped" and "masks"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z\d])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return tuple(filter(None, re.split(r"[-_. ]+", folded(spaced))))


@functools.lru_cache(maxsize=2**16)
def _plain(*names: str) -> Words:
    """The words that do not tell masks from images."""
    roles = (_IS_MASK, _OBJECTS, _CLASSES, _PICTURES, _FILLER)
    words = (word for name in names for word in _words(name) if not holds_images(word))
    return tuple(word for word in words if not any(role.fullmatch(word) for role in roles))


class _Images:
    def __init__(self, files: Iterable[_File]) -> None:
        self._named: dict[str | Words, dict[Words, list[str]]] = defaultdict(dict)
        """By their name and by its plain words, then by the plain words of their folders."""
        for file in files:
            keys: set[str | Words] = {folded(file.stem), folded(os.path.basename(file.path))}
            for key in keys | {_plain(file.stem)}:
                self._named[key].setdefault(_plain(*file.folders), []).append(file.path)

    def of(self, mask: _File) -> tuple[list[str], bool]:
        """The nearest images that a mask could belong to, and whether it is one of a series."""
        stem, words, place = folded(mask.stem), _plain(mask.stem), _plain(*mask.folders)
        keys: list[tuple[str | Words, bool]] = [(stem, False)]
        if ending := _ENDING.search(stem):
            keys.append((stem[: ending.start()], bool(ending[2])))
        keys.append((words, False))
        if len(words) > 1 and words[-1].isdigit():
            keys.append((words[:-1], True))
        keys += [(folded(name), True) for name in reversed(mask.folders[-2:])]
        for key, is_part in keys:
            places = self._named.get(key, {})
            if place in places:
                return places[place], is_part
            near = {p: len(set(p) ^ set(place)) for p in places if key and _is_nested(p, place)}
            if near:
                least = min(near.values())
                return [path for p in near if near[p] == least for path in places[p]], is_part
        return [], False


def _is_nested(first: Words, second: Words) -> bool:
    return set(first) <= set(second) or set(second) <= set(first)
