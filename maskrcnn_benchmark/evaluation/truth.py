"""The ground truth of any data set, as a table."""

from pathlib import Path
from typing import Any

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.formats.builder import TableBuilder
from maskrcnn_benchmark.data.rle import Rle
from maskrcnn_benchmark.evaluation.detections import encode_bitmaps
from maskrcnn_benchmark.structures.bounding_box import BoxList


def as_table_dataset(dataset: Any, masks: bool) -> TableDataset:
    """A data set's ground truth as a TableDataset, with its masks if `masks` is set.

    A user's data set is read from its BoxLists: `get_groundtruth`'s, or else its items'.
    Image ids are indices and category ids are labels. `CLASSES` names the labels, if it exists.
    """
    if isinstance(dataset, TableDataset):
        return dataset
    builder = TableBuilder(Path(type(dataset).__name__), kept_repeats=1)
    names = getattr(dataset, "CLASSES", ())
    for label, name in enumerate(names[1:], 1):
        builder.add_class(label, name)
    num_labels = max(1, len(names))
    for index in range(len(dataset)):
        info = dataset.get_img_info(index)
        size = (int(info["width"]), int(info["height"]))
        builder.add_image(index, f"item {index}", *size)
        has_shortcut = hasattr(dataset, "get_groundtruth")
        target = dataset.get_groundtruth(index) if has_shortcut else dataset[index][1]
        while num_labels <= max(map(int, target.get_field("labels")), default=0):
            builder.add_class(num_labels, str(num_labels))
            num_labels += 1
        _add_objects(builder, index, target, size, masks)
    return TableDataset(builder.build())


def _add_objects(
    builder: TableBuilder, index: int, target: BoxList, size: tuple[int, int], masks: bool
) -> None:
    """Add the objects of `target` to the image `index`, scaled to its `size` (width, height)."""
    geometry = target.copy_with_fields("keypoints", skip_missing=True).convert("xyxy").resize(size)
    encoded: list[Rle | None] = [None] * len(target)
    if masks and target.has_field("masks") and len(target):
        field = target.get_field("masks")
        # Polygons resize exactly. Bitmaps are left to `encode_bitmaps`, which does not erode them.
        bitmaps = (field.resize(size) if field.mode == "poly" else field).get_mask_tensor()
        bitmaps = bitmaps.reshape(len(target), *bitmaps.shape[-2:]) != 0
        encoded = [
            Rle(counts, (size[1], size[0])) if bitmap.any() else None
            for bitmap, counts in zip(bitmaps, encode_bitmaps(bitmaps, size), strict=True)
        ]
    keypoints = [None] * len(target)
    if geometry.has_field("keypoints"):
        keypoints = geometry.get_field("keypoints").keypoints.flatten(1).tolist()
    boxes = geometry.convert("xywh").bbox.tolist()
    objects = zip(target.get_field("labels"), boxes, encoded, keypoints, strict=True)
    for label, box, mask, points in objects:
        builder.add_object(index, int(label), box=box, mask=mask, keypoints=points)
