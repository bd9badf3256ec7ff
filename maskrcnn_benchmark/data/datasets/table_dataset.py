"""A data set over an annotation table, whichever reader made it."""

import dataclasses
from collections.abc import Callable
from typing import Self, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import Dataset

from maskrcnn_benchmark.data.datasets.abstract import ImageInfo, Picture, Sample
from maskrcnn_benchmark.data.keypoint_lists import in_order
from maskrcnn_benchmark.data.media.channels import Channels
from maskrcnn_benchmark.data.media.intensities import Range
from maskrcnn_benchmark.data.rle import polygon_lengths, window_of
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.structures.bounding_box import BoxList, Pixels, boxlist_type
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.keypoint import Keypoints, PersonKeypoints
from maskrcnn_benchmark.structures.segmentation_mask import BinaryMaskList, SegmentationMask
from maskrcnn_benchmark.utils.fast_path import FastPath, has_fast_path
from maskrcnn_benchmark.utils.sparse import sparse_zeros

Transforms = Callable[[Picture, BoxList], tuple[Picture, BoxList]]

_MIN_VISIBLE_PERSON_KEYPOINTS = 10


class _RotatedOutlines(SegmentationMask):
    """Rotated boxes as polygons. Their corners are positions under either box convention."""

    def mirror(self, method: int, pixels: Pixels) -> Self:
        return super().mirror(method, Pixels.CONTINUOUS)


