"""Collect what a reader finds, whatever the format, and validate it into a table.

Objects go into flat buffers as they arrive, and are checked together in `build`.
Shapes are those of `maskrcnn_benchmark.data.table`.
"""

import copy
import math
import struct
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.checks import limits
from maskrcnn_benchmark.data.formats.cache import MEASURED
from maskrcnn_benchmark.data.formats.categories import name_classes
from maskrcnn_benchmark.data.formats.image_places import find_images
from maskrcnn_benchmark.data.formats.orientation import orient
from maskrcnn_benchmark.data.keypoint_lists import with_keypoint_lists
from maskrcnn_benchmark.data.media.images import read_size
from maskrcnn_benchmark.data.table import AnnotationTable, starts_of, take_pieces
from maskrcnn_benchmark.errors import InputError

RARE_REPEATS = 0.001
"""A benchmark keeps this share of repeated objects, so that it trains and scores as published."""

_AREA_FACTOR = 1.5
_SUSPECT_FILL, _LEAST_FILL = 0.25, 0.02
"""The shares of its box below which an area is compared with the mask, or without one is wrong."""
_RARE_AREAS = 0.02
"""Up to this share of a file's areas may look wrong, as those of COCO's thinnest objects do."""
_NO_BOX = (math.nan,) * 4
_RLE_BATCH = 256
_Count = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_pack_record = struct.Struct("8d").pack


class Rle(msgspec.Struct, gc=False):
    """A COCO run-length mask, compressed or not."""

    counts: str | list[_Count]
    size: tuple[int, int]
    """Height, width."""


