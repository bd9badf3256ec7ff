"""The fields that a model's detections may have. One image's detections are a `BoxList`.

Shapes: R detections, M cells a side of a mask's grid, H x W the `BoxList`'s image, K keypoints,
D features. "float" is float32, unless a model runs in half precision. A user's head may add
fields of its own. Result files store these names, so none can change.
"""

import enum

import torch
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.structures.bounding_box import BoxList

SCORES = "scores"
"""float [R]: the model's confidence in each detection's class, from 0 to 1."""

LABELS = "labels"
"""int64 [R]: each detection's class, counted from 1. Label 0 is the background."""

OBJECTNESS = "objectness"
"""float [R]: the confidence that a proposal is an object of any class, from 0 to 1.
Proposals have it in place of `scores` and `labels`."""

MASK = "mask"
"""[R, 1, M, M] or [R, 1, H, W]: each detection's mask, in one of the `MaskEncoding`s.
Ground truth has another field, `masks`, which is a `SegmentationMask`."""

REFINED = "refined"
"""bool [R], all true: each `mask` is a fine grid that spans its box, even where the image happens
to have that grid's shape."""

MASK_LOGITS = "mask_logits"
"""float [R, h, w]: each detection's mask as logits on a coarse grid that spans the whole image.
Stretched over the image, the mask is where they are above 0. They come with `mask`, and scoring
prefers them to it."""

KEYPOINTS = "keypoints"
"""A `Keypoints` of float32 [R, K, 3]: x and y in the image's pixels, and a visibility of 1.
Its own field `logits`, float [R, K], is the model's confidence in each point."""

ROTATED = "obb"
"""A `RotatedBoxes` of float32 [R, 4, 2]: the corners of each detection's rotated box, in order."""

SUPPRESSED = "suppressed"
"""float32 [R, 2], all rows equal: how many good detections rotated NMS removed, and the lowest of
their scores. They had taken up room under the model's limit, which comes before that NMS."""

FEATURES = "features"
"""float32 [R, D]: a vector that describes each detection. It is added only on request."""

QUERY_FEATURES = "query_features"
"""float32 [R, D]: in a query-based detector, the decoder's last state of each detection's query."""

EXACT = "exact"
"""bool [R], all true: the detections follow detectron2's conventions. A mask's grid spans just its
box, and a keypoint lies half a pixel beyond the place that COCO's files would give it."""

WIDENED = "widened"
"""bool [R], all true: the boxes are continuous, but the masks are pasted by the original's rule,
which makes them about a pixel wider. torchvision pastes its own models' masks so."""

CUT = "cut"
"""float32 [R], all equal: the highest score that an object which was left out may have had.
Detections have this field only if they filled a limit of their model."""

GOOD_SCORE = 0.2
"""The score of a good detection. With lower ones, models fill their limit in any image."""


class MaskEncoding(enum.Enum):
    """The forms that the field `mask` takes."""

    BOX_PROBABILITIES = enum.auto()
    """float [R, 1, M, M]: probabilities on a grid that spans each box. Mask heads give this."""

    IMAGE_PROBABILITIES = enum.auto()
    """float [R, 1, H, W]: probabilities of the image's pixels."""

    IMAGE_BITMAP = enum.auto()
    """bool or uint8 [R, 1, H, W]: masks pasted into the image, as `Masker` gives them.
    Bytes are either 0 and 1, or a soft mask in which 255 is a probability of 1."""


def mask_encoding(detections: BoxList) -> MaskEncoding:
    """Tell from its dtype and shape how the detections' field `mask` is encoded."""
    masks = detections.get_field(MASK)
    if not masks.is_floating_point():
        return MaskEncoding.IMAGE_BITMAP
    width, height = detections.size
    if masks.shape[2:] == (height, width) and not detections.has_field(REFINED):
        return MaskEncoding.IMAGE_PROBABILITIES
    return MaskEncoding.BOX_PROBABILITIES


def note_suppressed(detections: BoxList, scores: Tensor) -> None:
    """Give the detections the field `suppressed`, from the `scores` of those that were removed."""
    is_good = scores >= GOOD_SCORE
    lowest = F.pad(torch.where(is_good, scores.float(), 1.0), (0, 1), value=1.0).amin(0)
    summary = torch.stack([is_good.float().sum(0), lowest])
    zeros = torch.zeros_like(detections.get_field(SCORES), dtype=torch.float32)
    detections.add_field(SUPPRESSED, zeros[:, None] + summary)


def scores_before_suppression(detections: BoxList) -> Tensor:
    """The detections' scores, and the lowest one of the field `suppressed` as often as it says."""
    scores = detections.get_field(SCORES).float()
    if not detections.has_field(SUPPRESSED) or len(detections) == 0:
        return scores
    count, lowest = detections.get_field(SUPPRESSED)[0].tolist()
    return torch.cat([scores, scores.new_full((round(count),), lowest)])


def cut_score_of(detections: BoxList) -> float:
    """The value of the detections' field `cut`, or 0 if they filled no limit of their model."""
    if detections.has_field(CUT) and len(detections) > 0:
        return float(detections.get_field(CUT)[0])
    return 0.0
