"""Repeat-factor sampling, as in the LVIS paper: images with rare classes come more often."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.errors import InputError


def repeat_factors(datasets: Sequence[Any], threshold: float) -> NDArray[np.float64] | None:
    """For each item: the root of `threshold` over its rarest class's share of items, at least 1."""
    if not threshold:
        return None
    pairs, count = [], 0
    for dataset in datasets:
        if not isinstance(dataset, TableDataset):
            raise InputError(
                f"DATALOADER.REPEAT_THRESHOLD needs annotation files, not a "
                f"{type(dataset).__name__}. Set it to 0."
            )
        table, item_of_row = dataset.table, np.full(len(dataset.table), -1)
        item_of_row[dataset.rows] = count + np.arange(len(dataset))
        items = item_of_row[table.object_rows()]
        pairs.append(np.stack([items, table.labels])[:, dataset.trainable() & (items >= 0)])
        count += len(dataset)
    items, labels = np.unique(np.hstack(pairs), axis=1)
    factors = np.ones(count)
    np.maximum.at(factors, items, np.sqrt(threshold * count / np.bincount(labels)[labels]))
    return factors
