"""Read Cityscapes' instances, from `*_instanceIds.png` or from `*_polygons.json`."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.formats.builder import RARE_REPEATS, TableBuilder
from maskrcnn_benchmark.data.formats.cache import once
from maskrcnn_benchmark.data.formats.format import DatasetSpec, Format
from maskrcnn_benchmark.data.formats.mask_images import instance_runs
from maskrcnn_benchmark.data.formats.pairing import tree_of
from maskrcnn_benchmark.data.formats.parsing import folders_in, read_json
from maskrcnn_benchmark.data.media.finding import Tree
from maskrcnn_benchmark.data.media.images import read_labels
from maskrcnn_benchmark.data.rle import Rle
from maskrcnn_benchmark.data.table import Accounts, AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.threads import thread_map

_HUMANS = ("person", "rider")
_VEHICLES = ("car", "truck", "bus", "caravan", "trailer", "train", "motorcycle", "bicycle")
CLASS_IDS = {name: id for id, name in enumerate(_HUMANS + _VEHICLES, 24)}
IDS_PER_CLASS = 1000
"""An instance's pixels hold its class id times this, plus its number. Others hold the class id."""
SUFFIXES = {"mask": "_instanceIds.png", "poly": "_polygons.json"}
_IMAGE_SUFFIX = "_leftImg8bit.png"
_FINE = "gtFine"
_COARSE = "gtCoarse"
_THREADS = 8


class _Instance(NamedTuple):
    """One object of an image. Its box is x, y, width, height."""

    class_id: int
    box: tuple[float, float, float, float]
    area: float
    mask: Rle | list[list[float]]


class _Outline(msgspec.Struct):
    """One object of a `*_polygons.json` file."""

    label: str
    polygon: list[tuple[float, float]]
    deleted: int = 0


class _Outlines(msgspec.Struct, rename="camel"):
    """The content of a `*_polygons.json` file."""

    img_width: int
    img_height: int
    objects: list[_Outline]


