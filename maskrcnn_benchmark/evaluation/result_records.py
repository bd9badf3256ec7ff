"""The records of a file of COCO results, as any tool wrote them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TypeVar

import hotcoco
import msgspec
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.rotation import are_crossed
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.coco_format import RECORD_FIELDS, Category
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.readings import BoxForm, Key, Reading, are_fractions, box_forms
from maskrcnn_benchmark.evaluation.results import COCOResults
from maskrcnn_benchmark.utils.run_files import BOXES, CATEGORIES

_Content = TypeVar("_Content")
Points = NDArray[np.float64]


class _Rle(msgspec.Struct, gc=False):
    """A run-length mask. Its `size` is (height, width)."""

    size: tuple[int, int]
    counts: str | list[int]


class _Record(msgspec.Struct, gc=False):
    """One detection in a results file."""

    score: float
    image_id: Key | None = None
    file_name: str | None = None
    category_id: int | None = None
    category_name: str | None = None
    bbox: list[float] | None = None
    segmentation: _Rle | list[list[float]] | None = None
    keypoints: list[float] | None = None
    obb: list[float] | None = None


class _Image(msgspec.Struct, gc=False):
    """An entry of a COCO file's `images`."""

    id: Key
    file_name: str | None = None
    width: float | None = None
    height: float | None = None


class _Lists(msgspec.Struct, kw_only=True):
    """The images and the categories that a results file refers to, where they are listed."""

    images: list[_Image] = []
    categories: list[Category] = []


class _Document(_Lists):
    """Results that are written as a whole COCO annotation file."""

    annotations: list[_Record]


