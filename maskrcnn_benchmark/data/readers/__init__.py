"""Readers of annotation formats. Each feeds a `TableBuilder` and returns its table."""

from maskrcnn_benchmark.data.readers.builder import TableBuilder
from maskrcnn_benchmark.data.readers.coco import read_coco

__all__ = ["TableBuilder", "read_coco"]
