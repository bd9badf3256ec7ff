"""Data sets. A catalog's `factory` is looked up here, so users may add their own as attributes."""

from maskrcnn_benchmark.data.datasets.abstract import AbstractDataset, ConcatDataset
from maskrcnn_benchmark.data.datasets.cityscapes import CityScapesDataset
from maskrcnn_benchmark.data.datasets.coco import COCODataset
from maskrcnn_benchmark.data.datasets.table_dataset import TableDataset
from maskrcnn_benchmark.data.datasets.voc import PascalVOCDataset

__all__ = [
    "AbstractDataset",
    "COCODataset",
    "CityScapesDataset",
    "ConcatDataset",
    "PascalVOCDataset",
    "TableDataset",
]
