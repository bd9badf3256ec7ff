"""The public path of `train`."""

from maskrcnn_benchmark.runs.train import train

__all__ = ["train"]
