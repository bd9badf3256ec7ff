"""Bring a batch's detections from a GPU in one copy. Each copy waits for the device."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.keypoint import Keypoints
from maskrcnn_benchmark.structures.rotated_boxes import RotatedBoxes


def to_host(results: list[BoxList]) -> list[BoxList]:
    """Return the detections on the CPU. Each tensor has memory of its own."""
    tensors = [tensor for found in results for tensor in _tensors_of(found)]
    parts = [tensor.contiguous().flatten().view(torch.uint8) for tensor in tensors]
    copied = torch.cat(parts).cpu().split([len(part) for part in parts])
    on_host = {
        id(tensor): part.clone().view(tensor.dtype).view(tensor.shape)
        for tensor, part in zip(tensors, copied, strict=True)
    }
    # `deepcopy` takes these for tensors that it has copied already. A user's field moves itself.
    return [copy.deepcopy(found, on_host).to("cpu") for found in results]


def _tensors_of(value: object) -> Iterator[Tensor]:
    """Yield the tensors of detections, of their keypoints and of their rotated boxes."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, BoxList | Keypoints | RotatedBoxes):
        for part in (*vars(value).values(), *getattr(value, "extra_fields", {}).values()):
            yield from _tensors_of(part)
