"""A timm model as a backbone's body."""

import ast
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.image_list import InputFormat
from maskrcnn_benchmark.utils.imports import import_extra
from maskrcnn_benchmark.utils.spelling import suggest

_FOR_ANY_SIZE = {"dynamic_img_size": True, "dynamic_img_pad": True}, {"strict_img_size": False}
"""The options by which timm's fixed-size models may take any size. Each model knows at most one."""


class TimmBody(nn.Module):
    """The timm model `name`, giving a map for each of the `strides`, or without any its last map.

    A stride that the model lacks is resampled from the nearest, so plain transformers work too.
    """

    def __init__(self, cfg: Config, name: str, strides: Sequence[int]) -> None:
        super().__init__()
        self.name = name
        self.timm = _with_norms(_create(name, cfg), cfg)
        reductions = self.timm.feature_info.reduction()
        places = range(len(reductions))[::-1]
        self.strides = strides or reductions[-1:]
        self.places = [
            min(places, key=lambda i: abs(math.log2(reductions[i] / stride)))
            for stride in self.strides
        ]
        self.reductions = [reductions[place] for place in self.places]
        self.stage_channels = [self.timm.feature_info.channels()[place] for place in self.places]
        self.channels_last = str(getattr(self.timm, "output_fmt", "")).endswith("NHWC")
        if not torch.is_inference_mode_enabled():
            size = self.timm.pretrained_cfg["input_size"][1:]
            self._freeze_unused(InputFormat.of(cfg.INPUT).channels, size)

    def _freeze_unused(self, channels: int, size: Sequence[int]) -> None:
        """Freeze the parameters that no output depends on, as a trial image of this `size` shows.

        Some models keep layers of their classifier, whose gradients DDP would wait for.
        """
        trained = [p for p in self.parameters() if p.requires_grad]
        with torch.enable_grad():
            total = [level.sum() for level in self.eval()(torch.zeros(1, channels, *size))]
        gradients = torch.autograd.grad(total, trained, allow_unused=True)
        for parameter, gradient in zip(trained, gradients):
            parameter.requires_grad_(gradient is not None)
        self.train()

    def _maps(self, x: Tensor) -> Sequence[Tensor]:
        """Run timm's model. If it fails because it takes only one size, raise InputError."""
        try:
            return self.timm(x)
        except (AssertionError, RuntimeError) as error:
            made_for = self.timm.pretrained_cfg
            height, width = made_for["input_size"][1:]
            has_wrong_size = made_for.get("fixed_input_size") and x.shape[2:] != (height, width)
            if not has_wrong_size or "memory" in str(error):
                raise
            raise InputError(
                f"timm's {self.name} is made for {width}x{height} pixels, and fails on "
                f"{x.shape[3]}x{x.shape[2]} ({error}). Choose a model that takes any size, or "
                f"set INPUT.FIXED_SIZE [{width},{height}]."
            ) from error

    def forward(self, x: Tensor) -> list[Tensor]:
        """The chosen feature maps of the timm model, resized where needed to their strides."""
        maps = self._maps(x)
        levels = []
        for place, reduction, stride in zip(
            self.places, self.reductions, self.strides, strict=True
        ):
            level = maps[place].permute(0, 3, 1, 2) if self.channels_last else maps[place]
            if reduction != stride:
                size = [(side + stride - 1) // stride for side in x.shape[2:]]
                level = F.interpolate(level, size, mode="bilinear")
            levels.append(level.contiguous(memory_format=torch.channels_last))
        return levels


def _create(name: str, cfg: Config) -> nn.Module:
    """Build timm's model `name` as a feature extractor with fresh weights."""
    timm = import_extra("timm", "timm")
    if not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}.{suggest(name, timm.list_models())}")
    if "." in name:
        tagged = timm.list_pretrained()
        if name not in tagged:
            raise InputError(f"timm has no model {name!r}.{suggest(name, tagged)} Or omit the tag.")
    options: dict[str, object] = {
        "features_only": True,
        "in_chans": InputFormat.of(cfg.INPUT).channels,
    }
    for option in cfg.MODEL.TIMM.OPTIONS:
        key, _, text = map(str.strip, option.partition("="))
        try:
            options[key] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            options[key] = text
    is_fixed = getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False)
    attempts: list[dict[str, bool]] = [*_FOR_ANY_SIZE, {}] if is_fixed else [{}]
    for size_options in attempts:
        try:
            return timm.create_model(name, **(size_options | options))
        except (TypeError, RuntimeError, AssertionError) as error:
            cause = error
    raise InputError(
        f"timm cannot give the feature maps of {name}: {cause}. "
        "Check MODEL.TIMM.OPTIONS, or choose another model."
    )


def _with_norms(model: nn.Module, cfg: Config) -> Any:
    """The timm `model`, with its batch norms frozen or synchronised as MODEL.TIMM.NORM asks."""
    layers = import_extra("timm.layers", "timm")
    if cfg.MODEL.TIMM.NORM == "FrozenBN":
        return layers.freeze_batch_norm_2d(model)
    if cfg.MODEL.TIMM.NORM == "SyncBN":
        if cfg.MODEL.DEVICE.startswith("cpu"):
            raise InputError("timm's SyncBN needs GPUs. Set MODEL.TIMM.NORM BN.")
        return layers.convert_sync_batchnorm(model)
    return model
