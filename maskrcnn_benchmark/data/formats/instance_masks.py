"""Read a mask for each image, with a value for each object, as Penn-Fudan has them.

A second mask with a value for each class, as from labelme2voc and CVAT, gives the objects' classes.
"""

import os
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from maskrcnn_benchmark.data.checks.backgrounds import are_most, rows_with_background
from maskrcnn_benchmark.data.formats.assembling import IGNORED_DROPPED
from maskrcnn_benchmark.data.formats.builder import TableBuilder
from maskrcnn_benchmark.data.formats.format import Format
from maskrcnn_benchmark.data.formats.mask_coding import (
    MaskEncoding,
    connected_regions,
    mask_encoding_of,
    names_near,
)
from maskrcnn_benchmark.data.formats.mask_images import (
    ClassNames,
    Region,
    classes_under,
    hides_objects,
    read_values,
    regions_in,
    regions_of,
    void_values,
)
from maskrcnn_benchmark.data.formats.mask_pairing import pair_masks
from maskrcnn_benchmark.data.formats.pairing import LabelFiles
from maskrcnn_benchmark.data.table import Accounts, AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.threads import thread_map

_UNNAMED = "object"
_THREADS = 4


@dataclass
class _Mask:
    """The objects in one mask file, whose `shape` is (height, width)."""

    shape: tuple[int, ...]
    objects: list[tuple[str, Region]] = field(default_factory=list)
    """Each with the name of its class."""
    repairs: list[str] = field(default_factory=list)
    is_complete: bool = True


def read_instance_masks(top: Path, split: str | None) -> AnnotationTable:
    """Read a folder of images and their instance masks, or one split of it.

    An image without a mask is left out, and one whose mask is empty is background.
    """
    every = pair_masks(top)
    pairs = every.of_split(split)
    masks = defaultdict(list)
    for mask, image in pairs.images.items():
        masks[image].append(mask)
    if not masks:
        raise InputError(f"The masks in {top} have no images. Name each after its image.")
    encoding = mask_encoding_of(top)
    lists = {image: names_near(Path(paths[0]).parent, top) for image, paths in masks.items()}

    def read(image: str) -> list[_Mask]:
        """Read all mask files of one image."""
        companions = list(every.companions[image])
        if lists[image]:
            companions += masks[image]
        classes = next((path for path in companions if every.kinds.get(path) == "classes"), "")
        return [_read_mask(mask, classes, lists[image], encoding) for mask in masks[image]]

    contents = dict(zip(masks, thread_map(read, masks, _THREADS), strict=True))
    root = Path(os.path.commonpath({os.path.dirname(image) for image in masks}))
    builder = TableBuilder(top, root)
    used = {name for files in contents.values() for file in files for name, _ in file.objects}
    listed = [name for names in lists.values() if names for name in names.by_value.values()]
    names = listed if listed and used <= set(listed) else sorted(used, key=lambda n: (len(n), n))
    labels = {name: label for label, name in enumerate(dict.fromkeys(names or [_UNNAMED]), 1)}
    for name, label in labels.items():
        builder.add_class(label, name)
    for image, files in contents.items():
        id = os.path.relpath(image, root)
        height, width = files[0].shape
        builder.add_image(id, id, width, height)
        for repair in (repair for file in files for repair in file.repairs):
            builder.add_repair(repair)
        if not all(file.is_complete for file in files):
            builder.mark_incomplete(id)
        objects = [pair for file in files for pair in file.objects]
        for number, (name, region) in enumerate(objects, 1):
            builder.add_object(
                id, labels[name], id=number, box=region.box, area=region.area, mask=region.mask
            )
    others = [path for image in masks for path in every.companions[image]]
    others += {names.file for names in lists.values() if names}
    accounts = Accounts(list(pairs.images), others + every.lists, pairs.lone)
    return replace(_mark_inverted(builder.build()), accounts=accounts)


def _mark_inverted(table: AnnotationTable) -> AnnotationTable:
    """Mark as incomplete the images whose mask looks inverted, and list them as repairs.

    A mask whose background is not 0 gives that as an object, and may lack the true ones.

    Where most masks are such, validation refuses the data instead.
    """
    ids = [table.image_ids[row] for row in rows_with_background(table)]
    if are_most(len(ids), table):
        return table
    repairs = [f"mask looks inverted, since an object surrounds all the rest: {id}" for id in ids]
    incomplete = tuple(dict.fromkeys([*table.incomplete, *ids]))
    return replace(table, incomplete=incomplete, repairs=(*table.repairs, *repairs))


def _read_mask(
    path: str, class_mask: str, names: ClassNames | None, encoding: MaskEncoding
) -> _Mask:
    """Read the objects of one mask file. Their classes come from `class_mask`, if it is given."""
    values = read_values(path)
    mask = _Mask(values.shape)
    regions = regions_in(values, path)
    found = encoding.values.union(region.value for region in regions)
    void = void_values(found, path, has_zeros=not values.all())
    regions = [region for region in regions if region.value not in void]
    if void and hides_objects(values, void):
        mask.repairs.append(f"{IGNORED_DROPPED}: {path}, value {max(void)}")
        mask.is_complete = False
    if encoding.is_binary and len(regions) == 1:
        values = connected_regions(values == regions[0].value)
        regions = regions_of(values, path)
        if len(regions) > 1:
            mask.repairs.append(f"mask is binary, so each connected region is one object: {path}")
    if not class_mask:
        only = set(names.by_value.values()) if names else set()
        name = only.pop() if len(only) == 1 else _UNNAMED
        mask.objects = [(name, region) for region in regions]
        return mask
    class_names = classes_under(regions, values, class_mask, names)
    for name, region in zip(class_names, regions, strict=True):
        if name:
            mask.objects.append((name, region))
        else:
            what = "object has no class in its class mask, dropped"
            mask.repairs.append(f"{what}: {path}, value {region.value}")
            mask.is_complete = False
    return mask


FORMAT = Format(
    "instance masks",
    read=read_instance_masks,
    label_files=LabelFiles(".png", lambda path: True, pair=pair_masks),
    is_last_resort=True,
)
