"""A discriminator tells two domains' features apart, and the backbone learns to defeat it."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import Dataset

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.extend import DATASETS, STEPS, CustomStep
from maskrcnn_benchmark.structures.bounding_box import BoxList

CONFIG_KEYS = {"ADAPT.IMAGES": "", "ADAPT.STRENGTH": 0.1}


@DATASETS.register("other_domain")
class UnlabelledImages(Dataset):
    def __init__(self, cfg: Config, is_train: bool, transforms: Any) -> None:
        files = Path(cfg.ADAPT.IMAGES).glob("[!.]*")
        self.files = sorted(f for f in files if f.suffix.lower() in (".jpg", ".jpeg", ".png"))
        if not self.files:
            raise InputError(f"ADAPT.IMAGES {cfg.ADAPT.IMAGES!r} has no images. Name a folder.")
        self.transforms = transforms

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, BoxList]:
        image = Image.open(self.files[index]).convert("RGB")
        return self.transforms(image, BoxList(torch.zeros(0, 4), image.size))

    def get_img_info(self, index: int) -> dict[str, int]:
        with Image.open(self.files[index]) as image:
            return {"width": image.width, "height": image.height}


@STEPS.register("adapt")
class Adaptation(CustomStep):
    def __init__(self, cfg: Config, *rest: Any) -> None:
        super().__init__(cfg, *rest)
        self.other_domain = self.batches_of(["other_domain"])
        width = self.network.backbone.out_channels
        layers = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))
        self.discriminator = self.keep("discriminator", layers)
        self.keep("its optimizer", torch.optim.Adam(layers.parameters(), 1e-3))

    def compute(self, images: Any, targets: Any) -> dict[str, Tensor]:
        other_images, _ = next(self.other_domain)
        with self.recording("backbone") as outputs:
            losses = self.model(images, targets)
            self.network.features(other_images)
        own, other = (levels[2].movedim(1, -1).flatten(0, 2).float() for levels in outputs)
        places = torch.cat([own, other])
        # The same values, with the gradient's sign turned round.
        places = places.detach() - self.cfg.ADAPT.STRENGTH * (places - places.detach())
        logits = self.discriminator(places)[:, 0].float()
        is_other = torch.arange(len(places), device=self.device) >= len(own)
        domain = F.binary_cross_entropy_with_logits(logits, is_other.float())
        return losses | {"loss_domain": domain}
