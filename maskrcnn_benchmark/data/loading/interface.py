"""What the engine needs of a loader."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import Tensor

from maskrcnn_benchmark.data.loading.order import Request
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.image_list import ImageBatch, ImageList
from maskrcnn_benchmark.structures.targets import Targets

Batch = tuple[ImageBatch | ImageList, Targets | Sequence[BoxList] | Tensor, Sequence[int]]
"""Images, their targets (class labels for a classifier), and their indices in the data set."""

BatchSource = Callable[[Iterable[list[Request]]], Iterator[Batch]]
"""Loads one batch for each list of requests, in order."""
