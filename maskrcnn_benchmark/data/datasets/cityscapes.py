"""Cityscapes' instances, in the layout of its downloads."""

import os
from pathlib import Path

from maskrcnn_benchmark.data.datasets.abstract import AbstractDataset, ImageInfo
from maskrcnn_benchmark.data.datasets.table_dataset import TableDataset, Transforms
from maskrcnn_benchmark.data.formats.cityscapes import SUFFIXES, read_cityscapes
from maskrcnn_benchmark.structures.classes import Classes


class CityScapesDataset(TableDataset, AbstractDataset):
    """One split of Cityscapes' instance annotations.

    Objects come from instance images (`mode="mask"`) or from polygon files (`"poly"`). Objects with
    `(x2 - x1) * (y2 - y1)` under `min_area` are left out of the targets. `mini` keeps at most that
    many images, evenly spaced.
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
        """Read one split of Cityscapes into an annotation table."""
        table = read_cityscapes(Path(img_dir, split), Path(ann_dir, split), mode, min_area, mini)
        super().__init__(table, transforms)
        self.split = split
        self.mode = mode
        self.min_area = min_area
        self._update_class_names()

    def use_classes(self, classes: Classes) -> None:
        """Label the objects by `classes`, and update the maps of class names to match."""
        super().use_classes(classes)
        self._update_class_names()

    def _update_class_names(self) -> None:
        """Set the original's attributes that name the labels from the table's classes."""
        self.CLASSES = ["__background__", *self.table.classes.names]
        self.categories = {id: self.CLASSES[label] for label, id in self.category_ids.items()}
        self.initMaps()

    def get_img_info(self, index: int) -> ImageInfo:
        """Describe an image, with its index and the paths of its image and annotation files."""
        info = super().get_img_info(index)
        return info | {
            "idx": index,
            "img_path": str(self.table.root / info["file_name"]),
            "ann_path": str(self.table.source / f"{info['id']}{SUFFIXES[self.mode]}"),
        }
