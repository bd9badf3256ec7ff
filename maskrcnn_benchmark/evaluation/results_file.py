"""Read the detections that any tool wrote in COCO's form, as those of a data set's images."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import hotcoco
import msgspec
import numpy as np

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.coco_format import CATEGORIES, Category
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.readings import Key, Reading, class_readings, image_readings
from maskrcnn_benchmark.evaluation.results import COCOResults

_DECISIVE = 3
"""A reading wins if this many times more boxes lie on objects under it than under any other."""

logger = logging.getLogger(__name__)


class _Rle(msgspec.Struct, gc=False):
    size: tuple[int, int]
    counts: str | list[int]


class _Record(msgspec.Struct, gc=False):
    score: float
    image_id: Key | None = None
    file_name: str | None = None
    category_id: int | None = None
    category_name: str | None = None
    bbox: list[float] | None = None
    segmentation: _Rle | list[list[float]] | None = None
    keypoints: list[float] | None = None


class _Image(msgspec.Struct, gc=False):
    id: Key
    file_name: str | None = None
    width: float | None = None
    height: float | None = None


class _Lists(msgspec.Struct, kw_only=True):
    images: list[_Image] = []
    categories: list[Category] = []


class _Document(_Lists):
    annotations: list[_Record]


def read_results(
    file: Path, datasets: Mapping[str, TableDataset]
) -> tuple[str, list[Detections], tuple[str, ...]]:
    """The name of the data set that the file is about, each item's detections, and the tasks.

    Names count before ids. A data set without objects takes on the classes that the file names.
    """
    content = _Content(file)
    name, image_maps = content.data_set(datasets)
    dataset = datasets[name]
    class_maps = class_readings(file, content.classes, content.names_classes, dataset)
    readings = [(items, labels) for items in image_maps for labels in class_maps]
    best = content.detections(dataset, *readings[0])
    if len(readings) > 1 and dataset.has_objects() and not content.has_ids_of(dataset):
        others = [content.detections(dataset, *reading) for reading in readings[1:]]
        ranked = sorted(
            ((_hits(dataset, one), one) for one in (best, *others)), key=lambda p: -p[0]
        )
        (most, best), (next_most, _) = ranked[:2]
        if most <= _DECISIVE * next_most:
            doubt, field = "category ids count from 0 or from 1", "category_name"
            if len(image_maps) > 1:
                doubt, field = f"image ids are file names or the ids in {name}", "file_name"
            raise InputError(
                f"{file} does not show whether its {doubt}. Give each detection a {field}."
            )
        logger.info(
            "The ids in %s have several readings. The one that fits the labels is used", file
        )
    if 0 < content.listed < len(dataset):
        logger.warning(
            "%s is about %d of the %d images of %s. Objects in the others count as missed.",
            *(file, content.listed, len(dataset), name),
        )
    return name, best, content.tasks


class _Content:
    """A file's records, with the name or else the id of each one's image and class."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.records, lists = _read(file)
        names = {str(image.id): image.file_name for image in lists.images}
        self.images, self.names_images = self._keys(
            "image_id", [r.file_name or names.get(str(r.image_id)) for r in self.records]
        )
        names = {str(category.id): category.name for category in lists.categories}
        self.classes, self.names_classes = self._keys(
            "category_id", [r.category_name or names.get(str(r.category_id)) for r in self.records]
        )
        self.sizes = {
            image.file_name or image.id: (image.width, image.height)
            for image in lists.images
            if bool(image.file_name) == self.names_images
        }
        self.listed = len(self.sizes)
        fields = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}
        tasks = [t for t, field in fields.items() if any(getattr(r, field) for r in self.records)]
        if self.records and not tasks:
            raise InputError(f"{file} has no bbox, segmentation or keypoints. Name COCO results.")
        self.tasks = tuple(dict.fromkeys(["bbox", *tasks] if tasks != ["keypoints"] else tasks))

    def _keys(self, field: str, names: Sequence[str | None]) -> tuple[list[Key], bool]:
        if all(names):
            return [str(name) for name in names], True
        ids = [getattr(record, field) for record in self.records]
        if None in ids:
            raise InputError(
                f"{self.file}: detection {ids.index(None) + 1} has no {field}. Add it."
            )
        return ids, False

    def has_ids_of(self, dataset: TableDataset) -> bool:
        """Whether this is a plain list of results for a COCO file, as pycocotools reads it."""
        is_ultralytics = self.file.name.endswith("predictions.json")
        return (
            dataset.table.source.suffix.lower() == ".json"
            and not (is_ultralytics or self.names_images)
            and set(map(str, self.images)) <= set(map(str, dataset.table.image_ids))
            and (self.names_classes or set(self.classes) <= set(dataset.category_ids.values()))
        )

    def data_set(self, datasets: Mapping[str, TableDataset]) -> tuple[str, list[Reading]]:
        """The data set that has all the file's images, and the ways to find them in it."""
        keys = list(dict.fromkeys([*self.images, *self.sizes]))
        found = {name: image_readings(keys, self.names_images, d) for name, d in datasets.items()}
        whole = {name: [r for r in own if len(r) == len(keys)] for name, (own, _) in found.items()}
        fits = {
            name: (found[name][1], self.listed == len(datasets[name]))
            for name in datasets
            if whole[name]
        }
        if not fits:
            pairs = [(name, reading) for name, (own, _) in found.items() for reading in own]
            name, nearest = max(pairs, key=lambda pair: len(pair[1]))
            unknown = [key for key in keys if key not in nearest]
            raise InputError(
                f"{self.file} has {len(keys)} images, and {len(unknown)} of them, such as "
                f"{unknown[0]!r}, match no single image of {name} ({datasets[name].table.source}). "
                "Name the annotation file or split that it was made for, as in --data PATH#val."
            )
        names = [name for name, fit in fits.items() if fit == max(fits.values())]
        if len(names) > 1:
            raise InputError(
                f"{self.file} fits {' and '.join(names)} equally. Name the annotation file that "
                f"it was made for, or the split, as in --data PATH#{names[0]}."
            )
        return names[0], whole[names[0]]

    def detections(
        self, dataset: TableDataset, items: Reading, labels: Reading
    ) -> list[Detections]:
        for key, size in self.sizes.items():
            if all(size) and size != (own := dataset.table.size(dataset.rows[items[key]])):
                raise InputError(
                    f"{self.file} is about an image {key!r} of size {size[0]:g}x{size[1]:g}, but "
                    f"that of {dataset.table.source} is {own[0]}x{own[1]}. Detect on those images."
                )
        numbers = defaultdict(list)
        for number, key in enumerate(self.images):
            numbers[dataset.rows[items[key]]].append(number)
        return [self._of_image(dataset, row, numbers[row], labels) for row in dataset.rows]

    def _of_image(
        self, dataset: TableDataset, row: int, numbers: list[int], labels: Reading
    ) -> Detections:
        size, count = dataset.table.size(row), dataset.table.keypoints.shape[1]
        if numbers and not count:
            count = len(self.records[0].keypoints or ()) // 3
        boxes, masks, points = [], [], []
        for number in numbers:
            record = self.records[number]
            try:
                if "segm" in self.tasks:
                    masks.append(_mask(record.segmentation, size))
                if "keypoints" in self.tasks:
                    points.append(_points(record.keypoints or [], count))
                boxes.append(_box(record, masks[-1:], points[-1:], size))
            except InputError as error:
                place = f"detection {number + 1}, on {dataset.table.file_names[row]}"
                raise InputError(f"{self.file}: {place}, {error}") from error
        return Detections(
            np.array(boxes, np.float64).reshape(-1, 4),
            np.array([self.records[number].score for number in numbers], np.float64),
            np.array([labels[self.classes[number]] for number in numbers], np.int64),
            masks if "segm" in self.tasks else None,
            np.array(points) if points else None,
        )


