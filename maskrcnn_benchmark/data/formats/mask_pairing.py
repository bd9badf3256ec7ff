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
_SNIFFED = 3
_FLAT = 0.7

Words = tuple[str, ...]


@dataclass(frozen=True)
class MaskPairs(Pairs):
    """The label files are masks. An image has several where each object has a file of its own."""

    kinds: dict[str, str] = field(default_factory=dict)
    """What each mask's values are, "objects" or "classes", where its name or folder says so."""
    companions: dict[str, list[str]] = field(default_factory=dict)
    """An image's further masks, and the pictures that were drawn from them."""
    listed: dict[str, str] = field(default_factory=dict)
    """The split of each mask, if VOC's `ImageSets/Segmentation` gives the splits."""
    lists: list[str] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)
    """The files that look like masks, if none of them has an image."""

    def by_split(self) -> dict[str | None, Pairs]:
        """Divide the pairs by VOC's lists of splits if there are any, and otherwise by folder."""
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
        """The paths of all masks and drawn pictures, which are not images of the data set."""
        return {*self.images, *self.ambiguous}.union(*self.companions.values())


class _File(NamedTuple):
    """An image file, which may turn out to be a photo or a mask."""

    path: str
    folders: Words
    """The names of the folders from the top down to it."""
    stem: str


@once
def pair_masks(top: Path) -> MaskPairs:
    """Find the masks under `top`, and match each with its image."""
    tree = tree_of(top)
    pairs = MaskPairs(top)
    masks: dict[_File, str] = {}
    for folder, names in tree.files.items():
        masks |= dict(_masks_in(top, folder, names))
    if not masks:
        return pairs
    masks = {file: masks[file] for file in _distinct(masks)}
    taken = {file.path for file in masks}
    pictures: list[_File] = []
    photos: list[_File] = []
    for folder, names in tree.files.items():
        for file in _files(top, folder, names):
            if file.path not in taken:
                is_picture = any(map(_PICTURES.fullmatch, _words(" ".join(file.folders))))
                if is_picture:
                    pictures.append(file)
                else:
                    photos.append(file)
    images = _ImageIndex(_distinct(photos))
    owned = defaultdict(list)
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
    for image, candidates in owned.items():
        _choose_masks(image, candidates, pairs)
    for picture in pictures:
        for image in images.of(picture)[0]:
            pairs.companions.setdefault(image, []).append(picture.path)
    _read_lists(pairs, masks)
    return pairs


def _choose_masks(image: str, candidates: Sequence[tuple[str, bool]], pairs: MaskPairs) -> None:
    """Record in `pairs` which of an image's masks are read, and which are only its companions.

    Masks of objects come before plain ones, and those before masks of classes. Each of the
    `candidates` is a mask's path, with whether it is one of a series.
    """
    ranks = {
        mask: ("objects", None, "classes").index(pairs.kinds.get(mask)) for mask, _ in candidates
    }
    best = min(ranks.values())
    pairs.companions[image] = [mask for mask in ranks if ranks[mask] > best]
    chosen = [mask for mask in ranks if ranks[mask] == best]
    wholes = [mask for mask, is_part in candidates if ranks[mask] == best and not is_part]
    if len(wholes) < 2 and len(set(map(os.path.dirname, chosen))) == 1:
        pairs.images.update(dict.fromkeys(chosen, image))
    else:
        message = (
            f"{image} has several masks, {chosen[0]} and {chosen[-1]}. Keep one, with a value for "
            "each object."
        )
        pairs.ambiguous.update(dict.fromkeys(chosen, message))


def _read_lists(pairs: MaskPairs, masks: Iterable[_File]) -> None:
    """Record in `pairs` the split of each mask, from VOC's `ImageSets/Segmentation` lists.

    `trainval` holds for the images that neither `train` nor `val` lists.
    """
    files = [Path(path) for path in tree_of(pairs.top).paths(".txt")]
    splits: dict[tuple[Path, str], str] = {}
    for file in sorted(files, key=lambda file: folded(file.stem) != "trainval"):
        if folded(f"{file.parent.parent.name}/{file.parent.name}") == "imagesets/segmentation":
            pairs.lists.append(str(file))
            if split := split_named(file.stem):
                splits |= {(file.parents[2], folded(id)): split for id in read_lines(file)}
    if not splits:
        return
    for mask in masks:
        path = Path(mask.path).with_suffix("")
        for folder in path.parents[:-1]:
            if split := splits.get((folder.parent, folded(path.relative_to(folder).as_posix()))):
                pairs.listed[mask.path] = split


