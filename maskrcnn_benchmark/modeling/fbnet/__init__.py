"""FBNet: a backbone and heads of mobile blocks, laid out by one table."""

from maskrcnn_benchmark.modeling.fbnet import networks  # noqa: F401
