"""The original's import path for `COCOResults`, which its `coco_results.pth` files name too."""

from maskrcnn_benchmark.evaluation.results import COCOResults

__all__ = ["COCOResults"]
