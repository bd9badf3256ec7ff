"""The original's import path of the checkpointers."""

from maskrcnn_benchmark.weights.checkpointer import Checkpointer, DetectronCheckpointer

__all__ = ["Checkpointer", "DetectronCheckpointer"]
