"""Decide which images of the training data are not trained on.

Some are held out to validate on. Others are copies of images that another split has. A family is a
group of images that must stay on one side: an image's copies and near copies, and the frames of one
video. Shapes: I images of one table.
"""

import hashlib
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.file_facts import file_status
from maskrcnn_benchmark.data.formats.cache import once
from maskrcnn_benchmark.data.identical import identical
from maskrcnn_benchmark.data.near_copies import COPY_SUFFIX, are_blank, same_scene
from maskrcnn_benchmark.data.record import DataRecord, image_keys
from maskrcnn_benchmark.data.table import AnnotationTable

HOLD_OUT = 0.2
"""The share of images that validates a data set without a validation split."""

Tables = tuple[AnnotationTable, ...]


@once
def copies_in(table: AnnotationTable, others: Tables) -> NDArray[np.bool_]:
    """Which of the table's images the `others` have too, by content, [I].

    A blank image is nobody's copy, since it shows nothing that a model could remember.
    """
    found = np.zeros(len(table), bool)
    for other in others:
        sizes = _file_sizes(table)
        other_sizes = _file_sizes(other)
        shared = np.intersect1d(sizes[sizes > 0], other_sizes)
        rows = np.flatnonzero(np.isin(sizes, shared))
        if len(rows):
            candidates = other.select(np.flatnonzero(np.isin(other_sizes, shared)))
            keys = image_keys(table.select(rows), False)
            found[rows] |= np.isin(keys, image_keys(candidates, False))
    if found.any():
        found[found] = ~are_blank(table.select(np.flatnonzero(found)))
    return found


@once
def near_copies_in(table: AnnotationTable, others: Tables) -> NDArray[np.bool_]:
    """Which of the table's images are of one family with an image of the `others`, [I]."""
    if not others:
        return np.zeros(len(table), bool)
    tables = (table, *others)
    families, *other_families = _families(tables, _name_hashes(tables), by_scene=True)
    return np.isin(families, np.concatenate(other_families))


def withheld(table: AnnotationTable, reserved: Tables) -> NDArray[np.bool_]:
    """Which of a training table's images are left out as copies of `reserved` images, [I].

    Near copies are left out too, unless they are most of the table. Then the splits were cut from
    the same videos, and little would be left to train on.
    """
    are_near = near_copies_in(table, reserved)
    return are_near if 2 * are_near.sum() <= len(table) else copies_in(table, reserved)


@once
def _file_sizes(table: AnnotationTable) -> NDArray[np.int64]:
    paths = table.image_paths(np.arange(len(table)))
    return np.array([file_status(path)[0] for path in paths], np.int64)


@once
def held_out(
    tables: Tables,
    shares: tuple[float, ...],
    reserved: Tables = (),
    record: DataRecord | None = None,
    trusts_prelabels: bool = False,
) -> list[NDArray[np.bool_]]:
    """Which images of each training table are held out, [I]. A family of images stays together.

    The families are taken in the order of their names' hashes, until a table's share of the images
    that can be scored is reached: those that are complete, and neither `withheld` nor pre-labelled.
    An image keeps the side that it has in the `record` of the weights. A table without a share is
    trained on, except that its pre-labelled images follow their families.
    """
    record = record or DataRecord()
    # Such a run stored no hold-out, so its own is found again by the rule that made it.
    is_unrecorded = record.is_partial and not (record.training or record.is_inherited)
    hashes = _name_hashes(tables)
    families = _families(tables, hashes, by_scene=not is_unrecorded)
    trained: set[int] = set()
    held: set[int] = set()
    for table, share, family_of_row in zip(tables, shares, families, strict=True):
        must_train = record.has_trained(table)
        if not share:
            must_train |= trusts_prelabels | ~table.is_prelabelled()
        trained.update(family_of_row[must_train].tolist())
        held.update(family_of_row[record.has_held_out(table)].tolist())
    for table, share, family_of_row, table_hashes in zip(
        tables, shares, families, hashes, strict=True
    ):
        if not share:
            continue
        is_truth = ~withheld(table, reserved) & (trusts_prelabels | ~table.is_prelabelled())
        is_truth &= is_unrecorded | table.is_complete()
        rows = sorted(np.flatnonzero(is_truth).tolist(), key=table_hashes.__getitem__)
        candidates = _families_of_rows(table, rows, family_of_row, counts_images=not is_unrecorded)
        held |= _choose_held_out(candidates, share, trained, held)
        trained |= candidates.keys() - held
    return [np.isin(family_of_row, list(held - trained)) for family_of_row in families]


