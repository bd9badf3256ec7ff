"""What the names and ids in a results file can stand for in a data set."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from maskrcnn_benchmark.data.checks.findings import examples
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.splits import split_named
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.classes import Classes

Key = int | str
Reading = dict[Key, int]
"""An image's name or id -> its item, or a class's name or id -> its label."""


def image_readings(
    keys: Sequence[Key], are_names: bool, dataset: TableDataset
) -> tuple[list[Reading], int]:
    """The readings of the keys that the data set has, and how many parts of their paths agree.

    An id is the data set's own, or a file's stem, which Ultralytics makes a number if it can.
    """
    rows = dataset.rows.tolist()
    paths = {row: _parts(str(dataset.table.image_path(row).absolute())) for row in rows}
    items = {row: item for item, row in enumerate(rows)}
    if are_names:
        namesakes = _grouped((path[-1], row) for row, path in paths.items())
        reading, agreement = {}, 0
        for key in keys:
            parts = _parts(str(key))
            depths = {row: _depth(parts, paths[row]) for row in namesakes[parts[-1]]}
            most = max(depths.values(), default=0)
            if most and len(best := [row for row in depths if depths[row] == most]) == 1:
                reading[key], agreement = items[best[0]], agreement + most
        return [reading], agreement
    ids = _grouped((str(dataset.table.image_ids[row]), row) for row in paths)
    stems = _grouped((PurePosixPath(path[-1]).stem, row) for row, path in paths.items())
    numbers = _grouped(
        (int(s), row) for s, own in stems.items() for row in own if str(s).isdecimal()
    )
    by_id = {key: ids[str(key)] for key in keys}
    by_stem = {key: (numbers if isinstance(key, int) else stems)[key] for key in keys}
    readings = [
        {key: items[own[0]] for key, own in found.items() if len(own) == 1}
        for found in (by_id, by_stem)
    ]
    return _distinct(readings), 0


def class_readings(
    file: Path, keys: Sequence[Key], are_names: bool, dataset: TableDataset
) -> list[Reading]:
    """The readings that know every key: by name, or by the data set's ids or order from 0 or 1."""
    used = list(dict.fromkeys(keys))
    by_name = labels_by_name(list(map(str, used)) if are_names else [], dataset)
    ids, names = dataset.category_ids, dataset.table.classes.names
    known: list[Mapping[Any, int]] = [by_name]
    if not are_names:
        known = [{id: label for label, id in ids.items()}]
        known += [dict(enumerate(ids, first)) for first in (0, 1)]
    if fitting := [{key: r[key] for key in used} for r in known if r.keys() >= set(used)]:
        return _distinct(fitting)
    unknown = examples([repr(key) for key in used if key not in known[0]])
    own = examples([f"{id}: {names[label - 1]}" for label, id in ids.items()]) or "none"
    raise InputError(
        f"{file} has classes ({unknown}) that {dataset.table.source} lacks; it has {own}. Name the "
        "annotation file that the results were made for, or give each detection the "
        "category_name of one of these classes."
    )


def labels_by_name(names: Sequence[str], dataset: TableDataset) -> dict[str, int]:
    """The labels of the data set's classes. One without objects first takes on these `names`."""
    if not dataset.has_objects():
        named = Classes(tuple(names), tuple(range(1, len(names) + 1)))
        dataset.use_classes(Classes.union([dataset.table.classes, named]))
    return {dataset.table.classes.names[label - 1]: label for label in dataset.category_ids}


def _parts(path: str) -> tuple[str, ...]:
    return PurePosixPath(path.replace("\\", "/")).parts or ("",)


def _depth(first: Sequence[str], second: Sequence[str]) -> int:
    """The parts that two paths share at their ends. None count if a split's folder parts them."""
    for depth, (one, other) in enumerate(zip(reversed(first), reversed(second))):
        if one != other:
            splits = {split_named(one), split_named(other)}
            return 0 if len(splits) == 2 and all(splits) else depth
    return min(len(first), len(second))


def _grouped(pairs: Iterable[tuple[Key, int]]) -> defaultdict[Key, list[int]]:
    groups: defaultdict[Key, list[int]] = defaultdict(list)
    for key, row in pairs:
        groups[key].append(row)
    return groups


def _distinct(readings: list[Reading]) -> list[Reading]:
    return [reading for n, reading in enumerate(readings) if reading not in readings[:n]]
