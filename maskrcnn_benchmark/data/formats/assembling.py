"""Check and repair all of a reader's objects together, and make a table of them.

Shapes are those of `maskrcnn_benchmark.data.table`.
"""

import math
import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.checks import limits
from maskrcnn_benchmark.data.formats.cache import MEASURED
from maskrcnn_benchmark.data.formats.categories import name_classes, names_background, names_ignored
from maskrcnn_benchmark.data.formats.image_places import find_images
from maskrcnn_benchmark.data.keypoint_lists import with_keypoint_lists
from maskrcnn_benchmark.data.media.images import most_pixels, read_size
from maskrcnn_benchmark.data.rle import Rle
from maskrcnn_benchmark.data.rotation import as_rotated
from maskrcnn_benchmark.data.table import AnnotationTable, starts_of, take_pieces
from maskrcnn_benchmark.errors import InputError

BACKGROUND_DROPPED = "shape is labelled as background, dropped"
IGNORED_DROPPED = "shape marks a region to ignore, dropped"

_AREA_FACTOR = 1.5
_SUSPECT_FILL = 0.25
"""A stated area below this share of its box is compared with the mask."""
_LEAST_FILL = 0.02
"""A stated area below this share of its box is wrong, even where no mask can show it."""
_RARE_AREAS = 0.02
"""Up to this share of a file's areas may look wrong, as those of COCO's thinnest objects do."""
_RLE_BATCH = 256


@dataclass
class Collected:
    """What a `TableBuilder` was given. Objects are in flat buffers, in their order of arrival."""

    source: Path
    root: Path | None
    derives: bool
    kept_repeats: float
    repairs: list[str] = field(default_factory=list)

    categories: dict[int, str] = field(default_factory=dict)
    keypoint_names: dict[int, Sequence[str]] = field(default_factory=dict)

    rows: dict[int | str, int] = field(default_factory=dict)
    file_names: list[str] = field(default_factory=list)
    sizes: list[tuple[int, int]] = field(default_factory=list)

    ids: list[int | str | None] = field(default_factory=list)
    object_rows: "array[int]" = field(default_factory=lambda: array("q"))
    records: bytearray = field(default_factory=bytearray)
    """Eight doubles an object: label, box, area, crowd, polygons. NaN is for what is missing."""
    vertex_counts: "array[int]" = field(default_factory=lambda: array("q"))
    vertices: bytearray = field(default_factory=bytearray)
    rles: list[tuple[int, Rle]] = field(default_factory=list)
    keypoints: list[tuple[int, bytes]] = field(default_factory=list)
    scores: dict[int, float] = field(default_factory=dict)
    rotated: list[int] = field(default_factory=list)
    """The indices of the objects whose polygon is a rotated box."""
    incomplete: set[int | str] = field(default_factory=set)
    """The ids of the images of which the reader could not add every object."""
    prelabelled: set[int | str] = field(default_factory=set)
    """The ids of the images whose labels the format marks as a model's and unchanged."""

    def name(self, index: int) -> str:
        """Name the object at `index` for a message, by its image and its annotation's id."""
        id = self.ids[index]
        file_name = self.file_names[self.object_rows[index]]
        if id is None:
            return f"{file_name}, annotation number {index + 1}"
        return f"{file_name}, annotation {id}"

    def note(self, repair: str, objects: Iterable[int]) -> None:
        """Record that `repair` was made to each of the objects with these indices."""
        self.repairs += [f"{repair}: {self.name(index)}" for index in objects]