class ResultRecords:
    """A file's records, with the name or else the id of each one's image and class."""

    def __init__(self, file: Path) -> None:
        """Read a results file, and work out its images, its classes and the tasks it can score."""
        self.file = file
        self.records, lists = _read(file)

        names = {str(image.id): image.file_name for image in lists.images}
        image_names = [r.file_name or names.get(str(r.image_id)) for r in self.records]
        self.names_images = all(image_names)
        """Whether the image keys are file names, and not ids."""
        self._images = self._keys("image_id", image_names)
        self.listed_sizes = {
            image.file_name or image.id: (image.width, image.height)
            for image in lists.images
            if bool(image.file_name) == self.names_images
        }
        """The width and height of each image that the file lists, with or without detections."""
        self.image_keys = list(dict.fromkeys([*self._images, *self.listed_sizes]))

        names = {str(category.id): category.name for category in lists.categories}
        class_names = [r.category_name or names.get(str(r.category_id)) for r in self.records]
        self.names_classes = all(class_names)
        """Whether the class keys are names, and not ids."""
        classes = self._keys("category_id", class_names)
        self.class_keys = list(dict.fromkeys(classes))
        self.listed_classes = [category.name for category in lists.categories]
        """The names of the classes that the file lists, with or without detections."""
        indices = {key: index for index, key in enumerate(self.class_keys)}
        self._class_indices = np.array([indices[key] for key in classes], np.int64)

        self.tasks = self._tasks()
        self._has_fractional_polygons = are_fractions(self._polygon_coordinates())

    def _keys(self, field: str, names: Sequence[str | None]) -> list[Key]:
        """Each record's entry of `names` if all have one, and otherwise its id in `field`."""
        if all(names):
            return [str(name) for name in names]
        ids = [getattr(record, field) for record in self.records]
        if None in ids:
            raise InputError(
                f"{self.file}: detection {ids.index(None) + 1} has no {field}. Add it."
            )
        return ids

    def _tasks(self) -> tuple[str, ...]:
        """The tasks that can be scored. Masks and corners give boxes too, but keypoints do not."""
        tasks = [
            task
            for task, field in RECORD_FIELDS.items()
            if any(getattr(record, field) for record in self.records)
        ]
        if self.records and not tasks:
            raise InputError(
                f"{self.file} has no bbox, segmentation, keypoints or obb. Name COCO results."
            )
        if tasks == ["keypoints"]:
            return ("keypoints",)
        return tuple(dict.fromkeys(["bbox", *tasks]))

    def _polygon_coordinates(self) -> Iterator[float]:
        """Every x and y of every record's polygons and rotated box."""
        for record in self.records:
            yield from record.obb or ()
            if isinstance(record.segmentation, list):
                yield from chain.from_iterable(record.segmentation)

    def box_forms(self) -> list[BoxForm]:
        """The forms that the boxes could have. Those made from masks or keypoints are COCO's."""
        boxes = [record.bbox or () for record in self.records]
        if any(len(box) != 4 for box in boxes):
            return [BoxForm()]
        return box_forms(np.array(boxes, np.float64).reshape(-1, 4))

    def detections(self, dataset: TableDataset, images: Reading) -> list[Detections]:
        """Each item's detections, with boxes as written. Labels are indices into `class_keys`."""
        for key, size in self.listed_sizes.items():
            actual = dataset.table.size(dataset.rows[images.numbers[key]])
            if all(size) and size != actual:
                raise InputError(
                    f"{self.file} is about an image {key!r} of size {size[0]:g}x{size[1]:g}, but "
                    f"that of {dataset.table.source} is {actual[0]}x{actual[1]}. Detect on those "
                    "images."
                )
        numbers = defaultdict(list)
        for number, key in enumerate(self._images):
            numbers[dataset.rows[images.numbers[key]]].append(number)
        return [self._detections_in_image(dataset, row, numbers[row]) for row in dataset.rows]

    def _detections_in_image(
        self, dataset: TableDataset, row: int, numbers: list[int]
    ) -> Detections:
        """The records at the indices `numbers`, as the detections of the image in `row`."""
        size = dataset.table.size(row)
        polygon_scale = size if self._has_fractional_polygons else (1, 1)
        count = dataset.table.keypoints.shape[1]
        if numbers and not count:
            count = len(self.records[0].keypoints or ()) // 3
        boxes = []
        masks = []
        points = []
        corners = []
        for number in numbers:
            record = self.records[number]
            try:
                if "segm" in self.tasks:
                    masks.append(_mask(record.segmentation, size, polygon_scale))
                if "keypoints" in self.tasks:
                    points.append(_points(record.keypoints or [], count, size))
                if "obb" in self.tasks:
                    corners.append(_corners(record.obb or []) * polygon_scale)
                boxes.append(_box(record, masks[-1:], corners[-1:] or points[-1:], size))
            except InputError as error:
                place = f"detection {number + 1}, on {dataset.table.file_names[row]}"
                raise InputError(f"{self.file}: {place}, {error}") from error
        return Detections(
            np.array(boxes, np.float64).reshape(-1, 4),
            np.array([self.records[number].score for number in numbers], np.float64),
            self._class_indices[numbers],
            masks if "segm" in self.tasks else None,
            np.array(points) if points else None,
            corners=np.array(corners) if corners else None,
        )


def is_own_result_file(file: Path) -> bool:
    """Whether the file is one of those that validation and `maskrcnn test` write for a data set."""
    return file.stem in COCOResults.METRICS and file.with_name(CATEGORIES).is_file()


def _read(file: Path) -> tuple[list[_Record], _Lists]:
    """The records, and the images and categories that the file or our own beside it lists."""
    content = _decode_with(file, msgspec.json.Decoder(list[_Record] | _Document, strict=False))
    if isinstance(content, _Document):
        return content.annotations, content
    if is_own_result_file(file):
        _add_boxes(content, file.with_name(BOXES))
        return content, _Lists(categories=decode(file.with_name(CATEGORIES), list[Category]))
    images = file.with_name("images.json")
    if images.is_file() and all(record.category_name for record in content):
        return content, decode(images, _Lists)
    return content, _Lists()


def _add_boxes(records: Sequence[_Record], box_file: Path) -> None:
    """Give other shapes the boxes that were predicted with them, if `box_file` has those."""
    if any(record.bbox for record in records) or not box_file.is_file():
        return
    boxed = decode(box_file, list[_Record])
    if [(r.image_id, r.score) for r in boxed] == [(r.image_id, r.score) for r in records]:
        for record, twin in zip(records, boxed, strict=True):
            record.bbox = twin.bbox


