"""Which classes the data set of each image in a batch labels, for `Targets.labelled`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset

from maskrcnn_benchmark.data.datasets import TableDataset


def labelled_in(dataset: object, indices: Sequence[int]) -> Tensor | None:
    """For the items at `indices`, which classes [N, C] their own part of the data set labels.

    A part labels the classes that its file lists. One without objects labels all, and so does a
    user's own kind of data set. The result is None if every part labels every class.
    """
    parts = dataset.datasets if isinstance(dataset, ConcatDataset) else [dataset]
    tabled = {place: part for place, part in enumerate(parts) if isinstance(part, TableDataset)}
    count = max((len(part.classes) for part in tabled.values()), default=0)
    by_part = np.ones((len(parts), count), bool)
    for place, part in tabled.items():
        by_part[place] = [label in part.category_ids for label in range(1, count + 1)]
    if by_part.all():
        return None
    ends = np.cumsum([len(part) for part in parts])  # type: ignore[arg-type]
    return torch.from_numpy(by_part[np.searchsorted(ends, indices, side="right")])