def _name_hashes(tables: Tables) -> list[list[bytes]]:
    """The hash of each image's file name, table by table."""
    return [[_name_hash(name) for name in table.file_names] for table in tables]


def _name_hash(name: str) -> bytes:
    """Hash a file's name, so that Roboflow's augmented copies of one image get the same hash."""
    original = unicodedata.normalize("NFC", COPY_SUFFIX.sub("", name))
    return hashlib.sha256(original.encode(errors="replace")).digest()


def _families(
    tables: Tables, hashes: Sequence[Sequence[bytes]], by_scene: bool
) -> list[NDArray[np.int64]]:
    """Number the families of images: for each table, the family of each image, [I].

    A family is an image's copies, by name or by content. With `by_scene` it also has the image's
    near copies and the other frames of its video.
    """
    firsts: dict[tuple[int, bytes], int] = {}
    keys = [(place, key) for place, of_table in enumerate(hashes) for key in of_table]
    parents = [firsts.setdefault(key, index) for index, key in enumerate(keys)]

    def root(index: int) -> int:
        """The representative of an image's family, in a union-find with path halving."""
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    paths = [path for table in tables for path in table.image_paths(np.arange(len(table)))]
    links = identical(paths)
    if by_scene:
        links += same_scene(tables).tolist()
    for first, *others in links:
        for other in others:
            parents[root(other)] = root(first)
    families = np.array([root(index) for index in range(len(parents))], np.int64)
    return np.split(families, np.cumsum([len(table) for table in tables])[:-1])


@dataclass
class _Family:
    """What the choice of a hold-out needs to know of one family of images."""

    size: int
    """How much it counts toward the hold-out's share."""
    labels: set[int]


def _families_of_rows(
    table: AnnotationTable, rows: Sequence[int], families: NDArray[np.int64], counts_images: bool
) -> dict[int, _Family]:
    """The families that these rows belong to, by their numbers and in the rows' order.

    A family's size is its number of rows with `counts_images`, and otherwise 1.
    """
    found: dict[int, _Family] = defaultdict(lambda: _Family(0, set()))
    for row, number in zip(rows, families[rows].tolist(), strict=True):
        family = found[number]
        family.size = family.size + 1 if counts_images else 1
        family.labels.update(table.labels[table.objects(row)].tolist())
    return dict(found)


def _choose_held_out(
    families: dict[int, _Family], share: float, trained: set[int], held: set[int]
) -> set[int]:
    """The families to hold out besides those that are `held` already.

    Both sides get labelled images, so a table with too few gives none. Where it can be, every class
    stays in training.
    """
    if sum(bool(family.labels) for family in families.values()) < 2:
        return set()
    free = {number: family for number, family in families.items() if number not in trained}
    kept = [family for number, family in free.items() if number in held]
    labelled = {n: family for n, family in free.items() if n not in held and family.labels}
    empty = {n: family for n, family in free.items() if n not in held and not family.labels}
    in_training = Counter(label for family in families.values() for label in family.labels)
    in_training.subtract(label for family in kept for label in family.labels)

    def can_spare(family: _Family) -> bool:
        """Whether each of the family's classes stays in training without it."""
        return all(in_training[label] > 1 for label in family.labels)

    chosen = set()
    for group in labelled, empty:
        missing = round(share * sum(family.size for family in group.values()))
        for number, family in group.items():
            # A long video would take the hold-out further from its share than it is.
            if family.size <= 2 * missing and can_spare(family):
                chosen.add(number)
                in_training.subtract(family.labels)
                missing -= family.size
        if group is labelled and labelled and not (chosen or kept):
            chosen.add(min(labelled, key=lambda n: (not can_spare(labelled[n]), labelled[n].size)))
    return chosen