def _files(top: Path, folder: str, names: Iterable[str]) -> list[_File]:
    """The image files among the `names` in a folder under `top`."""
    folders = Path(folder).relative_to(top).parts
    images = (name for name in names if name.lower().endswith(IMAGE_SUFFIXES))
    return [_File(folder + os.sep + name, folders, name.rpartition(".")[0]) for name in images]


def _distinct(files: Iterable[_File]) -> list[_File]:
    """Each file once, whichever links lead to it."""
    files = list(files)
    firsts: dict[str, _File] = {}
    for file, real in zip(files, real_paths(file.path for file in files), strict=True):
        firsts.setdefault(real, file)
    return list(firsts.values())


def _masks_in(top: Path, folder: str, names: Sequence[str]) -> Iterator[tuple[_File, str]]:
    """Yield the files in a folder that are named like masks and made of flat areas.

    Each comes with what its name or its folders say its values are: "objects", "classes" or "".
    """
    folder_words: Words = ()
    for part in Path(folder).relative_to(top).parts:
        words = _words(part)
        if any(map(_PICTURES.fullmatch, words)):
            return
        if any(map(_IS_MASK.fullmatch, words)):
            folder_words = words
        elif folder_words and not holds_images(" ".join(words)):
            folder_words += words
        else:
            folder_words = ()
    named = set(filter(_IN_NAME.search, names))
    for group in (sorted(named), [name for name in names if folder_words and name not in named]):
        files = _files(top, folder, group)
        if files and all(_is_flat(file.path) for file in files[:_SNIFFED]):
            for file in files:
                stem_words = _words(file.stem) if _IN_NAME.search(file.stem) else ()
                if not any(map(_PICTURES.fullmatch, stem_words)):
                    yield file, _kind(stem_words[-2:]) or _kind(folder_words)


def _kind(words: Words) -> str:
    """What the words of a name say that a mask's values are: "classes", "objects" or ""."""
    if any(map(_CLASSES.fullmatch, words)):
        return "classes"
    return "objects" if any(map(_OBJECTS.fullmatch, words)) else ""


def _is_flat(path: str) -> bool:
    """Whether most pixels of an image equal their neighbours, as in a mask.

    A file that cannot be read counts as flat, so that the reader reports it.
    """
    try:
        pixels = read_all_channels(path)
    except InputError:
        return True
    return bool((pixels[:, 1:] == pixels[:, :-1]).all(axis=2).sum() > _FLAT * pixels[..., 0].size)


@functools.lru_cache(maxsize=2**16)
def _words(name: str) -> Words:
    """Split a name into lower-case words, as `PedMasks` into "ped" and "masks"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z\d])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return tuple(filter(None, re.split(r"[-_. ]+", folded(spaced))))


@functools.lru_cache(maxsize=2**16)
def _plain_words(*names: str) -> Words:
    """The words of these names, without those such as "mask" that tell masks from images."""
    roles = (_IS_MASK, _OBJECTS, _CLASSES, _PICTURES, _FILLER)
    words = (word for name in names for word in _words(name) if not holds_images(word))
    return tuple(word for word in words if not any(role.fullmatch(word) for role in roles))


class _ImageIndex:
    """An index of photos by name, in which a mask's image can be looked up."""

    def __init__(self, files: Iterable[_File]) -> None:
        """Index the images by name and by folder, so that a mask can find its image."""
        self._named: dict[str | Words, dict[Words, list[str]]] = defaultdict(dict)
        """The images by their name and by its plain words, then by their folders' plain words."""
        for file in files:
            keys: set[str | Words] = {folded(file.stem), folded(os.path.basename(file.path))}
            for key in keys | {_plain_words(file.stem)}:
                self._named[key].setdefault(_plain_words(*file.folders), []).append(file.path)

    def of(self, mask: _File) -> tuple[list[str], bool]:
        """The nearest images that a mask could belong to, and whether it is one of a series."""
        stem = folded(mask.stem)
        words = _plain_words(mask.stem)
        place = _plain_words(*mask.folders)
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
    """Whether all words of one side are among those of the other."""
    return set(first) <= set(second) or set(second) <= set(first)
