"""Cityscapes' instances, in the layout of its downloads."""

import os
from pathlib import Path
from typing import Any

from maskrcnn_benchmark.data.datasets.abstract import AbstractDataset
from maskrcnn_benchmark.data.datasets.table_dataset import TableDataset, Transforms
from maskrcnn_benchmark.data.formats.cityscapes import SUFFIXES, read_cityscapes
from maskrcnn_benchmark.structures.classes import Classes


class CityScapesDataset(TableDataset, AbstractDataset):
    """Objects come from instance images (`mode="mask"`) or from polygon files (`"poly"`).

    Those with `(x2 - x1) * (y2 - y1)` under `min_area` are left out of the targets.
    `mini` keeps at most that many images, evenly spaced.
    """

    fast_path = True

    def __init__(
        self,
        img_dir: str | os.PathLike[str],
        ann_dir: str | os.PathLike[str],
        split: str,
        mode: str = "mask",
        transforms: Transforms | None = None,
        min_area: float = 0,
        mini: int | None = None,
    ) -> None:
        table = read_cityscapes(Path(img_dir, split), Path(ann_dir, split), mode, min_area, mini)
        super().__init__(table, transforms)
        self.split, self.mode, self.min_area = split, mode, min_area
        self._name_labels()

    def use_classes(self, classes: Classes) -> None:
        super().use_classes(classes)
        self._name_labels()

    def _name_labels(self) -> None:
        self.CLASSES = ["__background__", *self.table.classes.names]
        self.categories = {id: self.CLASSES[label] for label, id in self.category_ids.items()}
        self.initMaps()

    def get_img_info(self, index: int) -> dict[str, Any]:
        info = super().get_img_info(index)
        return info | {
            "idx": index,
            "img_path": str(self.table.root / info["file_name"]),
            "ann_path": str(self.table.source / f"{info['id']}{SUFFIXES[self.mode]}"),
        }