class TableBuilder:
    """Add classes and images, then objects in any order, and call `build` once.

    `root` is the images' folder, if it is known.
    `derives` is for formats without areas, or boxes for their masks: filling those is no repair.
    Exact copies of an object are dropped, unless they are at most `kept_repeats` of all objects.
    """

    def __init__(
        self, source: Path, root: Path | None = None, derives: bool = False, kept_repeats: float = 0
    ) -> None:
        self._kept_repeats = kept_repeats
        self._derives = derives
        self._source = source
        self._root = root
        self._repairs: list[str] = []

        self._categories: dict[int, str] = {}
        self._labels: dict[int, int] = {}
        self._keypoint_names: dict[int, Sequence[str]] = {}

        self._rows: dict[int | str, int] = {}
        self._file_names: list[str] = []
        self._sizes: list[tuple[int, int]] = []

        self._ids: list[int | str | None] = []
        self._object_rows = array("q")
        self._records = bytearray()  # label, box, area, crowd, polygons; NaN for what is missing
        self._vertex_counts = array("q")
        self._vertices = bytearray()
        self._rles: list[tuple[int, Rle]] = []
        self._keypoints: list[tuple[int, bytes]] = []

    def add_class(self, id: int, name: str, keypoint_names: Sequence[str] = ()) -> None:
        """Labels follow the order of these calls."""
        if self._categories.setdefault(id, name) != name:
            raise InputError(
                f"{self._source}: the categories {self._categories[id]!r} and {name!r} both "
                f"have the id {id}. Give each its own."
            )
        self._labels.setdefault(id, len(self._categories))
        self._keypoint_names.setdefault(id, keypoint_names)

    def add_image(
        self, id: int | str, file_name: str, width: int | None = None, height: int | None = None
    ) -> None:
        """A size that is missing or not positive is read from the image's header."""
        file_name = file_name.replace("\\", "/")
        size = (width or 0, height or 0)
        if id not in self._rows:
            self._rows[id] = len(self._rows)
            self._file_names.append(file_name)
            self._sizes.append(size)
            return
        row = self._rows[id]
        if (self._file_names[row], self._sizes[row]) != (file_name, size):
            raise InputError(
                f"{self._source}: the images {self._file_names[row]} and {file_name} both have "
                f"the id {id}. Give each its own."
            )
        self._repairs.append(f"image listed twice, kept once: {file_name}")

    def add_object(
        self,
        image_id: int | str,
        class_id: int,
        *,
        id: int | str | None = None,
        box: Sequence[float] | None = None,
        area: float | None = None,
        crowd: bool | None = False,
        mask: Sequence[Sequence[float]] | Sequence[Rle] | Rle | None = None,
        keypoints: Sequence[float] | None = None,
    ) -> None:
        """Add an object. None for `box`, `area` or `crowd` is filled in and listed as a repair.

        `box` is x, y, width, height. `mask` is one or more RLEs, or polygons of x, y, x, y, ...
        `keypoints` is x, y, visibility, x, ... Values that are not numbers raise TypeError.
        """
        row = self._rows.get(image_id)
        if row is None:
            where = f"image id {image_id}, annotation {id}"
            self._repairs.append(f"annotation of an unlisted image, dropped: {where}")
            return
        label = self._labels.get(class_id)
        if label is None:
            raise InputError(
                f"{self._source}: annotation {id} of {self._file_names[row]} has the category "
                f"{class_id}, which is not listed. Add it to the categories."
            )
        index = len(self._ids)
        self._ids.append(id)
        self._object_rows.append(row)

        num_polygons = 0
        if isinstance(mask, Rle):
            self._rles.append((index, mask))
        elif mask:
            for part in mask:
                if type(part) is not type(mask[0]):
                    raise TypeError("its parts are of different kinds")
                if isinstance(part, Rle):
                    self._rles.append((index, part))
                elif (length := len(part)) >= 6 and length % 2 == 0:
                    self._vertices += _pack(part)
                    self._vertex_counts.append(length // 2)
                    num_polygons += 1
                elif length:
                    self._note("polygon is not three or more x, y pairs, dropped", [index])
        if keypoints:
            self._keypoints.append((index, _pack(keypoints)))
        if box and len(box) != 4:
            raise InputError(
                f"{self._source}: the box of {self._name(index)} has {len(box)} numbers. "
                "It must be x, y, width, height."
            )
        self._records += _pack_record(
            label,
            *(box or _NO_BOX),
            math.nan if area is None else area,
            math.nan if crowd is None else crowd,
            num_polygons,
        )

    def add_repair(self, repair: str) -> None:
        """List what the reader itself changed or dropped, as "what happened: where"."""
        self._repairs.append(repair)

    def build(self) -> AnnotationTable:
        """The table, with its images sorted by id, and turned as their boxes show."""
        if self._root is None:
            return self.assemble()
        return orient(self.assemble(), self.assemble, any(map(min, self._sizes)))

    def assemble(self, swapped: Collection[int | str] = ()) -> AnnotationTable:
        """The table by the annotations alone, with the sides of the images in `swapped` swapped.

        Only images that were added without a size are opened.
        """
        scratch = copy.copy(self)
        scratch._repairs, scratch._sizes = self._repairs.copy(), self._sizes.copy()
        return scratch._assemble(swapped)

    def _assemble(self, swapped: Collection[int | str]) -> AnnotationTable:
        classes, renamings = name_classes(self._categories)
        self._repairs += renamings
        sizes = self._checked_sizes(swapped)
        rows = np.asarray(self._object_rows, np.int64)
        records = np.frombuffer(self._records).reshape(-1, 8).copy()
        labels, boxes, areas = records[:, 0], records[:, 1:5], records[:, 5]
        crowd, polygon_counts = records[:, 6], records[:, 7].astype(np.int64)
        self._limit("objects", rows, None, limits.MAX_OBJECTS)
        self._note("no iscrowd, taken as 0", np.flatnonzero(np.isnan(crowd)))

        vertices = np.frombuffer(self._vertices).reshape(-1, 2)
        vertex_starts = starts_of(self._vertex_counts)
        owners = np.repeat(np.arange(len(rows)), polygon_counts)
        self._limit("vertices", rows[owners], np.diff(vertex_starts), limits.MAX_VERTICES)
        sound = np.logical_and.reduceat(_in_range(vertices).ravel(), 2 * vertex_starts[:-1])
        self._note("polygon has a coordinate out of range, dropped", owners[~sound])
        if not sound.all():
            vertex_starts, kept = take_pieces(vertex_starts, np.flatnonzero(sound))
            vertices, owners = vertices[kept], owners[sound]
        self._limit_perimeters(vertices, vertex_starts, owners)
        polygon_starts = starts_of(np.bincount(owners, minlength=len(rows)))

        runs = self._checked_runs(rows)
        keypoints = self._checked_keypoints()
        usable = self._fill_boxes(boxes, vertices, vertex_starts[polygon_starts], runs)

        def details(index: int) -> tuple[bytes, ...]:
            starts = vertex_starts[polygon_starts[index : index + 2]]
            parts = vertices[starts[0] : starts[1]], runs.get(index, ()), keypoints[index]
            return tuple(np.asarray(part).tobytes() for part in (*parts, crowd[index] == 1))

        repeats = self._find_repeats(rows, labels, boxes, usable, details)
        usable[repeats], boxes[repeats] = False, 0
        self._fill_areas(areas, boxes, usable, vertices, vertex_starts, owners, runs)
        degenerate = self._find_degenerate(boxes, sizes[rows], usable)

        image_ids = sorted(self._rows, key=lambda id: (isinstance(id, str), id))
        image_order = np.array([self._rows[id] for id in image_ids], np.int64)
        new_rows = np.argsort(image_order)[rows]
        order = np.flatnonzero(usable)
        order = order[np.argsort(new_rows[order], kind="stable")]
        polygon_starts, polygon_order = take_pieces(polygon_starts, order)
        vertex_starts, vertex_order = take_pieces(vertex_starts, polygon_order)
        no_runs = np.zeros(0, np.int32)
        ordered_runs = [runs.get(index, no_runs) for index in order.tolist()]
        table = AnnotationTable(
            source=self._source,
            root=self._root or self._source.parent,
            classes=classes,
            image_ids=image_ids,
            file_names=[self._file_names[row] for row in image_order.tolist()],
            sizes=sizes[image_order],
            object_starts=starts_of(np.bincount(new_rows[order], minlength=len(sizes))),
            object_ids=self._numeric_ids()[order],
            labels=labels[order].astype(np.int64),
            boxes=boxes[order],
            areas=areas[order],
            crowd=crowd[order] == 1,
            degenerate=degenerate[order],
            polygon_starts=polygon_starts,
            vertex_starts=vertex_starts,
            vertices=vertices.take(vertex_order, axis=0),
            run_starts=starts_of([len(ends) for ends in ordered_runs]),
            run_ends=np.concatenate([no_runs, *filter(len, ordered_runs)]),
            keypoints=keypoints[order],
            repairs=tuple(self._repairs),
        )
        return with_keypoint_lists(table, list(self._keypoint_names.values()))

    def _name(self, index: int) -> str:
        id = self._ids[index]
        file_name = self._file_names[self._object_rows[index]]
        return f"{file_name}, annotation {f'number {index + 1}' if id is None else id}"

    def _note(self, repair: str, objects: Iterable[int]) -> None:
        self._repairs += [f"{repair}: {self._name(index)}" for index in objects]

    def _limit(
        self, what: str, rows: NDArray[np.int64], counts: NDArray[np.int64] | None, limit: int
    ) -> None:
        totals = np.bincount(rows, counts, minlength=1)
        if totals.max() > limit:
            raise InputError(
                f"{self._source}: {self._file_names[totals.argmax()]} has {int(totals.max()):,} "
                f"{what}, and the limit is {limit:,}. Cut the image into tiles."
            )

    def _limit_perimeters(
        self, vertices: NDArray[np.float64], starts: NDArray[np.int64], owners: NDArray[np.int64]
    ) -> None:
        longest_edge = 2 * (vertices.max(initial=0) - vertices.min(initial=0))
        for polygon in np.flatnonzero(np.diff(starts) * longest_edge > limits.MAX_PERIMETER):
            points = vertices[starts[polygon] : starts[polygon + 1]]
            perimeter = np.abs(points - np.roll(points, 1, axis=0)).sum()
            if perimeter > limits.MAX_PERIMETER:
                raise InputError(
                    f"{self._source}: a polygon of {self._name(owners[polygon])} is "
                    f"{perimeter:,.0f} pixels around, and the limit is {limits.MAX_PERIMETER:,}. "
                    "Check the order of its points, or give the mask as RLE."
                )

    def _numeric_ids(self) -> NDArray[np.int64]:
        """An object without a 64-bit id gets its position in the file."""
        ids = [
            id if type(id) is int and abs(id) < 2**63 else position
            for position, id in enumerate(self._ids, 1)
        ]
        return np.array(ids, np.int64)

    def _checked_sizes(self, swapped: Collection[int | str]) -> NDArray[np.int32]:
        unknown = [row for row, size in enumerate(self._sizes) if min(size) <= 0]
        if unknown:
            root, names = find_images(self._source, self._file_names, self._root)
            for row in unknown:
                try:
                    self._sizes[row] = read_size(root / names[row])
                except InputError as error:
                    raise InputError(
                        f"{self._source} gives no size for {names[row]}. {error}"
                    ) from error
                if not self._derives or len(unknown) < len(self._sizes):
                    self._repairs.append(f"{MEASURED}: {names[row]}")
        for id in swapped:
            self._sizes[self._rows[id]] = self._sizes[self._rows[id]][::-1]
        for name, (width, height) in zip(self._file_names, self._sizes, strict=True):
            if width * height > limits.MAX_PIXELS or max(width, height) > limits.MAX_SIDE:
                raise InputError(
                    f"{self._source}: {name} is {width}x{height}, and the limit is "
                    f"{limits.MAX_PIXELS:,} pixels and {limits.MAX_SIDE:,} a side. "
                    "Cut the image into tiles."
                )
        return np.array(self._sizes, np.int32).reshape(-1, 2)

    def _checked_runs(self, rows: NDArray[np.int64]) -> dict[int, NDArray[np.int32]]:
        """The running sums of each object whose RLE covers exactly its image."""
        owners = np.array([index for index, _ in self._rles], np.int64)
        lengths = np.array([len(mask.counts) for _, mask in self._rles], np.int64)
        self._limit("RLE counts or characters", rows[owners], lengths, limits.MAX_RUNS)
        runs: dict[int, NDArray[np.int32]] = {}
        for start in range(0, len(self._rles), _RLE_BATCH):
            batch = self._rles[start : start + _RLE_BATCH]
            texts = iter(rle.decompress([m.counts for _, m in batch if isinstance(m.counts, str)]))
            for index, mask in batch:
                width, height = self._sizes[rows[index]]
                # As floats, counts of any magnitude compare and add up without wrapping around.
                counts = (
                    next(texts) if isinstance(mask.counts, str) else np.array(mask.counts, float)
                )
                if mask.size != (height, width):
                    self._note("RLE size is not the image's [height, width], mask dropped", [index])
                elif counts is None or counts.sum() != width * height or counts.min() < 0:
                    self._note("RLE counts do not add up to the image, mask dropped", [index])
                else:
                    ends = counts.cumsum().astype(np.int32)
                    runs[index] = rle.unite(runs[index], ends) if index in runs else ends
        return runs

    def _checked_keypoints(self) -> NDArray[np.float64]:
        """[O, K, 3], where K is the most that any object has. What is missing is unlabelled."""
        triples = {}
        for index, packed in self._keypoints:
            values = np.frombuffer(packed)
            if len(values) > 3 * limits.MAX_KEYPOINTS:
                raise InputError(
                    f"{self._source}: {self._name(index)} has {len(values) // 3:,} keypoints, "
                    f"and the limit is {limits.MAX_KEYPOINTS:,}."
                )
            if len(values) % 3:
                self._note("keypoints are not x, y, visibility triples, dropped", [index])
            else:
                triples[index] = values.reshape(-1, 3)
        keypoints = np.zeros((len(self._ids), max(map(len, triples.values()), default=0), 3))
        for index, points in triples.items():
            keypoints[index, : len(points)] = points
        wild = ~np.all(_in_range(keypoints), axis=2)
        keypoints[wild] = 0
        self._note("keypoint out of range, unlabelled", np.flatnonzero(np.any(wild, axis=1)))
        return keypoints

    def _fill_boxes(
        self,
        boxes: NDArray[np.float64],
        vertices: NDArray[np.float64],
        starts: NDArray[np.int64],
        runs: dict[int, NDArray[np.int32]],
    ) -> NDArray[np.bool_]:
        """Derive missing and all-zero boxes in place, and say which objects have one, [O].

        `starts` [O + 1] cuts `vertices` by object.
        """
        usable: NDArray[np.bool_] = np.all(_in_range(boxes), axis=1)
        wanted = ~usable | ~boxes.any(axis=1)
        outlined = np.flatnonzero(wanted & (np.diff(starts) > 0))
        own_starts, own = take_pieces(starts, outlined)
        corner = np.minimum.reduceat(vertices[own], own_starts[:-1])
        far_corner = np.maximum.reduceat(vertices[own], own_starts[:-1])
        boxes[outlined] = np.hstack([corner, far_corner - corner])
        encoded = [index for index in runs if wanted[index]]
        for index in encoded:
            boxes[index] = rle.bounding_box(runs[index], self._sizes[self._object_rows[index]][1])
        derived = [*outlined.tolist(), *encoded]
        usable[derived] = True
        if not self._derives:
            self._note("no usable box, derived from the mask", derived)
        what = "neither a usable box nor a mask, dropped, so it counts as background"
        self._note(what, np.flatnonzero(~usable))
        boxes[~usable] = 0
        return usable

    def _find_repeats(
        self,
        rows: NDArray[np.int64],
        labels: NDArray[np.float64],
        boxes: NDArray[np.float64],
        usable: NDArray[np.bool_],
        details: Callable[[int], tuple[bytes, ...]],
    ) -> list[int]:
        """The objects to drop as copies. `details` is all of an object but its class and box."""
        # Equal boxes in one image have equal sums, and few others do.
        sums = sum(c * math.sqrt(n) for c, n in zip((rows, *boxes.T), (2, 3, 5, 7, 11)))
        _, groups, counts = np.unique(sums, return_inverse=True, return_counts=True)
        alike = defaultdict(list)
        for index in np.flatnonzero(usable & (counts[groups] > 1)).tolist():
            alike[rows[index], *boxes[index]].append(index)
        repeats, names = [], list(self._categories.values())
        for objects in alike.values():
            firsts: dict[object, int] = {}
            repeats += [n for n in objects if firsts.setdefault((labels[n], details(n)), n) != n]
            if len(classes := sorted({int(labels[n]) for n in objects})) > 1:
                listed = ", ".join(names[label - 1] for label in classes)
                self._repairs.append(
                    f"same box is under several classes, all used: {self._name(objects[0])} "
                    f"({listed})"
                )
        if len(repeats) <= self._kept_repeats * len(rows):
            self._note("object is a rare duplicate, kept as published", repeats)
            return []
        self._note("object is a duplicate of another, used once", repeats)
        return repeats

    def _fill_areas(
        self,
        areas: NDArray[np.float64],
        boxes: NDArray[np.float64],
        usable: NDArray[np.bool_],
        vertices: NDArray[np.float64],
        vertex_starts: NDArray[np.int64],
        owners: NDArray[np.int64],
        runs: dict[int, NDArray[np.int32]],
    ) -> None:
        """Derive missing and impossible areas in place. `owners` [P] is each polygon's object."""
        missing = usable & ~(np.isfinite(areas) & (areas >= 0))
        given = ~missing & (boxes[:, 2:] > 1).all(axis=1)
        enclosed = boxes[:, 2:].clip(min=0).prod(axis=1)
        most = _AREA_FACTOR * (boxes[:, 2:] + 1).prod(axis=1)
        is_constant = (
            given.any()
            and np.ptp(areas[given]) == 0
            and enclosed[given].max() > _AREA_FACTOR * enclosed[given].min()
        )
        suspect = given & (is_constant | (areas > most) | (areas < _SUSPECT_FILL * enclosed))

        wanted, derived, has_mask = missing | suspect, enclosed.copy(), np.zeros_like(usable)
        polygons = np.flatnonzero(wanted[owners])
        starts, own = take_pieces(vertex_starts, polygons)
        derived[owners[polygons]], has_mask[owners[polygons]] = 0, True
        np.add.at(derived, owners[polygons], _polygon_areas(vertices[own], starts))
        for index, ends in runs.items():
            if wanted[index]:
                derived[index], has_mask[index] = (ends[1::2] - ends[:-1:2]).sum(), True

        differs = (areas > _AREA_FACTOR * derived) | (areas < derived / _AREA_FACTOR)
        is_impossible = (areas > most) | (areas < _LEAST_FILL * enclosed)
        wrong = suspect & differs & (has_mask | is_impossible | is_constant)
        if wrong.sum() > _RARE_AREAS * given.sum():
            wrong = given if is_constant else wrong
            areas[wrong] = derived[wrong]
            self._note("area contradicts the mask or box, derived from it", np.flatnonzero(wrong))
        areas[missing] = derived[missing]
        if not self._derives:
            self._note("no area, derived from the mask or box", np.flatnonzero(missing))

    def _find_degenerate(
        self, boxes: NDArray[np.float64], sizes: NDArray[np.int32], usable: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """`sizes` [O, 2] is each object's image size."""
        inside = np.minimum(boxes[:, :2] + boxes[:, 2:], sizes) - boxes[:, :2].clip(min=0)
        degenerate: NDArray[np.bool_] = np.any((inside <= 1) | (boxes[:, 2:] <= 1), axis=1)
        clipped = ~degenerate & (boxes[:, 2:] - inside > 1).any(axis=1)
        self._note("box reaches outside the image, clipped for training", np.flatnonzero(clipped))
        self._note(
            "box has a side of one pixel or less inside the image, so it counts as background "
            "and is not trained on",
            np.flatnonzero(degenerate & usable),
        )
        return degenerate


def _pack(numbers: Sequence[float]) -> bytes:
    """Doubles as bytes. This is the quickest way out of a list of Python floats."""
    try:
        return struct.pack(f"{len(numbers)}d", *numbers)
    except struct.error as error:
        raise TypeError("expected numbers") from error


def _in_range(coordinates: NDArray[np.float64]) -> NDArray[np.bool_]:
    """False for NaN too."""
    return (coordinates >= -limits.MAX_COORDINATE) & (coordinates <= limits.MAX_COORDINATE)


def _polygon_areas(vertices: NDArray[np.float64], starts: NDArray[np.int64]) -> NDArray[np.float64]:
    """The shoelace formula, [P]."""
    following = np.arange(1, len(vertices) + 1)
    following[starts[1:] - 1] = starts[:-1]
    x, y = vertices.T
    return np.abs(np.add.reduceat(x * y[following] - y * x[following], starts[:-1])) / 2