class TableDataset(FastPath, Dataset[Sample]):
    """A data set whose items are the images in some `rows` of an annotation table.

    An item is (PIL image, BoxList, index), the first two through `transforms` if there are any.
    Loaders read the table itself, and no items, where `is_read_as_table` allows it.
    """

    fast_path = True
    has_own_transforms = False
    """Whether `transforms` differ from those that the config asks for."""
    is_divided = False
    """Whether it is one side of a hold-out."""
    keep_crowds = False
    """Whether crowds are objects like any other, in targets and in `drop_empty_images`."""
    pixels = Pixels.INCLUSIVE
    """The convention of the targets' corners."""

    def __init__(self, table: AnnotationTable, transforms: Transforms | None = None) -> None:
        """Start with every row of the table as an item, and with the table's own classes."""
        self.table = table
        self.whole = table
        """The table as it was read, before any images were held out or left out."""
        self.rows: NDArray[np.int64] = np.arange(len(table))
        """The table row of each item."""
        self.transforms = transforms
        self.category_ids = dict(enumerate(table.classes.ids, 1))
        """Label -> the id in this data set's own file, for the classes that the file lists."""
        self.categories = dict(zip(table.classes.ids, table.classes.names, strict=True))
        self._classes = table.classes
        self._has_masks = bool(table.has_mask().any())

    @property
    def classes(self) -> Classes:
        """The classes that the labels stand for: the file's, or a model's after `use_classes`."""
        return self._classes

    def labelled_classes(self) -> Classes:
        """The classes of the table that have objects."""
        classes = self.table.classes
        indices = (np.unique(self.table.labels) - 1).tolist()
        names = tuple(classes.names[index] for index in indices)
        return Classes(names, tuple(classes.ids[index] for index in indices))

    def respelled(self, classes: Classes) -> Classes:
        """A model's `classes` in this data set's spelling, such as `Cat` for `cat`.

        Classes with objects are matched first, since some tools list an empty parent class whose
        name differs from its child's only in case.
        """
        return classes.spelled_as(self.labelled_classes()).spelled_as(self.table.classes)

    def use_classes(self, classes: Classes) -> None:
        """Relabel the objects, and reorder their keypoints, to match a model's `classes` by name.

        The file's other classes get the labels after those.
        """
        merged = Classes.union([classes, self.table.classes])
        labels = {name: label for label, name in enumerate(merged.names, 1)}
        new_labels = np.array([0, *(labels[name] for name in self.table.classes.names)])
        table_classes = Classes(merged.names, merged.ids).with_keypoints_of([self.table.classes])
        table = dataclasses.replace(
            self.table, classes=table_classes, labels=new_labels[self.table.labels]
        )
        self.table = in_order(table, classes.keypoints)
        self.category_ids = {int(new_labels[label]): id for label, id in self.category_ids.items()}
        self._classes = classes
        if not self.has_objects():  # Then a detection of any class is false, listed or not.
            ids = self.category_ids
            listed = Classes(tuple(merged.names[n - 1] for n in ids), tuple(ids.values()))
            every = Classes.union([listed, classes])
            self.category_ids = {labels[name]: id for name, id in zip(every.names, every.ids)}

    def use_range(self, limits: Range) -> None:
        """Set the intensity range by which images of over 8 bits become bytes."""
        if limits != self.table.intensity_range:
            self.table = dataclasses.replace(self.table, intensity_range=limits)

    def use_channels(self, channels: Channels, shown: tuple[int, ...] = ()) -> None:
        """Set the channels that are read, and the indices among them of those in pictures."""
        self.table = dataclasses.replace(self.table, channels=channels, shown_channels=shown)

    def has_objects(self) -> bool:
        """Whether any item has an object. Crowds count."""
        return bool(np.diff(self.table.object_starts)[self.rows].any())

    def has_truth(self, task: str) -> bool:
        """Whether any object is labelled with what a task such as "segm" needs."""
        if task == "keypoints":
            return bool(self.table.keypoints.size)
        if task == "obb":
            return self.table.is_rotated
        return bool(self.table.has_mask().any()) if task == "segm" else self.has_objects()

    def keep(self, wanted: NDArray[np.bool_]) -> None:
        """Narrow the table to the images that are `wanted`, [I]."""
        kept = np.flatnonzero(wanted)
        self.table = self.table.select(kept)
        self.rows = np.searchsorted(kept, self.rows[wanted[self.rows]])

    def trainable(self, objects: slice = slice(None)) -> NDArray[np.bool_]:
        """Which of the table's objects go into targets."""
        return ~self.table.degenerate[objects] & (self.keep_crowds | ~self.table.crowd[objects])

    def drop_empty_images(self, min_keypoints: int = -1) -> None:
        """Keep the images that have an object and, if the table has keypoints, enough of them.

        Enough is ten of a person's 17, and one of any smaller set.
        """
        table = self.table
        owners = table.object_rows()
        keep = np.bincount(owners[self.trainable()], minlength=len(table)) > 0
        if count := table.keypoints.shape[1]:
            visible = np.bincount(owners, (table.keypoints[..., 2] > 0).sum(axis=1), len(table))
            enough = _MIN_VISIBLE_PERSON_KEYPOINTS if count >= len(PersonKeypoints.NAMES) else 1
            keep &= visible >= (enough if min_keypoints < 0 else min_keypoints)
        self.rows = self.rows[keep[self.rows]]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, idx: int) -> Sample:
        row = self.rows[idx]
        pixels = np.asarray(self.table.image(row))
        image: Picture
        if pixels.shape[2] == 3:
            image = Image.fromarray(pixels)
        else:  # Pillow has no mode for bands.
            image = torch.from_numpy(pixels).permute(2, 0, 1) / 255
        target = self.get_groundtruth(idx)
        if self.transforms is not None:
            image, target = self.transforms(image, target)
        return image, target, idx

    def get_img_info(self, index: int) -> ImageInfo:
        """An item's image `id`, `file_name`, `width` and `height`."""
        row = self.rows[index]
        width, height = self.table.size(row)
        id = self.table.image_ids[row]
        file_name = self.table.file_names[row]
        return {"id": id, "file_name": file_name, "width": width, "height": height}

    def get_groundtruth(self, index: int) -> BoxList:
        """An item's target before any transform.

        It has clipped boxes with `labels`, and `masks` and `keypoints` where the table has them.
        """
        table = self.table
        row = self.rows[index]
        size = table.size(row)
        span = table.objects(row)
        objects = span.start + np.flatnonzero(self.trainable(span))
        target = boxlist_type(self.pixels)(table.boxes[objects], size, "xywh").convert("xyxy")
        target.add_field("labels", torch.from_numpy(table.labels[objects]))
        if self._has_masks or table.is_rotated:
            target.add_field("masks", self._masks(objects, size))
        if table.keypoints.shape[1]:
            target.add_field("keypoints", self._keypoints(objects, size))
        return target.clip_to_image(remove_empty=False)

    def _masks(self, objects: NDArray[np.int64], size: tuple[int, int]) -> SegmentationMask:
        """The masks of these objects: polygons, or bitmaps if any object has an RLE.

        An object labelled with a box alone gets a blank mask.
        """
        masks = [self.table.segmentation(index, size) for index in objects.tolist()]
        if self.table.is_rotated:
            return _RotatedOutlines(masks, size, "poly")
        if all(isinstance(mask, list) for mask in masks):
            return SegmentationMask(masks, size, "poly")
        width, height = size
        bitmaps = sparse_zeros((len(masks), height, width))
        for bitmap, mask in zip(bitmaps, masks, strict=True):
            lengths = polygon_lengths(mask, size) if isinstance(mask, list) else mask["counts"]
            window = window_of(np.cumsum(lengths), height)
            bitmap[window.place] = window.mask
        result = SegmentationMask([], size, "mask")
        assert isinstance(result.instances, BinaryMaskList)
        # The constructor would copy them, and so use the memory that no mask touches.
        result.instances.masks = torch.from_numpy(bitmaps.view(np.uint8))
        return result

    def _keypoints(self, objects: NDArray[np.int64], size: tuple[int, int]) -> Keypoints:
        """The keypoints of these objects, with the swaps that a mirror makes among them."""
        is_person = list(self.table.keypoint_names) == PersonKeypoints.NAMES
        kind = PersonKeypoints if is_person else Keypoints
        points = kind(self.table.keypoints[objects], size)
        swaps = self.table.swaps_of(objects)
        if not len(swaps):
            return points
        if (swaps == swaps[0]).all():
            return points.with_flips(swaps[0].tolist())
        return points.with_flips(swaps.tolist())


def is_read_as_table(dataset: object) -> TypeGuard[TableDataset]:
    """Whether batches made from the data set's table equal its items, which are then not needed."""
    return (
        isinstance(dataset, TableDataset)
        and has_fast_path(dataset)
        and not dataset.has_own_transforms
    )
