"""The student's feature pyramid imitates that of a frozen teacher."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.extend import STEPS, CustomStep

CONFIG_KEYS = {"DISTIL.TEACHER": "runs/demo", "DISTIL.WEIGHT": 0.5}


@STEPS.register("distil")
class Distillation(CustomStep):
    def __init__(self, cfg: Config, *rest: Any) -> None:
        super().__init__(cfg, *rest)
        teacher = Detector.load(cfg.DISTIL.TEACHER, device=self.device).model
        self.teacher = self.keep("teacher", teacher.requires_grad_(False))
        # The two pyramids may differ in width.
        widths = self.network.backbone.out_channels, teacher.backbone.out_channels
        self.adapter = self.keep("adapter", _Adapter(*widths))
        self.keep("adapter's optimizer", torch.optim.AdamW(self.adapter.parameters(), 1e-3))

    def compute(self, images: Any, targets: Any) -> dict[str, Tensor]:
        with self.recording("backbone") as outputs:
            losses = self.model(images, targets)
        pairs = zip(self.adapter(outputs[0]), self.teacher.features(images))
        distance = sum(F.mse_loss(own.float(), wanted.float()) for own, wanted in pairs)
        return losses | {"loss_distil": self.cfg.DISTIL.WEIGHT * distance / len(outputs[0])}


class _Adapter(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 1)

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        return [self.conv(level) for level in levels]
