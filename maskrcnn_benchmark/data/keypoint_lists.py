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


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(str(number) for number in range(1, count + 1))


def with_keypoint_lists(table: AnnotationTable, listed: Sequence[Sequence[str]]) -> AnnotationTable:
    """The table with names and swaps for its keypoints. `listed` has each class's own names.

    A class without a list that fits its objects takes the first one that fits all keypoints.
    """
    if not (count := table.keypoints.shape[1]):
        return table
    common = next((tuple(names) for names in listed if len(names) == count), ())
    lists, found = [], {}
    for label, (name, given) in enumerate(zip(table.classes.names, listed, strict=True), 1):
        places, own = _places_in_boxes(table, label), tuple(given)
        while own and not own[-1]:  # Blanks fill a list where all must be equally long.
            own = own[:-1]
        used = int(np.flatnonzero(~np.isnan(places[..., 0]).all(0)).max(initial=-1)) + 1
        if not used <= len(own) <= count:
            is_person = words_of(name) in _PEOPLE and _is_like_coco(places)
            own = common or (tuple(PersonKeypoints.NAMES) if is_person else _numbered(count))
            own = own if used else ()
        lists.append(own)
        if used and not swap_by_names(own) and (swap := _swap_in(places[:, : len(own)], own)):
            found[name] = swap
    return _with_lists(table, lists, found)


def _with_lists(
    table: AnnotationTable, lists: Sequence[tuple[str, ...]], swaps: dict[str, tuple[int, ...]]
) -> AnnotationTable:
    count = table.keypoints.shape[1]
    names = next((own for own in lists if len(own) == count), _numbered(count))
    return replace(
        table,
        classes=replace(table.classes, keypoints=tuple(lists)),
        keypoint_names=names,
        keypoint_flips=swap_by_names(names) if set(lists) <= {names, ()} else (),
        swaps=swaps,
    )


def are_displaced(own: Sequence[str], wanted: Sequence[str]) -> bool:
    """Whether a point that both lists name has different places in them."""
    places = {_key(name): place for place, name in enumerate(wanted)}
    return any(places.get(_key(name), place) != place for place, name in enumerate(own))


def _key(name: str) -> str:
    """The same for `LEye` and `eye_left`."""
    words = [{"l": "left", "r": "right"}.get(word, word) for word in words_of(name).split()]
    sides = [word for word in words if word in ("left", "right")]
    return "".join([*sides, *(word for word in words if word not in sides)])


def _order_like(own: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """The place in `own` of each `wanted` name, or -1. None unless all of `own` are wanted."""
    places, keys = {_key(name): place for place, name in enumerate(own)}, [*map(_key, wanted)]
    is_distinct = len(places) == len(own) and len(set(keys)) == len(keys)
    is_unnamed = own == _numbered(len(own)) and len(own) != len(wanted)  # or empty
    if is_unnamed or not (is_distinct and places.keys() <= set(keys)):
        return None
    return [places.get(key, -1) for key in keys]


def in_order(table: AnnotationTable, wanted: Sequence[tuple[str, ...]]) -> AnnotationTable:
    """The table with the `wanted` list for each class whose keypoints are all on that list.

    A split may lack some, since the labelling tools list only the points that were drawn.
    """
    orders = {
        label: order
        for label, names in enumerate(wanted, 1)
        if (own := table.classes.keypoints_of(label)) != names
        and (order := _order_like(own, names))
    }
    if not orders:
        return table
    given, count = table.keypoints, max(table.keypoints.shape[1], *map(len, wanted))
    padded = np.pad(given, ((0, 0), (0, count + 1 - given.shape[1]), (0, 0)))  # -1 is unlabelled.
    points, lists, repairs = padded[:, :count].copy(), list(table.classes.keypoints), []
    swaps = {name: table.swap_of(label) for label, name in enumerate(table.classes.names, 1)}
    for label, order in orders.items():
        name, objects = table.classes.names[label - 1], table.labels == label
        lists[label - 1], swap = wanted[label - 1], swaps.pop(name)
        points[objects] = padded[objects][:, order + [-1] * (count - len(order))]
        if swap and -1 not in order and sorted(swap[: len(order)]) == sorted(order):
            swaps[name] = tuple(order.index(swap[place]) for place in order)
        if any(place not in (-1, new) for new, place in enumerate(order)):
            repairs.append(f"keypoints are listed in another order, reordered by name: {name}")
    table = replace(table, keypoints=points, repairs=(*table.repairs, *repairs))
    return _with_lists(table, lists, swaps)


def _places_in_boxes(table: AnnotationTable, label: int) -> NDArray[np.float64]:
    """From the centre of each box and in its sides, [N, K, 2]. NaN is not labelled."""
    objects = table.labels == label
    points, boxes = table.keypoints[objects], table.boxes[objects, None]
    places = (points[..., :2] - boxes[..., :2]) / boxes[..., 2:].clip(min=1) - 0.5
    return np.where(points[..., 2:] > 0, places, np.nan)


def _is_like_coco(places: NDArray[np.float64]) -> bool:
    """Other orders of 17 joints would pair points at different heights, such as hip and knee."""
    if places.shape[1] != len(PersonKeypoints.NAMES):
        return False
    gaps = np.ma.masked_invalid(places[:, 1::2, 1] - places[:, 2::2, 1])
    doubt = 3 * gaps.std(0) / np.sqrt(gaps.count(0).clip(min=1))
    return not np.ma.filled(abs(gaps.mean(0)) > 2 * _NEAR + doubt, False).any()


def _swap_in(places: NDArray[np.float64], names: Sequence[str]) -> tuple[int, ...]:
    """The swap that makes the objects' usual shape its own mirror image, if there is clearly one.

    One pair alone proves nothing, since the head and the tail of a fish are such a pair.
    """
    if (~np.isnan(places[..., 0])).sum(0).min() < _LEAST_SEEN:
        return ()
    usual, each = np.nanmedian(places, axis=0), np.arange(len(names))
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
