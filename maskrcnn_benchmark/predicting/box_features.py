"""One vector for each detection, pooled at its final box."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.modeling.poolers import Pooler
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import Rois


@contextmanager
def recording_maps(model: Any) -> Iterator[list[Tensor]]:
    """Yields a list that gets the backbone's maps from its first pass in this thread."""
    maps: list[Tensor] = []
    thread = threading.get_ident()

    def record(module: Any, inputs: Any, output: Sequence[Tensor]) -> None:
        if not maps and threading.get_ident() == thread:
            maps.extend(output)

    with model.backbone.register_forward_hook(record):
        yield maps


def box_features(cfg: Config, model: Any, maps: Sequence[Tensor], found: BoxList) -> Tensor:
    """[R, D]: what the box head classifies. Without one, the mean of the maps over the box."""
    rois, options = Rois.of([found]), cfg.MODEL
    if model.roi_heads:
        x = model.roi_heads.box.extract(maps, rois)
    else:
        dense = options.RETINANET_ON
        strides = options.RETINANET.ANCHOR_STRIDES if dense else options.RPN.ANCHOR_STRIDE
        pooler = Pooler(7, [1 / stride for stride in strides], 2)
        pooler.aligned = True
        x = pooler(maps, rois)
    return x.float().mean((2, 3)) if x.dim() == 4 else x.float()
