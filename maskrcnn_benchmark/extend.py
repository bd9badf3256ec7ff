"""All that a module in IMPORTS needs to add to the trainer."""

from maskrcnn_benchmark.data.catalog import DATASETS
from maskrcnn_benchmark.data.transforms.transforms import TRANSFORMS
from maskrcnn_benchmark.engine.hooks.freezing import Freezer
from maskrcnn_benchmark.engine.loop import HOOKS, Evaluation, Hook, StepRecord, Trainer
from maskrcnn_benchmark.engine.steps.build import STEPS
from maskrcnn_benchmark.engine.steps.custom import CustomStep, loader_for
from maskrcnn_benchmark.modeling.class_layers import ClassRows
from maskrcnn_benchmark.modeling.detector.family import DetectionNetwork, Outputs
from maskrcnn_benchmark.modeling.registry import BACKBONES, META_ARCHITECTURES, ROI_HEADS
from maskrcnn_benchmark.modeling.roi_heads.head import ExtraHead
from maskrcnn_benchmark.structures.targets import Targets

__all__ = [
    "ClassRows",
    "DetectionNetwork",
    "Outputs",
    "Targets",
    "BACKBONES",
    "DATASETS",
    "HOOKS",
    "META_ARCHITECTURES",
    "ROI_HEADS",
    "STEPS",
    "TRANSFORMS",
    "CustomStep",
    "Evaluation",
    "ExtraHead",
    "Freezer",
    "Hook",
    "StepRecord",
    "Trainer",
    "loader_for",
]
