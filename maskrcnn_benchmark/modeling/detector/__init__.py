"""Whole models."""

from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.modeling.detector import classifier, generalized_rcnn  # noqa: F401
from maskrcnn_benchmark.modeling.registry import META_ARCHITECTURES

__all__ = ["build_detection_model"]


def build_detection_model(cfg: Config) -> nn.Module:
    return META_ARCHITECTURES[cfg.MODEL.META_ARCHITECTURE](cfg)
