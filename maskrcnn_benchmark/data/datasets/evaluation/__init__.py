"""The original's import path for `evaluate`."""

from maskrcnn_benchmark.evaluation import evaluate

__all__ = ["evaluate"]
