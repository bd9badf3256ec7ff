"""Find the image of each label file, for the formats that have a file for each image.

A label belongs to the image of its name, whatever their suffixes and letter case. That is looked
for beside it, then in a twin folder (`labels/a/` and `images/a/`), and last in a folder nearby
whose images have no labels of their own.
"""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath

from maskrcnn_benchmark.data.formats.cache import once
from maskrcnn_benchmark.data.formats.parsing import folded, folders_in
from maskrcnn_benchmark.data.media.finding import walk
from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES
from maskrcnn_benchmark.data.splits import Place, split_at, split_folders, split_in
from maskrcnn_benchmark.errors import InputError

_IMAGES = re.compile(r"(jpeg|png)?images?|imgs?|jpe?gs?|pics?|pictures?|photos?|frames?")
_LABELS = re.compile(r"labels?|labeltxt|annotations?|annots?|anns?|annfiles|xmls?|txts?|jsons?|gt")
_DERIVED = re.compile(r"masks?|segmentation\w*|vis|viz|visuali[sz]\w+|previews?|thumb\w*")
"""Folders of pictures that were made from the images, under the same names."""
_SNIFFED = 20

tree_of = once(walk)


@dataclass(frozen=True)
class LabelFiles:
    """How to recognise the label files of a format that has one for each image."""

    suffix: str
    recognises: Callable[[Path], bool]
    named_image: Callable[[Path], str] = lambda label: ""
    """The image that a label file names inside. It decides between namesakes."""
    pair: Callable[[Path], "Pairs"] | None = None
    """The format's own way to find the pairs in a folder, if it has one."""


@dataclass(frozen=True)
class Pairs:
    """The label files and images of a folder, by their absolute paths."""

    top: Path
    images: dict[str, str] = field(default_factory=dict)
    """The image of each label file that has exactly one."""
    lone: list[str] = field(default_factory=list)
    """Label files without an image."""
    ambiguous: dict[str, str] = field(default_factory=dict)
    """Label files that could belong to several images, or share one, each with the message."""
    unlabelled: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        """How many entries there are in all: paired, lone and ambiguous."""
        return len(self.images) + len(self.lone) + len(self.ambiguous)

    @property
    def lacks_all_images(self) -> bool:
        """Whether there are only labels and masks, as when results are scored elsewhere."""
        if self.images or self.ambiguous:
            return False
        return all(is_derived(os.path.dirname(image)) for image in self.unlabelled)

    def by_split(self) -> dict[str | None, "Pairs"]:
        """Divide the pairs by the splits that their folders name.

        The key None has those whose folders name no split, and "" those that are left out of all
        splits.
        """
        depth = len(_place(str(self.top)))
        labels = [*self.images, *self.lone, *self.ambiguous]

        def place(path: str) -> Place:
            """The folders between `top` and a file, as `_place` spells them."""
            return _place(os.path.dirname(path))[depth:]

        places = {label: place(self.images.get(label, label)) for label in labels}
        folders = split_folders(set(places.values()))
        if not folders:
            places = {label: place(label) for label in labels}
            folders = split_folders(set(places.values()))
        split = functools.cache(lambda place: split_at(place, folders))
        parts: dict[str | None, Pairs] = defaultdict(lambda: Pairs(self.top))
        for label, image in self.images.items():
            parts[split(places[label])].images[label] = image
        for label in self.lone:
            parts[split(places[label])].lone.append(label)
        for label, message in self.ambiguous.items():
            parts[split(places[label])].ambiguous[label] = message
        for image in self.unlabelled:
            image_split = split(place(image))
            if image_split in parts:
                parts[image_split].unlabelled.append(image)
        if "train" in parts and None in parts:
            parts["train"] = parts["train"].joined(parts.pop(None))
        return dict(parts)

    def joined(self, other: "Pairs") -> "Pairs":
        """These pairs and the `other` ones together, under this `top`."""
        return Pairs(
            self.top,
            self.images | other.images,
            self.lone + other.lone,
            self.ambiguous | other.ambiguous,
            self.unlabelled + other.unlabelled,
        )

    def of_split(self, split: str | None) -> "Pairs":
        """All the pairs, or those of one split. An ambiguous label among them is refused."""
        pairs = self
        if split:
            parts = self.by_split()
            if split not in parts and not (split == "train" and None in parts):
                raise InputError(f"{self.top} has no labels of a {split} split. Correct the entry.")
            pairs = parts[split] if split in parts else parts[None]
        if pairs.ambiguous:
            raise InputError(next(iter(pairs.ambiguous.values())))
        return pairs


