"""The annotation table: what every reader yields and all training and scoring consume.

Shapes: I images, O objects, P polygons, V vertices, U runs, K keypoints an object.
An array named `*_starts` cuts a flat array into pieces: piece `i` is `[starts[i]:starts[i + 1]]`.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from maskrcnn_benchmark.data.media.bands import picture_of
from maskrcnn_benchmark.data.media.channels import Channels
from maskrcnn_benchmark.data.media.images import Raster, open_image
from maskrcnn_benchmark.data.media.intensities import Range
from maskrcnn_benchmark.data.rle import PlainRle
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.sides import swap_by_names


@dataclass(frozen=True)
class Accounts:
    """What a reader did with the files beside its source, by their absolute paths."""

    labels: Sequence[str] = ()
    """The label files, one for each image, that it read."""
    others: Sequence[str] = ()
    """Further files that it used, such as lists of images or of names."""
    unread: Sequence[str] = ()
    """The label files for which it found no image."""
    unlabelled: Sequence[str] = ()
    """The table's images that have no label file, and so are background."""
    undrawn: Sequence[str] = ()
    """The ids of the images without a shape, from a tool that also lists those that nobody saw."""


@dataclass(frozen=True, eq=False)
class AnnotationTable:
    """A validated data set as flat arrays. Objects are grouped by image, in file order.

    Coordinates are continuous and in the pixels of the image as stored. An object has
    polygons, runs, or (if it was labelled with a box alone) neither.
    """

    source: Path
    """The annotation file or folder."""
    root: Path
    """The folder that `file_names` are relative to."""
    classes: Classes

    image_ids: list[int | str]
    file_names: list[str]
    sizes: NDArray[np.int32]  # [I, 2] width, height
    object_starts: NDArray[np.int64]  # [I + 1]

    object_ids: NDArray[np.int64]  # [O]
    labels: NDArray[np.int64]  # [O] from 1
    boxes: NDArray[np.float64]  # [O, 4] x, y, width, height; not clipped, so that scores are exact
    areas: NDArray[np.float64]  # [O]
    crowd: NDArray[np.bool_]  # [O] COCO's crowds and VOC's difficult objects
    degenerate: NDArray[np.bool_]  # [O] none of the box is inside the image: never trained on

    polygon_starts: NDArray[np.int64]  # [O + 1] into the polygons
    vertex_starts: NDArray[np.int64]  # [P + 1] into `vertices`; three vertices a polygon or more
    vertices: NDArray[np.float64]  # [V, 2]

    run_starts: NDArray[np.int64]  # [O + 1] into `run_ends`
    run_ends: NDArray[np.int32]  # [U] running sums of an object's column-major RLE counts

    keypoints: NDArray[np.float64]  # [O, K, 3] x, y, visibility; K is 0 without keypoints
    keypoint_names: tuple[str, ...] = ()
    """The first list of K names. `classes.keypoints_of` gives each class's own."""
    keypoint_flips: tuple[int, ...] = ()
    """What each keypoint becomes in a mirror. Empty unless the file says so for all classes."""
    swaps: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Each class's keypoint flips by its name, where the keypoints' names do not give them."""

    is_rotated: bool = False
    """Whether the labels are rotated boxes. Each is then its object's only polygon, with four
    vertices in order, which may lie outside the image. `boxes` are their upright bounds."""

    scores: NDArray[np.float64] | None = None  # [O] if the objects are a model's detections

    incomplete: tuple[int | str, ...] = ()
    """The ids of the images that show an object which is not in the table, or a region to ignore.
    No model can ignore a region, so these images are neither trained on nor scored."""
    predicted: tuple[int | str, ...] = ()
    """The ids of the images whose objects were read with scores, as a model's detections are."""
    prelabelled: tuple[int | str, ...] = ()
    """The ids of the images whose labels a model made and nobody has changed. These are trained
    on, but are no truth to score against. See `formats.provenance`."""

    repairs: tuple[str, ...] = ()
    """What the reader changed or dropped, each as "what happened: image and annotation"."""
    accounts: Accounts = Accounts()
    intensity_range: Range = ()
    """The values of images with over 8 bits that become 0 and 255, for the model that reads it."""
    channels: Channels = ()
    """Which of the images' channels that model sees."""
    shown_channels: tuple[int, ...] = ()
    """The indices, among those channels, of the ones that pictures show."""

    def __len__(self) -> int:
        """The number of images."""
        return len(self.image_ids)

    def image_path(self, row: int) -> Path:
        return self.root / self.file_names[row]

    def image(self, row: int) -> Raster:
        """Open the image in `row` as bytes, by the table's intensity range and channels.

        Once there is a range, one image whose values do not suit it ends no run.
        `checks.validation` tells if most do not.
        """
        limits = self.intensity_range
        return open_image(
            self.image_path(row), self.size(row), limits, self.channels, vet=not limits
        )

    def picture(self, row: int) -> Raster:
        """Open the image in `row` as RGB, for people to look at."""
        return picture_of(self.image(row), self.shown_channels)

    def image_paths(self, rows: NDArray[np.int64]) -> list[str]:
        """The paths of the images in `rows`, as strings, which are much quicker to make."""
        root = str(self.root)
        return [os.path.join(root, self.file_names[row]) for row in rows.tolist()]

    def is_complete(self) -> NDArray[np.bool_]:
        """Whether the table has all the objects of each image, [I]."""
        incomplete = set(self.incomplete)
        return np.array([id not in incomplete for id in self.image_ids], bool)

    def is_prelabelled(self) -> NDArray[np.bool_]:
        """Whether each image has only a model's untouched labels, [I]."""
        prelabelled = set(self.prelabelled)
        return np.array([id in prelabelled for id in self.image_ids], bool)

    def complete(self) -> Self:
        """The table without its incomplete images."""
        return self.select(np.flatnonzero(self.is_complete())) if self.incomplete else self

    def objects(self, row: int) -> slice:
        """The slice of the object arrays that belongs to the image in `row`."""
        return slice(int(self.object_starts[row]), int(self.object_starts[row + 1]))

    def size(self, row: int) -> tuple[int, int]:
        """The (width, height) of the image in `row`."""
        return int(self.sizes[row, 0]), int(self.sizes[row, 1])

    def images_of_labels(self) -> NDArray[np.int64]:
        """How many images have each label, from the background's 0 on."""
        labels = np.unique(np.stack([self.object_rows(), self.labels]), axis=1)[1]
        return np.bincount(labels, minlength=len(self.classes) + 1)

    def most_objects(self) -> int:
        """The largest number of objects in one image."""
        return int(np.diff(self.object_starts).max(initial=0))

    def object_rows(self) -> NDArray[np.int64]:
        """The row of each object's image, [O]."""
        return np.repeat(np.arange(len(self)), np.diff(self.object_starts))

    def has_mask(self) -> NDArray[np.bool_]:
        """Whether each object has polygons or runs, [O]."""
        return (np.diff(self.polygon_starts) > 0) | (np.diff(self.run_starts) > 0)

    def swap_of(self, label: int) -> tuple[int, ...]:
        """What each of a class's K keypoints becomes in a mirror. Empty if that is not known."""
        swap = self.swaps.get(self.classes.names[label - 1])
        swap = swap or swap_by_names(self.classes.keypoints_of(label))
        # Exports write a list that swaps nothing whether or not the points have sides.
        if not swap or sorted(self.keypoint_flips) != list(self.keypoint_flips):
            swap = self.keypoint_flips
        if not swap:
            return ()
        return (*swap, *range(len(swap), self.keypoints.shape[1]))

    def swaps_of(self, objects: NDArray[np.int64]) -> NDArray[np.int64]:
        """Each object's `swap_of`, [N, K]. Where that is not known, each point stays itself."""
        same = range(self.keypoints.shape[1])
        swaps = [self.swap_of(label) or same for label in self.labels[objects].tolist()]
        return np.array(swaps, np.int64).reshape(len(objects), len(same))

    def polygons(self, index: int) -> list[list[float]]:
        """One object's polygons, each as x, y, x, y, ..."""
        starts = self.vertex_starts[self.polygon_starts[index] : self.polygon_starts[index + 1] + 1]
        return [self.vertices[start:end].ravel().tolist() for start, end in pairwise(starts)]

    def run_lengths(self, index: int) -> NDArray[np.int32]:
        """One object's uncompressed RLE counts; empty if it has none."""
        ends = self.run_ends[self.run_starts[index] : self.run_starts[index + 1]]
        return np.diff(ends, prepend=np.int32(0))

    def segmentation(self, index: int, size: tuple[int, int]) -> PlainRle | list[list[float]]:
        """One object's mask as COCO writes it: an RLE, or polygons (none for a box alone).

        `size` is its image's width and height.
        """
        if self.run_starts[index] == self.run_starts[index + 1]:
            return self.polygons(index)
        return {"size": [size[1], size[0]], "counts": self.run_lengths(index).tolist()}

    def select(self, rows: NDArray[np.int64]) -> Self:
        """The table of the images in `rows`."""
        object_starts, objects = take_pieces(self.object_starts, rows)
        polygon_starts, polygons = take_pieces(self.polygon_starts, objects)
        vertex_starts, vertices = take_pieces(self.vertex_starts, polygons)
        run_starts, runs = take_pieces(self.run_starts, objects)
        by_object = ("object_ids", "labels", "boxes", "areas", "crowd", "degenerate", "keypoints")
        return replace(
            self,
            image_ids=[self.image_ids[row] for row in rows.tolist()],
            file_names=[self.file_names[row] for row in rows.tolist()],
            sizes=self.sizes[rows],
            object_starts=object_starts,
            polygon_starts=polygon_starts,
            vertex_starts=vertex_starts,
            vertices=self.vertices[vertices],
            run_starts=run_starts,
            run_ends=self.run_ends[runs],
            scores=None if self.scores is None else self.scores[objects],
            **{name: getattr(self, name)[objects] for name in by_object},
        )


def starts_of(lengths: ArrayLike) -> NDArray[np.int64]:
    """Map lengths [N] to starts [N + 1]."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def take_pieces(
    starts: NDArray[np.int64], pieces: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The starts of the chosen pieces once laid end to end, and the indices of their elements."""
    lengths = np.diff(starts)[pieces]
    new_starts = starts_of(lengths)
    elements = np.repeat(starts[pieces] - new_starts[:-1], lengths)
    elements += np.arange(len(elements))
    return new_starts, elements
