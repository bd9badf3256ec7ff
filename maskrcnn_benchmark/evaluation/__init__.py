"""Score a model's detections against a data set."""

from maskrcnn_benchmark.evaluation import cityscapes, joined, voc  # noqa: F401  (they register)
