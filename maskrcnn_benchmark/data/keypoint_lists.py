"""The keypoints of each class: their names, their order, and which of them a mirror swaps.

Shapes: N objects of one class, K keypoints.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.structures.keypoint import PersonKeypoints
from maskrcnn_benchmark.structures.sides import part_of, swap_by_names, words_of

_PEOPLE = ("person", "persons", "people", "human", "pedestrian")
_LEAST_SEEN = 20
_NEAR = 0.06
"""How far a point's usual place may be from its partner's mirrored one, in sides of the box."""
_STEADY = 0.9
"""The share of objects in which a pair must lie the same way round."""


def _numbered_names(count: int) -> tuple[str, ...]:
    """The names "1", "2", ... for keypoints that have none."""
    return tuple(str(number) for number in range(1, count + 1))


def with_keypoint_lists(table: AnnotationTable, listed: Sequence[Sequence[str]]) -> AnnotationTable:
    """A copy of the table with each class's keypoint names, and their swaps in a mirror.

    `listed` has the names that the file gives for each class. A class without a list that fits its
    objects takes the first one that fits all keypoints.
    """
    count = table.keypoints.shape[1]
    if not count:
        return table
    common = next((tuple(names) for names in listed if len(names) == count), ())
    lists = []
    swaps = {}
    for label, (class_name, given) in enumerate(zip(table.classes.names, listed, strict=True), 1):
        places = _places_in_boxes(table, label)
        names = tuple(given)
        while names and not names[-1]:  # Blanks fill a list where all must be equally long.
            names = names[:-1]
        used = int(np.flatnonzero(~np.isnan(places[..., 0]).all(0)).max(initial=-1)) + 1
        if not used <= len(names) <= count:
            if not used:
                names = ()
            elif common:
                names = common
            elif words_of(class_name) in _PEOPLE and _is_like_coco(places):
                names = tuple(PersonKeypoints.NAMES)
            else:
                names = _numbered_names(count)
        lists.append(names)
        if used and not swap_by_names(names):
            swap = _infer_swap(places[:, : len(names)], names)
            if swap:
                swaps[class_name] = swap
    return _with_names_and_swaps(table, lists, swaps)


def _with_names_and_swaps(
    table: AnnotationTable, lists: Sequence[tuple[str, ...]], swaps: dict[str, tuple[int, ...]]
) -> AnnotationTable:
    """A copy of the table with these keypoint names for each class, and `swaps` by class name."""
    count = table.keypoints.shape[1]
    names = next((names for names in lists if len(names) == count), _numbered_names(count))
    return replace(
        table,
        classes=replace(table.classes, keypoints=tuple(lists)),
        keypoint_names=names,
        keypoint_flips=swap_by_names(names) if set(lists) <= {names, ()} else (),
        swaps=swaps,
    )


def are_displaced(listed: Sequence[str], wanted: Sequence[str]) -> bool:
    """Whether a keypoint that both lists of names have is at different places in them."""
    places = {_canonical_name(name): place for place, name in enumerate(wanted)}
    return any(
        places.get(_canonical_name(name), place) != place for place, name in enumerate(listed)
    )


def _canonical_name(name: str) -> str:
    """A keypoint's name in one spelling, which is the same for `LEye` and `eye_left`."""
    words = [{"l": "left", "r": "right"}.get(word, word) for word in words_of(name).split()]
    sides = [word for word in words if word in ("left", "right")]
    return "".join([*sides, *(word for word in words if word not in sides)])


