"""A data set in COCO's format."""

import json
import os
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from maskrcnn_benchmark.data.datasets.table_dataset import TableDataset, Transforms
from maskrcnn_benchmark.data.formats.coco import read_coco

if TYPE_CHECKING:
    from pycocotools.coco import COCO

_DERIVED_FROM_ROWS = ("_ids", "id_to_img_map")


class COCODataset(TableDataset):
    """The images and objects of one COCO annotation file.

    If `root` is None, the images are looked for in the usual places near `ann_file`.
    """

    fast_path = True

    def __init__(
        self,
        ann_file: str | os.PathLike[str],
        root: str | os.PathLike[str] | None,
        remove_images_without_annotations: bool,
        transforms: Transforms | None = None,
    ) -> None:
        """Read a COCO annotation file, and drop the images without objects if asked to."""
        super().__init__(read_coco(ann_file, root), transforms)
        self.root = str(self.table.root)
        if remove_images_without_annotations:
            self.drop_empty_images()

    @property
    def ids(self) -> list[int | str]:
        """The image id of each item. Assigning to it selects those images."""
        return self._ids

    @ids.setter
    def ids(self, ids: Iterable[int | str]) -> None:
        """Keep only the images with these ids, in this order."""
        rows = {id: row for row, id in enumerate(self.table.image_ids)}
        self.rows = np.array([rows[id] for id in ids], np.int64)

    @cached_property
    def _ids(self) -> list[int | str]:
        """The image id of each item, cached until `rows` changes."""
        return [self.table.image_ids[row] for row in self.rows.tolist()]

    @cached_property
    def id_to_img_map(self) -> dict[int, int | str]:
        """The image id for each item's index."""
        return dict(enumerate(self.ids))

    def __setattr__(self, name: str, value: object) -> None:
        """Set an attribute. New `rows` drop the caches that were derived from the old ones."""
        if name == "rows":
            for stale in _DERIVED_FROM_ROWS:
                self.__dict__.pop(stale, None)
        super().__setattr__(name, value)

    @property
    def contiguous_category_id_to_json_id(self) -> dict[int, int]:
        return self.category_ids

    @property
    def json_category_id_to_contiguous_id(self) -> dict[int, int]:
        return {id: label for label, id in self.category_ids.items()}

    @cached_property
    def coco(self) -> "COCO":
        """The file as pycocotools indexes it, without repairs. Nothing in this package reads it."""
        from pycocotools.coco import COCO

        coco = COCO()
        coco.dataset = json.loads(self.table.source.read_text(encoding="utf-8-sig"))
        coco.createIndex()
        return coco
