"""Operations on whole `BoxList`s. Each keeps its input's type and pixel convention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from maskrcnn_benchmark.layers.nms import nms
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import box_iou


def boxlist_nms(
    boxlist: BoxList, nms_thresh: float, max_proposals: int = -1, score_field: str = "scores"
) -> BoxList:
    """The survivors of non-maximum suppression, in their input order.

    A positive `max_proposals` keeps that many of the best. A threshold of zero or less turns
    the whole operation off.
    """
    if nms_thresh <= 0:
        return boxlist
    scores = boxlist.get_field(score_field)
    keep = nms(boxlist.convert("xyxy").bbox, scores, nms_thresh, extent=boxlist.pixels.extent)
    if max_proposals > 0:
        best = scores[keep].argsort(descending=True, stable=True)[:max_proposals]
        keep = keep[best.sort().values]
    return boxlist[keep]


def remove_small_boxes(boxlist: BoxList, min_size: float) -> BoxList:
    """The boxes whose width and height are both at least `min_size`."""
    return boxlist[(boxlist.convert("xywh").bbox[:, 2:] >= min_size).all(1)]


def boxlist_iou(boxlist1: BoxList, boxlist2: BoxList) -> Tensor:
    """Intersection over union of N boxes with M boxes, [N, M]. Two empty boxes have 0."""
    _check_same_frame(boxlist1, boxlist2)
    first, second = boxlist1.convert("xyxy"), boxlist2.convert("xyxy")
    return box_iou(first.bbox[:, None], second.bbox, first.pixels)


def cat_boxlist(bboxes: Sequence[BoxList]) -> BoxList:
    """Join lists of one image that have the same mode and the same tensor fields."""
    first = bboxes[0]
    for other in bboxes[1:]:
        _check_same_frame(first, other)
        if other.mode != first.mode or set(other.fields()) != set(first.fields()):
            raise ValueError(
                f"Cannot join {first.mode} boxes that have the fields {first.fields()} "
                f"with {other.mode} boxes that have {other.fields()}."
            )
    joined = type(first)(torch.cat([boxes.bbox for boxes in bboxes]), first.size, first.mode)
    for name in first.fields():
        values = [boxes.get_field(name) for boxes in bboxes]
        joined.add_field(name, values[0] if len(values) == 1 else torch.cat(values))
    return joined


def _check_same_frame(first: BoxList, second: BoxList) -> None:
    """Raise RuntimeError unless both lists have the same image size and pixel convention."""
    if tuple(first.size) != tuple(second.size) or first.pixels is not second.pixels:
        # RuntimeError is what code written for the original catches.
        raise RuntimeError(
            f"Boxes must share an image size and a pixel convention, unlike {first} and {second}."
        )