def assemble(found: Collected, swapped: Collection[int | str]) -> AnnotationTable:
    """Validate and repair the collected objects, and build their table, sorted by image id.

    The images whose ids are in `swapped` get their width and height exchanged. `found` is left as
    it is.
    """
    found = replace(found, repairs=found.repairs.copy(), sizes=found.sizes.copy())
    classes, renamings = name_classes(found.categories)
    found.repairs += renamings
    sizes = _checked_sizes(found, swapped)
    rows = np.asarray(found.object_rows, np.int64)
    records = np.frombuffer(found.records).reshape(-1, 8).copy()
    labels = records[:, 0]
    boxes = records[:, 1:5]
    areas = records[:, 5]
    crowd = records[:, 6]
    polygon_counts = records[:, 7].astype(np.int64)
    _check_limit_per_image(found, "objects", rows, None, limits.MAX_OBJECTS)
    found.note("no iscrowd, taken as 0", np.flatnonzero(np.isnan(crowd)))

    vertices = np.frombuffer(found.vertices).reshape(-1, 2)
    vertex_starts = starts_of(found.vertex_counts)
    owners = np.repeat(np.arange(len(rows)), polygon_counts)
    _check_limit_per_image(
        found, "vertices", rows[owners], np.diff(vertex_starts), limits.MAX_VERTICES
    )
    sound = np.logical_and.reduceat(_in_range(vertices).ravel(), 2 * vertex_starts[:-1])
    found.note("polygon has a coordinate out of range, dropped", owners[~sound])
    if not sound.all():
        vertex_starts, kept = take_pieces(vertex_starts, np.flatnonzero(sound))
        vertices = vertices[kept]
        owners = owners[sound]
    _check_perimeters(found, vertices, vertex_starts, owners)
    polygon_starts = starts_of(np.bincount(owners, minlength=len(rows)))

    runs = _checked_runs(found, rows)
    keypoints = _checked_keypoints(found)
    usable = _fill_boxes(found, boxes, vertices, vertex_starts[polygon_starts], runs)
    is_background, is_ignored = _find_non_objects(found, labels)
    is_lost = is_ignored | (~usable & ~is_background)
    usable &= ~is_background & ~is_ignored
    boxes[~usable] = 0

    def details(index: int) -> tuple[bytes, ...]:
        """All of an object but its class and box, as bytes that can be compared."""
        starts = vertex_starts[polygon_starts[index : index + 2]]
        outline = vertices[starts[0] : starts[1]]
        parts = (outline, runs.get(index, ()), keypoints[index], crowd[index] == 1)
        return tuple(np.asarray(part).tobytes() for part in parts)

    repeats = _find_repeats(found, rows, labels, boxes, usable, details)
    usable[repeats] = False
    boxes[repeats] = 0
    _fill_areas(found, areas, boxes, usable, vertices, vertex_starts, owners, runs)
    has_corners = np.isin(np.arange(len(rows)), found.rotated) & (np.diff(polygon_starts) > 0)
    has_mask = (np.diff(polygon_starts) > 0) & ~has_corners
    has_mask[list(runs)] = True
    is_rotated = _is_rotated_set(found, has_corners & usable, has_mask & usable)
    degenerate = _find_degenerate(found, boxes, sizes[rows], usable, is_rotated)

    image_ids = sorted(found.rows, key=lambda id: (isinstance(id, str), id))
    image_order = np.array([found.rows[id] for id in image_ids], np.int64)
    ids_by_row = list(found.rows)
    incomplete = found.incomplete | {ids_by_row[row] for row in rows[is_lost].tolist()}
    prelabelled = found.prelabelled | {ids_by_row[row] for row in _scored_rows(found)}
    new_rows = np.argsort(image_order)[rows]
    order = np.flatnonzero(usable)
    order = order[np.argsort(new_rows[order], kind="stable")]
    polygon_starts, polygon_order = take_pieces(polygon_starts, order)
    if not is_rotated:  # Among masks, a rotated box is no mask.
        polygon_order = polygon_order[~has_corners[owners[polygon_order]]]
        polygon_starts = starts_of(np.diff(polygon_starts) * ~has_corners[order])
    vertex_starts, vertex_order = take_pieces(vertex_starts, polygon_order)
    no_runs = np.zeros(0, np.int32)
    ordered_runs = [runs.get(index, no_runs) for index in order.tolist()]
    table = AnnotationTable(
        source=found.source,
        root=found.root or found.source.parent,
        classes=classes,
        image_ids=image_ids,
        file_names=[found.file_names[row] for row in image_order.tolist()],
        sizes=sizes[image_order],
        object_starts=starts_of(np.bincount(new_rows[order], minlength=len(sizes))),
        object_ids=_numeric_ids(found)[order],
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
        incomplete=tuple(id for id in image_ids if id in incomplete),
        predicted=tuple(ids_by_row[row] for row in _predicted_rows(found)),
        prelabelled=tuple(id for id in image_ids if id in prelabelled),
        repairs=tuple(found.repairs),
    )
    if is_rotated:
        table = as_rotated(table, has_corners[order])
    return with_keypoint_lists(table, list(found.keypoint_names.values()))


def _is_rotated_set(
    found: Collected, has_corners: NDArray[np.bool_], has_mask: NDArray[np.bool_]
) -> bool:
    """Whether all objects become rotated boxes, as they do if those outnumber the masks.

    Both arrays are [O]. What the fewer lose is listed as a repair.
    """
    if has_corners.sum() > has_mask.sum():
        what = "mask is among rotated boxes, taken as the smallest one around it"
        found.note(what, np.flatnonzero(has_mask))
        return True
    what = "rotated box is among masks, taken as the upright box around it"
    found.note(what, np.flatnonzero(has_corners))
    return False


