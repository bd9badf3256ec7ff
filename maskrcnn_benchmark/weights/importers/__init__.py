"""Other projects' weights. Each module registers how to recognise and translate one source's."""

from maskrcnn_benchmark.weights.importers import (  # noqa: F401
    detectron,
    detectron2,
    hub,
    imagenet,
    original,
    torchvision,
)
