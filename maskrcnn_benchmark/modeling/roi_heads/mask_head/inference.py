"""The original's import path of `Masker`."""

from maskrcnn_benchmark.structures.masker import Masker

__all__ = ["Masker"]
