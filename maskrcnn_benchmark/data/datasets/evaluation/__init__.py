"""The original's import path for `evaluate`."""

from maskrcnn_benchmark.evaluation.scoring import evaluate

__all__ = ["evaluate"]