def _check_limit_per_image(
    found: Collected,
    what: str,
    rows: NDArray[np.int64],
    counts: NDArray[np.int64] | None,
    limit: int,
) -> None:
    """Refuse an image that has more than `limit` of `what`, such as "vertices".

    Each item lies in the image `rows[i]` and adds `counts[i]` to its total, or 1 without `counts`.
    """
    totals = np.bincount(rows, counts, minlength=1)
    if totals.max() > limit:
        raise InputError(
            f"{found.source}: {found.file_names[totals.argmax()]} has {int(totals.max()):,} "
            f"{what}, and the limit is {limit:,}. Cut the image into tiles."
        )


def _check_perimeters(
    found: Collected,
    vertices: NDArray[np.float64],
    starts: NDArray[np.int64],
    owners: NDArray[np.int64],
) -> None:
    """Refuse a polygon that is too long to rasterise. `owners` [P] is each polygon's object."""
    longest_edge = 2 * (vertices.max(initial=0) - vertices.min(initial=0))
    for polygon in np.flatnonzero(np.diff(starts) * longest_edge > limits.MAX_PERIMETER):
        points = vertices[starts[polygon] : starts[polygon + 1]]
        perimeter = np.abs(points - np.roll(points, 1, axis=0)).sum()
        if perimeter > limits.MAX_PERIMETER:
            raise InputError(
                f"{found.source}: a polygon of {found.name(owners[polygon])} is "
                f"{perimeter:,.0f} pixels around, and the limit is {limits.MAX_PERIMETER:,}. "
                "Check the order of its points, or give the mask as RLE."
            )


def _numeric_ids(found: Collected) -> NDArray[np.int64]:
    """The id of each object, [O]. One without a 64-bit id gets its position in the file."""
    ids = [
        id if type(id) is int and abs(id) < 2**63 else position
        for position, id in enumerate(found.ids, 1)
    ]
    return np.array(ids, np.int64)


def _checked_sizes(found: Collected, swapped: Collection[int | str]) -> NDArray[np.int32]:
    """The (width, height) of each image, [I, 2]. An image over the size limits is refused.

    A missing size is read from the image file, and the images in `swapped` get their sides
    exchanged. Both changes are also made in `found.sizes`.
    """
    unknown = [row for row, size in enumerate(found.sizes) if min(size) <= 0]
    if unknown:
        root, names = find_images(found.source, found.file_names, found.root)
        for row in unknown:
            try:
                found.sizes[row] = read_size(root / names[row])
            except InputError as error:
                raise InputError(
                    f"{found.source} gives no size for {names[row]}. {error}"
                ) from error
            if not found.derives or len(unknown) < len(found.sizes):
                found.repairs.append(f"{MEASURED}: {names[row]}")
    for id in swapped:
        found.sizes[found.rows[id]] = found.sizes[found.rows[id]][::-1]
    for name, (width, height) in zip(found.file_names, found.sizes, strict=True):
        if width * height > most_pixels(name) or max(width, height) > limits.MAX_SIDE:
            raise InputError(
                f"{found.source}: {name} is {width}x{height}, and the limit is "
                f"{most_pixels(name):,} pixels and {limits.MAX_SIDE:,} a side. "
                f"Cut the image into tiles. A TIFF may have {limits.MAX_TIFF_PIXELS:,} pixels."
            )
    return np.array(found.sizes, np.int32).reshape(-1, 2)


def _checked_runs(found: Collected, rows: NDArray[np.int64]) -> dict[int, NDArray[np.int32]]:
    """Decode the RLE masks into cumulative run lengths, by object index.

    A mask that does not cover exactly its image is dropped and listed as a repair.
    """
    owners = np.array([index for index, _ in found.rles], np.int64)
    lengths = np.array([len(mask.counts) for _, mask in found.rles], np.int64)
    _check_limit_per_image(
        found, "RLE counts or characters", rows[owners], lengths, limits.MAX_RUNS
    )
    runs: dict[int, NDArray[np.int32]] = {}
    for start in range(0, len(found.rles), _RLE_BATCH):
        batch = found.rles[start : start + _RLE_BATCH]
        texts = iter(rle.decompress([m.counts for _, m in batch if isinstance(m.counts, str)]))
        for index, mask in batch:
            width, height = found.sizes[rows[index]]
            # As floats, counts of any magnitude compare and add up without wrapping around.
            counts = next(texts) if isinstance(mask.counts, str) else np.array(mask.counts, float)
            if mask.size != (height, width):
                found.note("RLE size is not the image's [height, width], mask dropped", [index])
            elif counts is None or counts.sum() != width * height or counts.min() < 0:
                found.note("RLE counts do not add up to the image, mask dropped", [index])
            else:
                ends = counts.cumsum().astype(np.int32)
                runs[index] = rle.unite(runs[index], ends) if index in runs else ends
    return runs