@once
def read_cityscapes(
    images: Path, annotations: Path, mode: str, min_area: float, mini: int | None
) -> AnnotationTable:
    """Read one split from its folders of images and of annotations.

    `mode` is "mask" or "poly". Objects whose box is under `min_area` are left out, and `mini` keeps
    only about that many images. An image's id is its annotation file's path without suffix.
    """
    if mode not in SUFFIXES:
        raise InputError(f"Cityscapes' mode is {' or '.join(map(repr, SUFFIXES))}, not {mode!r}.")
    names = sorted(
        path.relative_to(images).as_posix() for path in images.glob(f"*/[!.]*{_IMAGE_SUFFIX}")
    )
    if not names:
        raise InputError(
            f"There is no CITY/*{_IMAGE_SUFFIX} in {images}. "
            "Put the data set there, or correct its entry in DATASETS."
        )
    if mini:
        names = names[:: len(names) // mini + 1]
    ids = [_image_id(annotations, name, SUFFIXES[mode]) for name in names]

    builder = TableBuilder(annotations, images, kept_repeats=RARE_REPEATS)
    for name, class_id in CLASS_IDS.items():
        builder.add_class(class_id, name)
    read = _read_bitmaps if mode == "mask" else _read_outlines
    contents = thread_map(read, [annotations / f"{id}{SUFFIXES[mode]}" for id in ids], _THREADS)
    for id, name, (size, instances) in zip(ids, names, contents, strict=True):
        builder.add_image(id, name, *size)
        for number, (class_id, box, area, mask) in enumerate(instances, 1):
            if (box[2] - 1) * (box[3] - 1) >= min_area:
                builder.add_object(id, class_id, id=number, box=box, area=area, mask=mask)
    table = builder.build()
    return table if mini else replace(table, accounts=_accounts(annotations, ids, SUFFIXES[mode]))


def _accounts(annotations: Path, ids: list[str], suffix: str) -> Accounts:
    """Sort a split's annotation files into those that were read and those without an image.

    The other files of an image hold the same labels in other forms.
    """
    files = list(tree_of(annotations.absolute()).paths(".png", ".json"))
    labels = [os.path.join(annotations.absolute(), f"{id}{suffix}") for id in ids]
    unread = sorted({file for file in files if file.endswith(suffix)} - set(labels))
    return Accounts(labels, files, unread)


def read_instance_ids(path: Path) -> NDArray[np.int32]:
    """The instance id of each pixel, [H, W]."""
    ids = read_labels(path).values
    if ids.shape[2] != 1:
        raise InputError(f"{path} is in colour. It must hold one 16-bit instance id a pixel.")
    return ids[..., 0].astype(np.int32)


def _image_id(annotations: Path, image_name: str, suffix: str) -> str:
    """The path, without `suffix`, of an image's fine or else coarse annotation file."""
    stem = image_name.removesuffix(_IMAGE_SUFFIX)
    for id in (f"{stem}_gtFine", f"{stem}_gtCoarse"):
        if (annotations / f"{id}{suffix}").exists():
            return id
    raise InputError(
        f"{image_name} has no annotations: {annotations / stem}_gtFine{suffix} is missing. "
        "Unpack them there, or remove the image."
    )


def _read_bitmaps(path: Path) -> tuple[tuple[int, int], list[_Instance]]:
    """Read an `*_instanceIds.png`: the image's (width, height), and its objects with RLE masks."""
    ids = read_instance_ids(path)
    height, width = ids.shape
    instances = []
    for value, ends in instance_runs(ids):
        class_id = value // IDS_PER_CLASS
        if class_id in CLASS_IDS.values():
            counts = np.diff(ends, prepend=0)
            box = rle.bounding_box(ends, height)
            mask = Rle(counts.tolist(), (height, width))
            instances.append(_Instance(class_id, box, counts[1::2].sum(), mask))
    return (width, height), instances


def _read_outlines(path: Path) -> tuple[tuple[int, int], list[_Instance]]:
    """Read a `*_polygons.json`: the image's (width, height), and its objects with polygons."""
    content = read_json(path, _Outlines, "a Cityscapes polygon file")
    instances = []
    for outline in content.objects:
        if outline.label in CLASS_IDS and outline.polygon and not outline.deleted:
            points = np.array(outline.polygon)
            (x, y) = points.min(axis=0)
            (width, height) = np.ptp(points, axis=0) + 1
            following = np.roll(points, -1, axis=0)
            area = abs(points[:, 0] @ following[:, 1] - points[:, 1] @ following[:, 0]) / 2
            box = (x, y, width, height)
            mask = [points.ravel().tolist()]
            instances.append(_Instance(CLASS_IDS[outline.label], box, area, mask))
    return (content.img_width, content.img_height), instances


def _mode(folder: Path) -> str:
    """Whether a folder such as `gtFine/train` is read as "mask" or "poly". Empty for any other."""
    if folder.parent.name in (_FINE, _COARSE):
        for mode, suffix in SUFFIXES.items():
            if any(folder.glob(f"*/*{suffix}")):
                return mode
    return ""


def _find_folders(tree: Tree) -> Iterator[Path]:
    """Yield the split folders of the fine annotations, or else those of the coarse ones."""
    for kind in (_FINE, _COARSE):
        ending = os.sep + kind
        splits = [Path(folder) for folder in tree.files if os.path.dirname(folder).endswith(ending)]
        splits = [folder for folder in splits if _mode(folder)]
        if splits:
            yield from splits
            return


def _images_of(folder: Path) -> Path:
    """The `leftImg8bit` folder for a split's folder of annotations.

    It lies beside the annotations, unless each archive was unpacked into a folder of its own.
    """
    top = folder.parent.parent
    options = [place / "leftImg8bit" / folder.name for place in (top, *folders_in(top.parent))]
    are_archives = top.name.startswith(folder.parent.name)
    return next((path for path in options if are_archives and path.is_dir()), options[0])


def _read(folder: Path, split: str | None) -> AnnotationTable:
    """Read the whole split whose annotations are in a folder such as `gtFine/train`."""
    return read_cityscapes(_images_of(folder), folder, _mode(folder), min_area=0, mini=None)


def _factory(folder: Path, split: str | None) -> DatasetSpec:
    """Choose the data set's class, which decides how it is scored.

    The benchmark's own score needs the instance images, so polygons alone are scored as COCO is.
    """
    if _mode(folder) != "mask":
        return "TableDataset", {"table": _read(folder, split)}
    return "CityScapesDataset", {
        "img_dir": _images_of(folder).parent,
        "ann_dir": folder.parent,
        "split": folder.name,
    }


FORMAT = Format(
    "Cityscapes",
    read=_read,
    recognises=lambda folder: bool(_mode(folder)),
    find_folders=_find_folders,
    factory=_factory,
)
