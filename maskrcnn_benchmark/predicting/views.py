"""Test-time augmentation: the candidates of several views are suppressed together."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.data.loading.views import TestViews, resized_size
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import Rois
from maskrcnn_benchmark.structures.image_list import ImageList, to_image_list


def detect_in_views(model: Any, views: TestViews, images: ImageList) -> list[BoxList]:
    """`images` have their own sizes. Boxes, masks and keypoints are those of the first view."""
    pairs = zip(images.tensors, images.image_sizes, strict=True)
    return [_merge(model, views, image[:, :height, :width]) for image, (height, width) in pairs]


def _merge(model: Any, views: TestViews, image: Tensor) -> BoxList:
    found: list[Rois] = []
    for short, long, mirrored in views.views:
        size = resized_size(image.shape[2], image.shape[1], short, long)
        view = F.interpolate(image[None], size[::-1], mode="bilinear", antialias=True)[0]
        batch = to_image_list([view.flip(2) if mirrored else view], views.size_divisible)
        features = model.features(batch)
        if model.roi_heads:
            rois = model.roi_heads.box.candidates(features, Rois.of(model.rpn(batch, features)[0]))
        else:
            rois = model.rpn.candidates(batch, features)
        if not found:
            first, first_features = rois, features
        boxes = rois.boxes.clone()
        if mirrored:
            boxes[:, 0::2] = size[0] - rois.pixels.extent - rois.boxes[:, 0::2].flip(1)
        found.append(replace(rois, boxes=boxes * (first.sizes / rois.sizes).flip(1).repeat(1, 2)))

    columns = ("boxes", "valid", "images", "ranks")
    joined: Any = {name: torch.cat([getattr(rois, name) for rois in found]) for name in columns}
    fields = {name: torch.cat([rois.fields[name] for rois in found]) for name in first.fields}
    merged = replace(first, **joined, fields=fields)
    if not model.roi_heads:
        return model.rpn.rules.suppressor(merged).boxlists()[0]
    return model.finish(first_features, merged)[0]