def _checked_keypoints(found: Collected) -> NDArray[np.float64]:
    """The keypoints of all objects, [O, K, 3], where K is the most that any object has.

    A keypoint that is missing or out of range becomes unlabelled.
    """
    triples = {}
    for index, packed in found.keypoints:
        values = np.frombuffer(packed)
        if len(values) > 3 * limits.MAX_KEYPOINTS:
            raise InputError(
                f"{found.source}: {found.name(index)} has {len(values) // 3:,} keypoints, "
                f"and the limit is {limits.MAX_KEYPOINTS:,}."
            )
        if len(values) % 3:
            found.note("keypoints are not x, y, visibility triples, dropped", [index])
        else:
            triples[index] = values.reshape(-1, 3)
    keypoints = np.zeros((len(found.ids), max(map(len, triples.values()), default=0), 3))
    for index, points in triples.items():
        keypoints[index, : len(points)] = points
    wild = ~np.all(_in_range(keypoints), axis=2)
    keypoints[wild] = 0
    found.note("keypoint out of range, unlabelled", np.flatnonzero(np.any(wild, axis=1)))
    return keypoints


def _fill_boxes(
    found: Collected,
    boxes: NDArray[np.float64],
    vertices: NDArray[np.float64],
    starts: NDArray[np.int64],
    runs: dict[int, NDArray[np.int32]],
) -> NDArray[np.bool_]:
    """Derive missing and all-zero boxes in place, and say which objects have one, [O].

    `starts` [O + 1] cuts `vertices` by object.
    """
    usable: NDArray[np.bool_] = np.all(_in_range(boxes), axis=1)
    usable &= np.all(boxes[:, 2:] >= -1, axis=1)  # A box that ends before it starts is none.
    wanted = ~usable | ~boxes.any(axis=1)
    outlined = np.flatnonzero(wanted & (np.diff(starts) > 0))
    outline_starts, vertex_indices = take_pieces(starts, outlined)
    corner = np.minimum.reduceat(vertices[vertex_indices], outline_starts[:-1])
    far_corner = np.maximum.reduceat(vertices[vertex_indices], outline_starts[:-1])
    boxes[outlined] = np.hstack([corner, far_corner - corner])
    encoded = [index for index in runs if wanted[index]]
    for index in encoded:
        boxes[index] = rle.bounding_box(runs[index], found.sizes[found.object_rows[index]][1])
    derived = [*outlined.tolist(), *encoded]
    usable[derived] = True
    if not found.derives:
        found.note("no usable box, derived from the mask", derived)
    found.note("neither a usable box nor a mask, dropped", np.flatnonzero(~usable))
    return usable