def decode(file: Path, kind: type[_Content]) -> _Content:
    """Read a JSON file as the type `kind`. A whole number may be written as 1.0 or as "1"."""
    return _decode_with(file, msgspec.json.Decoder(kind, strict=False))


def _decode_with(file: Path, decoder: "msgspec.json.Decoder[_Content]") -> _Content:
    """Read a JSON file with this decoder. A file that cannot be read is an InputError."""
    try:
        text = file.read_bytes().removeprefix(b"\xef\xbb\xbf")
        return decoder.decode(text)
    except OSError as error:
        raise InputError(f"Cannot read the detections in {file}: {error.strerror}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f"Cannot read the detections in {file}: {error}. COCO results are a JSON list, in "
            "which each has an image_id, a category_id, a score, and a bbox, mask or keypoints."
        ) from error


def _mask(
    given: _Rle | list[list[float]] | None, size: tuple[int, int], polygon_scale: tuple[int, int]
) -> str:
    """The compressed counts of a mask. A polygon's x and y are multiplied by `polygon_scale`."""
    width, height = size
    if given is None:
        raise InputError("has no segmentation, although others do. Give all of them one.")
    if isinstance(given, list):
        if any(len(polygon) % 2 for polygon in given):
            raise InputError("has a polygon of an odd length. Give it as x, y, x, y, ...")
        polygons = [
            (np.reshape(polygon, (-1, 2)) * polygon_scale).ravel().tolist()
            for polygon in given
            if len(polygon) >= 6
        ]
        return rle.compress_lengths(rle.polygon_lengths(polygons, size), size)
    if given.size != (height, width):
        raise InputError(
            f"has a mask of {given.size[1]}x{given.size[0]} pixels, but the image is "
            f"{width}x{height}. Give masks at the size of their images."
        )
    counts = given.counts
    runs = rle.decompress([counts])[0] if isinstance(counts, str) else np.array(counts)
    if runs is None or runs.sum() != width * height or runs.min() < 0:
        raise InputError("has a mask whose counts do not cover the image. Write the file again.")
    if isinstance(counts, str):
        return counts
    return rle.compress_lengths(runs, size)


def _points(values: list[float], count: int, size: tuple[int, int]) -> Points:
    """A record's keypoints as [K, 3] in pixels. Ultralytics may leave out each third number."""
    if not count or len(values) not in (2 * count, 3 * count):
        raise InputError(
            f"has {len(values)} numbers for {count} keypoints. Give x, y and a score for each."
        )
    points = np.ones((count, 3))
    points[:, : len(values) // count] = np.reshape(values, (count, -1))
    if are_fractions(points[:, :2].flat):
        points[:, :2] *= size
    return points


def _corners(values: list[float]) -> Points:
    """A record's rotated box as [4, 2]."""
    if len(values) != 8:
        raise InputError(
            f"has {len(values)} numbers in its obb. Give x and y of four corners in order."
        )
    corners = np.array(values, np.float64).reshape(4, 2)
    if are_crossed([(x, y) for x, y in corners.tolist()]):
        raise InputError("has an obb whose edges cross. Give its corners in order around the box.")
    return corners


def _box(
    record: _Record, mask: list[str], points: list[Points], size: tuple[int, int]
) -> Sequence[float]:
    """The record's own box, or else that around its mask or points, as in pycocotools.

    `mask` and `points` hold the record's decoded mask and its corners or keypoints, or are empty.
    """
    if record.bbox and len(record.bbox) == 4:
        return record.bbox
    if record.bbox or not (mask or points):
        raise InputError("has no bbox of four numbers. Give x, y, width and height.")
    if mask:
        return list(hotcoco.mask.to_bbox({"size": [size[1], size[0]], "counts": mask[0]}))
    places = points[0][:, :2]
    return [*places.min(axis=0), *np.ptp(places, axis=0)]
