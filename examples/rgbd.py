"""Four channels: each image of a COCO file has a 16-bit depth map, depth/<split>/<name>.png."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.datasets import COCODataset
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.extend import DATASETS

CONFIG_KEYS = {"RGBD.ROOT": "datasets/rgbd"}


@DATASETS.register("rgbd")
class WithDepth(COCODataset):
    def __init__(self, cfg: Config, is_train: bool, transforms: Any) -> None:
        root, split = Path(cfg.RGBD.ROOT), "train" if is_train else "val"
        super().__init__(root / f"annotations/instances_{split}.json", root / split, is_train)
        self.depth_folder, self.prepare = root / "depth" / split, transforms

    def __getitem__(self, index: int) -> tuple[Any, Any, int]:
        colours, target, _ = super().__getitem__(index)
        name = Path(self.get_img_info(index)["file_name"]).with_suffix(".png")
        if not (path := self.depth_folder / name).is_file():
            raise InputError(f"{path} is missing. Give each image a depth map.")
        depth = np.asarray(Image.open(path), np.float32) / 65535
        image = torch.cat([to_tensor(colours), torch.from_numpy(depth)[None]])
        return *self.prepare(image, target), index