def _read(file: Path) -> tuple[list[_Record], _Lists]:
    """The records, and the images and categories that the file or our own beside it lists."""
    content = decode(file, list[_Record] | _Document)
    if isinstance(content, _Document):
        return content.annotations, content
    images, categories = file.with_name("images.json"), file.with_name(CATEGORIES)
    if file.stem in COCOResults.METRICS and categories.is_file():
        return content, _Lists(categories=decode(categories, list[Category]))
    if images.is_file() and all(record.category_name for record in content):
        return content, decode(images, _Lists)
    return content, _Lists()


def decode(file: Path, kind: Any) -> Any:
    try:
        return msgspec.json.decode(file.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=kind)
    except OSError as error:
        raise InputError(f"Cannot read the detections in {file}: {error.strerror}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f"Cannot read the detections in {file}: {error}. COCO results are a JSON list, in "
            "which each has an image_id, a category_id, a score, and a bbox, mask or keypoints."
        ) from error


def _mask(given: _Rle | list[list[float]] | None, size: tuple[int, int]) -> str:
    """The compressed counts."""
    width, height = size
    if given is None:
        raise InputError("has no segmentation, although others do. Give all of them one.")
    if isinstance(given, list):
        if any(len(polygon) % 2 for polygon in given):
            raise InputError("has a polygon of an odd length. Give it as x, y, x, y, ...")
        return rle.compress(rle.rasterise([p for p in given if len(p) >= 6], size) > 0)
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
    return rle.compress(rle.rasterise({"size": [height, width], "counts": counts}, size) > 0)


def _points(values: list[float], count: int) -> Any:
    """[K, 3]. Ultralytics leaves out the third number if the labels do."""
    if not count or len(values) not in (2 * count, 3 * count):
        raise InputError(
            f"has {len(values)} numbers for {count} keypoints. Give x, y and a score for each."
        )
    points = np.ones((count, 3))
    points[:, : len(values) // count] = np.reshape(values, (count, -1))
    return points


def _box(record: _Record, mask: list[str], points: list[Any], size: tuple[int, int]) -> Any:
    """The record's own box, or else that around its mask or keypoints, as in pycocotools."""
    if len(record.bbox or ()) == 4:
        return record.bbox
    if record.bbox or not (mask or points):
        raise InputError("has no bbox of four numbers. Give x, y, width and height.")
    if mask:
        return hotcoco.mask.to_bbox({"size": [size[1], size[0]], "counts": mask[0]})
    places = points[0][:, :2]
    return [*places.min(axis=0), *np.ptp(places, axis=0)]


def _hits(dataset: TableDataset, detections: Sequence[Detections]) -> int:
    """The objects for which the best-scored box that lies on them has their class."""
    table, hits = dataset.table, 0
    for row, found in zip(dataset.rows, detections, strict=True):
        span = table.objects(row)
        if len(found) and len(boxes := table.boxes[span]):
            on = np.asarray(hotcoco.mask.bbox_iou(found.boxes, boxes, [False] * len(boxes))) >= 0.5
            best = np.where(on, found.scores[:, None], -np.inf).argmax(axis=0)
            hits += int((on.any(axis=0) & (found.labels[best] == table.labels[span])).sum())
    return hits
