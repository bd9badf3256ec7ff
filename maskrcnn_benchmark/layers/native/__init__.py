"""Loading and launching the kernels of `csrc/`, and falling back when they cannot run."""

from maskrcnn_benchmark.layers.native.kernel import Kernel, fallback_causes, operator_status
from maskrcnn_benchmark.layers.native.launch import TYPE_SUFFIXES, ceil_div, launch

__all__ = ["TYPE_SUFFIXES", "Kernel", "ceil_div", "fallback_causes", "launch", "operator_status"]
