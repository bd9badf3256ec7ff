"""A data set in Pascal VOC's layout."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from maskrcnn_benchmark.data.datasets.abstract import Sample
from maskrcnn_benchmark.data.datasets.table_dataset import TableDataset, Transforms
from maskrcnn_benchmark.data.formats.voc import VOC_NAMES, read_voc
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.classes import Classes

_VOC_CLASSES = ("__background__ ", *VOC_NAMES)


class PascalVOCDataset(TableDataset):
    """One split of a data set in Pascal VOC's layout.

    `split` names a file in `ImageSets/Main`, or is the absolute path of a split file or of a folder
    of XML files. Only with a path are the masks in `SegmentationObject/` read too.

    Difficult objects are in the targets only with `use_difficult`, and never count in scoring.
    """

    fast_path = True
    CLASSES: Sequence[str] = _VOC_CLASSES
    """The name of each label. Unless a subclass sets it, an instance's follows its annotations."""

    def __init__(
        self,
        data_dir: str | os.PathLike[str],
        split: str,
        use_difficult: bool = False,
        transforms: Transforms | None = None,
    ) -> None:
        """Read the annotations of the images that the split's list names, in its order."""
        file_name = split if os.path.isabs(split) else f"{split}.txt"
        names = None if self.CLASSES is _VOC_CLASSES else tuple(self.CLASSES[1:])
        source = Path(data_dir, "ImageSets", "Main", file_name)
        table, ids = read_voc(source, names, os.path.isabs(split))
        super().__init__(table, transforms)
        rows = {id: row for row, id in enumerate(table.image_ids)}
        self.rows = np.array([rows[id] for id in ids], np.int64)
        self.root = str(data_dir)
        self.image_set = split
        self.keep_crowds = use_difficult
        self._update_class_names()

    def use_classes(self, classes: Classes) -> None:
        """Label the objects by `classes`, and update the maps of class names to match."""
        super().use_classes(classes)
        self._update_class_names()

    def _update_class_names(self) -> None:
        """Set the original's attributes that name the labels from the table's classes."""
        self.CLASSES = (self.CLASSES[0], *self.table.classes.names)
        self.categories = dict(enumerate(self.CLASSES))
        self.class_to_ind = {name: label for label, name in self.categories.items()}

    @property
    def ids(self) -> list[int | str]:
        """The image id of each item."""
        return [self.table.image_ids[row] for row in self.rows.tolist()]

    @property
    def id_to_img_map(self) -> dict[int, int | str]:
        """The image id for each item's index."""
        return dict(enumerate(self.ids))

    def __getitem__(self, index: int) -> Sample:
        return super().__getitem__(index)

    def get_groundtruth(self, index: int) -> BoxList:
        """An item's target before any transform: clipped boxes with `labels` and `difficult`."""
        target = super().get_groundtruth(index)
        span = self.table.objects(self.rows[index])
        difficult = self.table.crowd[span][self.trainable(span)]
        target.add_field("difficult", torch.from_numpy(difficult))
        return target

    def map_class_id_to_class_name(self, class_id: int) -> str:
        return self.CLASSES[class_id]