def _order_like(names: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """The index in `names` of each `wanted` name, or -1. None unless all `names` are wanted."""
    places = {_canonical_name(name): place for place, name in enumerate(names)}
    keys = [_canonical_name(name) for name in wanted]
    is_distinct = len(places) == len(names) and len(set(keys)) == len(keys)
    is_unnamed = names == _numbered_names(len(names)) and len(names) != len(wanted)  # or empty
    if is_unnamed or not (is_distinct and places.keys() <= set(keys)):
        return None
    return [places.get(key, -1) for key in keys]


def in_order(table: AnnotationTable, wanted: Sequence[tuple[str, ...]]) -> AnnotationTable:
    """A copy of the table whose keypoints are reordered to the `wanted` names of each class.

    Only a class whose keypoints are all wanted is changed. A split may lack some, since the
    labelling tools list only the points that were drawn.
    """
    orders = {}
    for label, names in enumerate(wanted, 1):
        current = table.classes.keypoints_of(label)
        order = None if current == names else _order_like(current, names)
        if order:
            orders[label] = order
    if not orders:
        return table
    given = table.keypoints
    count = max(given.shape[1], *map(len, wanted))
    padded = np.pad(given, ((0, 0), (0, count + 1 - given.shape[1]), (0, 0)))  # -1 is unlabelled.
    points = padded[:, :count].copy()
    lists = list(table.classes.keypoints)
    repairs = []
    swaps = {name: table.swap_of(label) for label, name in enumerate(table.classes.names, 1)}
    for label, order in orders.items():
        name = table.classes.names[label - 1]
        objects = table.labels == label
        lists[label - 1] = wanted[label - 1]
        swap = swaps.pop(name)
        points[objects] = padded[objects][:, order + [-1] * (count - len(order))]
        if swap and -1 not in order and sorted(swap[: len(order)]) == sorted(order):
            swaps[name] = tuple(order.index(swap[place]) for place in order)
        if any(place not in (-1, new) for new, place in enumerate(order)):
            repairs.append(f"keypoints are listed in another order, reordered by name: {name}")
    table = replace(table, keypoints=points, repairs=(*table.repairs, *repairs))
    return _with_names_and_swaps(table, lists, swaps)


def _places_in_boxes(table: AnnotationTable, label: int) -> NDArray[np.float64]:
    """The keypoints of one class's objects relative to their boxes, [N, K, 2].

    They are measured from each box's centre, in units of its sides. An unlabelled point is NaN.
    """
    objects = table.labels == label
    points = table.keypoints[objects]
    boxes = table.boxes[objects, None]
    places = (points[..., :2] - boxes[..., :2]) / boxes[..., 2:].clip(min=1) - 0.5
    return np.where(points[..., 2:] > 0, places, np.nan)


def _is_like_coco(places: NDArray[np.float64]) -> bool:
    """Whether keypoints [N, K, 2] could be COCO's 17 joints, whose left and right lie level.

    Other orders of 17 joints would pair points at different heights, such as hip and knee.
    """
    if places.shape[1] != len(PersonKeypoints.NAMES):
        return False
    gaps = np.ma.masked_invalid(places[:, 1::2, 1] - places[:, 2::2, 1])
    doubt = 3 * gaps.std(0) / np.sqrt(gaps.count(0).clip(min=1))
    return not np.ma.filled(abs(gaps.mean(0)) > 2 * _NEAR + doubt, False).any()


def _infer_swap(places: NDArray[np.float64], names: Sequence[str]) -> tuple[int, ...]:
    """Infer from keypoints [N, K, 2] which ones a mirror swaps. Empty unless that is clear.

    The swap is the one that makes the objects' usual shape its own mirror image. One pair alone
    proves nothing, since the head and the tail of a fish are such a pair.
    """
    if (~np.isnan(places[..., 0])).sum(0).min() < _LEAST_SEEN:
        return ()
    usual = np.nanmedian(places, axis=0)
    each = np.arange(len(names))
    distances = np.linalg.norm(usual[:, None] * (-1, 1) - usual, axis=2)
    swap = distances.argmin(1)
    best = distances[each, swap]
    is_clear = (distances <= 2 * best[:, None] + _NEAR / 6).sum(1) == 1
    is_paired = swap != each
    ways = np.ma.masked_invalid(np.sign(places[..., 0] - places[:, swap, 0]))
    is_steady = np.where(
        is_paired,
        np.ma.filled(abs(ways.mean(0)) >= 2 * _STEADY - 1, False),
        np.nanquantile(abs(places[..., 0]), _STEADY, axis=0) < 0.25,
    )
    are_alike = all(part_of(names[k]) == part_of(names[other]) for k, other in enumerate(swap))
    is_in_line = is_paired.any() and np.ptp(usual[is_paired, 1]) < _NEAR
    holds = (swap[swap] == each) & (best < _NEAR) & is_clear & is_steady
    return tuple(swap.tolist()) if holds.all() and are_alike and not is_in_line else ()
