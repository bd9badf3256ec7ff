"""One image's R detections, in the small form that is sent between ranks and scored."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from maskrcnn_benchmark.data.rle import compress
from maskrcnn_benchmark.layers.mask_encoding import encode_masks
from maskrcnn_benchmark.modeling.roi_heads.mask_head.inference import (
    pasted_probabilities,
    pastes_exactly,
)
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.fields import CUT, EXACT, ROTATED, MaskEncoding, mask_encoding


@dataclass(frozen=True, eq=False, slots=True)
class Detections:
    """An image's detections, with coordinates in its pixels before any resizing.

    A model gives float32. Keep numbers from a result file in float64: rounding them moves an IoU
    that lies exactly on a threshold to its other side.
    """

    boxes: NDArray[np.floating]  # [R, 4] x, y, width, height
    scores: NDArray[np.floating]  # [R]
    labels: NDArray[np.int64]  # [R] from 1
    masks: list[str] | None = None  # [R] COCO's compressed counts
    keypoints: NDArray[np.float32] | None = None  # [R, K, 3]
    is_cut: bool = False  # whether the image filled a limit of the model
    corners: NDArray[np.floating] | None = None  # [R, 4, 2] of the rotated boxes

    def __len__(self) -> int:
        return len(self.scores)


def to_detections(prediction: BoxList, size: tuple[int, int], masks: bool) -> Detections:
    """Map a model's output to the image's own `size` (width, height). Safe in any thread.

    With `masks`, the field `mask` is encoded. Proposals get their `objectness` and the label 1.
    """
    geometry = prediction.copy_with_fields(["keypoints", ROTATED], skip_missing=True)
    geometry = geometry.convert("xyxy").resize(size)
    scores = prediction.get_field("scores" if prediction.has_field("scores") else "objectness")
    labels = np.ones(len(prediction), np.int64)
    if prediction.has_field("labels"):
        labels[:] = prediction.get_field("labels").numpy(force=True)
    keypoints = None
    if geometry.has_field("keypoints"):
        keypoints = _floats(geometry.get_field("keypoints").keypoints)
        if prediction.has_field(EXACT):
            keypoints[..., :2] -= 0.5
    encoded: list[str] | None = None
    if masks and not len(prediction):
        encoded = []
    elif masks and prediction.has_field("mask"):
        encoded = _encode_masks_of(prediction, geometry.bbox, size)
    corners = None
    if geometry.has_field(ROTATED):
        corners = _floats(geometry.get_field(ROTATED).corners)
    return Detections(
        boxes=_floats(geometry.convert("xywh").bbox),
        scores=_floats(scores),
        labels=labels,
        masks=encoded,
        keypoints=keypoints,
        is_cut=prediction.has_field(CUT),
        corners=corners,
    )


def encode_bitmaps(bitmaps: Iterable[Tensor], size: tuple[int, int]) -> list[str]:
    """Compress whole-image masks [R, h, w], resized to `size` (width, height) one at a time."""
    shape = (size[1], size[0])
    encoded = []
    for bitmap in bitmaps:
        if bitmap.shape != shape:
            bitmap = F.interpolate(bitmap[None, None].float(), shape, mode="bilinear")[0, 0]
        encoded.append(compress((bitmap > 0.5).numpy(force=True)))
    return encoded


def _encode_masks_of(prediction: BoxList, boxes: Tensor, size: tuple[int, int]) -> list[str]:
    """Compress a prediction's masks at `size` (width, height), in which its `boxes` are given."""
    if prediction.has_field("mask_logits"):  # They span the image.
        logits = prediction.get_field("mask_logits").detach()[:, None, None]
        spread = (F.interpolate(one, size[::-1], mode="bilinear")[0, 0] > 0 for one in logits)
        return [compress(mask.numpy(force=True)) for mask in spread]
    masks = prediction.get_field("mask").detach()[:, 0]
    if mask_encoding(prediction) is not MaskEncoding.BOX_PROBABILITIES:
        return encode_bitmaps(map(pasted_probabilities, masks), size)
    return encode_masks(masks, boxes, *size, is_exact=pastes_exactly(prediction))


def _floats(tensor: Tensor) -> NDArray[np.float32]:
    """A float32 copy, so that an image's detections do not keep its whole batch alive."""
    return np.array(tensor.float().numpy(force=True))
