"""All that a module in IMPORTS needs to add to the trainer."""

from maskrcnn_benchmark.data.catalog import DATASETS
from maskrcnn_benchmark.data.transforms.transforms import TRANSFORMS
from maskrcnn_benchmark.engine.hooks.freezing import Freezer
from maskrcnn_benchmark.engine.loop import Evaluation, Hook, StepRecord, Trainer
from maskrcnn_benchmark.engine.other_data import loader_for
from maskrcnn_benchmark.engine.registry import HOOKS, STEPS
from maskrcnn_benchmark.engine.steps.custom import CustomStep
from maskrcnn_benchmark.modeling.registry import BACKBONES, META_ARCHITECTURES, ROI_HEADS
from maskrcnn_benchmark.modeling.roi_heads.head import ExtraHead

__all__ = [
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