def _find_non_objects(
    found: Collected, labels: NDArray[np.float64]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which annotations mark the background, and which a region to ignore, both [O]."""
    names = list(enumerate(found.categories.values(), 1))
    is_background = np.isin(labels, [label for label, name in names if names_background(name)])
    is_ignored = np.isin(labels, [label for label, name in names if names_ignored(name)])
    found.note(BACKGROUND_DROPPED, np.flatnonzero(is_background))
    found.note(IGNORED_DROPPED, np.flatnonzero(is_ignored))
    return is_background, is_ignored


def _scored_rows(found: Collected) -> set[int]:
    """The images in which every object has a model's score. Tools write 0 or 1 for no score."""
    if not found.scores:
        return set()
    rows = found.object_rows
    scored = {rows[index] for index, score in found.scores.items() if score not in (0, 1)}
    return scored - {row for index, row in enumerate(rows) if index not in found.scores}


def _predicted_rows(found: Collected) -> list[int]:
    """The images with objects, in those folders in which every object has a model's score.

    Where only some have one, a person has added the others. Tools write 0 or 1 for no score.
    """
    if not found.scores:
        return []
    folders = [os.path.dirname(name) for name in found.file_names]
    scored = set()
    drawn = set()
    for index, row in enumerate(found.object_rows):
        if index not in found.scores:
            drawn.add(folders[row])
        elif found.scores[index] not in (0, 1):
            scored.add(folders[row])
    predicted = scored - drawn
    return sorted({row for row in found.object_rows if folders[row] in predicted})


def _find_repeats(
    found: Collected,
    rows: NDArray[np.int64],
    labels: NDArray[np.float64],
    boxes: NDArray[np.float64],
    usable: NDArray[np.bool_],
    details: Callable[[int], tuple[bytes, ...]],
) -> list[int]:
    """The indices of the objects that exactly copy an earlier one, and are to be dropped.

    `details` gives all of an object but its class and box. Nothing is dropped if the copies are at
    most `found.kept_repeats` of all objects.
    """
    # Equal boxes in one image have equal sums, and few others do.
    sums = sum(c * math.sqrt(n) for c, n in zip((rows, *boxes.T), (2, 3, 5, 7, 11)))
    _, groups, counts = np.unique(sums, return_inverse=True, return_counts=True)
    alike = defaultdict(list)
    for index in np.flatnonzero(usable & (counts[groups] > 1)).tolist():
        alike[rows[index], *boxes[index]].append(index)
    repeats = []
    names = list(found.categories.values())
    for objects in alike.values():
        firsts: dict[object, int] = {}
        for index in objects:
            first = firsts.setdefault((labels[index], details(index)), index)
            if first != index:
                repeats.append(index)
        classes = sorted({int(labels[index]) for index in objects})
        if len(classes) > 1:
            listed = ", ".join(names[label - 1] for label in classes)
            found.repairs.append(
                f"same box is under several classes, all used: {found.name(objects[0])} ({listed})"
            )
    if len(repeats) <= found.kept_repeats * len(rows):
        found.note("object is a rare duplicate, kept as published", repeats)
        return []
    found.note("object is a duplicate of another, used once", repeats)
    return repeats


def _fill_areas(
    found: Collected,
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

    wanted = missing | suspect
    derived = enclosed.copy()
    has_mask = np.zeros_like(usable)
    polygons = np.flatnonzero(wanted[owners])
    starts, vertex_indices = take_pieces(vertex_starts, polygons)
    derived[owners[polygons]] = 0
    has_mask[owners[polygons]] = True
    np.add.at(derived, owners[polygons], _polygon_areas(vertices[vertex_indices], starts))
    for index, ends in runs.items():
        if wanted[index]:
            derived[index] = (ends[1::2] - ends[:-1:2]).sum()
            has_mask[index] = True

    differs = (areas > _AREA_FACTOR * derived) | (areas < derived / _AREA_FACTOR)
    is_impossible = (areas > most) | (areas < _LEAST_FILL * enclosed)
    wrong = suspect & differs & (has_mask | is_impossible | is_constant)
    if wrong.sum() > _RARE_AREAS * given.sum():
        if is_constant:
            wrong = given
        areas[wrong] = derived[wrong]
        found.note("area contradicts the mask or box, derived from it", np.flatnonzero(wrong))
    areas[missing] = derived[missing]
    if not found.derives:
        found.note("no area, derived from the mask or box", np.flatnonzero(missing))


def _find_degenerate(
    found: Collected,
    boxes: NDArray[np.float64],
    sizes: NDArray[np.int32],
    usable: NDArray[np.bool_],
    is_rotated: bool,
) -> NDArray[np.bool_]:
    """Which boxes have a side of one pixel or less inside their image, [O].

    Those are listed as repairs, and so are boxes that reach outside the image, unless they are
    rotated ones, which stay whole. `sizes` [O, 2] is the size of each object's image.
    """
    inside = np.minimum(boxes[:, :2] + boxes[:, 2:], sizes) - boxes[:, :2].clip(min=0)
    degenerate: NDArray[np.bool_] = np.any((inside <= 1) | (boxes[:, 2:] <= 1), axis=1)
    if not is_rotated:
        clipped = ~degenerate & (boxes[:, 2:] - inside > 1).any(axis=1)
        found.note("box reaches outside the image, clipped for training", np.flatnonzero(clipped))
    found.note(
        "box has a side of one pixel or less inside the image, and is not trained on",
        np.flatnonzero(degenerate & usable),
    )
    return degenerate


def _in_range(coordinates: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Which coordinates are within `limits.MAX_COORDINATE` of zero. NaN is not."""
    return (coordinates >= -limits.MAX_COORDINATE) & (coordinates <= limits.MAX_COORDINATE)


def _polygon_areas(vertices: NDArray[np.float64], starts: NDArray[np.int64]) -> NDArray[np.float64]:
    """The area of each polygon by the shoelace formula, [P]. `starts` [P + 1] cuts `vertices`."""
    following = np.arange(1, len(vertices) + 1)
    following[starts[1:] - 1] = starts[:-1]
    x, y = vertices.T
    return np.abs(np.add.reduceat(x * y[following] - y * x[following], starts[:-1])) / 2