def absent_image(label: str, written: str | None) -> str:
    """Where a label file's image would lie: beside it, with the suffix of the `written` name."""
    suffix = PureWindowsPath(written or "").suffix
    return str(Path(label).with_suffix(suffix if suffix.lower() in IMAGE_SUFFIXES else ".jpg"))


def holds_images(name: str) -> bool:
    """Whether a folder's name says that it is for images, as `images` and `train_imgs` do."""
    return any(map(_IMAGES.fullmatch, _words(name)))


def holds_labels(name: str) -> bool:
    """Whether a folder's name says that it is for labels, as `annotations_v2` does."""
    return any(map(_LABELS.fullmatch, _words(name)))


def _words(name: str) -> list[str]:
    """Split a name into lower-case words at hyphens, underscores, dots and spaces."""
    return re.split(r"[-_. ]+", folded(name))


@functools.lru_cache(maxsize=2**16)
def _place(folder: str) -> Place:
    """A folder's path without words such as "images" and "labels", so that twins are equal."""
    names = (
        "_".join(
            word
            for word in _words(part)
            if not (_IMAGES.fullmatch(word) or _LABELS.fullmatch(word))
        )
        for part in Path(folder).parts
    )
    return tuple(filter(None, names))


def real_paths(paths: Iterable[str]) -> Iterator[str]:
    """Yield each file's path with the links among its folders resolved.

    It is the same however the file was reached. A link to the file itself is not followed.
    """
    real = functools.cache(os.path.realpath)
    for path in paths:
        folder, _, name = path.rpartition(os.sep)
        yield real(folder) + os.sep + name


@once
def pair_files(top: Path, kind: LabelFiles) -> Pairs:
    """Match the label files of one `kind` with their images, under `top` and its twin folders."""
    if kind.pair:
        return kind.pair(top)
    inside = tree_of(top).files
    folders = inside | {k: v for twin in _twins(top) for k, v in tree_of(twin).files.items()}
    labels = []
    images = []
    for folder, names in folders.items():
        label_names = [name for name in names if name.lower().endswith(kind.suffix)]
        if any(kind.recognises(Path(folder, name)) for name in label_names[:_SNIFFED]):
            labels += [(folder, name) for name in label_names]
        images += [(folder, name) for name in names if name.lower().endswith(IMAGE_SUFFIXES)]
    if not labels:
        return Pairs(top, unlabelled=[os.sep.join(image) for image in images if image[0] in inside])

    here = _place(str(top))
    matches = _matches(labels, images, kind)
    concerned = {f for f in folders if f in inside or _place(f)[: len(here)] == here}
    pairs = Pairs(top)
    seen = set()
    rivals: dict[str, str] = {}
    for (label, found), real in zip(matches.items(), real_paths(matches), strict=True):
        if real in seen or concerned.isdisjoint(map(os.path.dirname, (label, *found))):
            continue
        seen.add(real)
        if not found:
            if kind.recognises(Path(label)) and os.path.getsize(label):
                pairs.lone.append(label)
        elif len(found) > 1:
            pairs.ambiguous[label] = (
                f"{label} could be the labels of {' or of '.join(found[:3])}. Give each image a "
                "name of its own, or put its label file beside it."
            )
        else:
            rival = rivals.setdefault(found[0], label)
            if rival == label:
                pairs.images[label] = found[0]
            elif Path(rival).read_bytes() != Path(label).read_bytes():
                pairs.ambiguous[label] = (
                    f"{found[0]} has two label files that differ, {rival} and {label}. Remove one."
                )
    taken = set(real_paths(image for found in matches.values() for image in found))
    spare = [os.sep.join(image) for image in images if image[0] in concerned]
    firsts = dict(zip(real_paths(reversed(spare)), reversed(spare), strict=True))
    return replace(pairs, unlabelled=sorted(p for real, p in firsts.items() if real not in taken))


def _twins(top: Path) -> list[Path]:
    """The `labels/` beside the `images/` that `top` is or lies in, and the other way round."""
    for folder in (top, *top.parents):
        for role, other in (holds_images, holds_labels), (holds_labels, holds_images):
            if role(folder.name):
                siblings = (s for s in folders_in(folder.parent) if other(s.name) and s != folder)
                return [s for s in siblings if _place(str(s)) == _place(str(folder))]
    return []


File = tuple[str, str]
"""A folder, and a name in it."""


def _matches(
    labels: Sequence[File], images: Sequence[File], kind: LabelFiles
) -> dict[str, list[str]]:
    """The nearest images that each label file could belong to."""
    in_twins: dict[tuple[Place, str], list[File]] = defaultdict(list)
    for image in images:
        for name in _names_of(image):
            in_twins[_place(image[0]), name].append(image)
    found = {label: in_twins.get((_place(label[0]), _stem(label)), []) for label in labels}

    served = {image[0] for options in found.values() for image in options}
    serving = {label[0] for label, options in found.items() if options} | {f for f, _ in images}
    free: dict[str, list[File]] = defaultdict(list)
    if not all(found.values()):
        for image in images:
            if image[0] not in served and not is_derived(image[0]):
                for name in _names_of(image):
                    free[name].append(image)
    is_near = functools.cache(
        lambda a, b: _is_nested(a, b) or (a not in serving and _is_sibling(a, b))
    )
    for label, options in found.items():
        if not options and _stem(label) in free and kind.recognises(Path(*label)):
            found[label] = [image for image in free[_stem(label)] if is_near(label[0], image[0])]
    return {
        os.sep.join(label): [os.sep.join(image) for image in _likeliest(label, options, kind)]
        for label, options in found.items()
    }


def _stem(file: File) -> str:
    """A file's name without its suffix, case-folded."""
    return folded(file[1].rpartition(".")[0])


def _names_of(image: File) -> tuple[str, str]:
    """The stems that an image's label file may have: `a` or, for some tools, `a.jpg`."""
    return _stem(image), folded(image[1])


@functools.lru_cache(maxsize=2**16)
def is_derived(folder: str) -> bool:
    """Whether a folder's name, or its parent's, says that its pictures were made from images."""
    return any(
        _DERIVED.fullmatch(word) for part in Path(folder).parts[-2:] for word in _words(part)
    )


def _is_nested(labels: str, images: str) -> bool:
    """Whether a folder of labels and one of images match, but one has further subfolders."""
    return all(a == b for a, b in zip(_place(labels), _place(images)))


def _is_sibling(labels: str, images: str) -> bool:
    """Whether the paths differ in one folder, and that not as two splits or two days do."""
    first, second = Path(labels).parts, Path(images).parts
    differing = [(a, b) for a, b in zip(first, second) if folded(a) != folded(b)]
    if len(first) != len(second) or len(differing) != 1:
        return False
    ((a, b),) = differing
    is_numbered = re.sub(r"\d+", "", a) == re.sub(r"\d+", "", b)
    return split_in(a) == split_in(b) and not is_numbered


def _likeliest(label: File, options: list[File], kind: LabelFiles) -> list[File]:
    """Narrow down the images that a label file could belong to.

    The tests are, in turn: the same folder, a folder of the same name, the same letter case, and
    the name that the label file states.
    """
    if len(options) < 2:
        return options
    folder = label[0]
    stem = label[1].rpartition(".")[0]
    named = os.path.basename(kind.named_image(Path(*label)).replace("\\", "/"))
    for is_likelier in (
        lambda image: image[0] == folder,
        lambda image: Path(image[0]).name == Path(folder).name,
        lambda image: stem in (image[1], image[1].rpartition(".")[0]),
        lambda image: image[1] == named,
    ):
        options = [image for image in options if is_likelier(image)] or options
    return options
