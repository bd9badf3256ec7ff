"""Test-time augmentation: what is found in several views of an image is suppressed together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.data.loading.views import TestViews, resized_size
from maskrcnn_benchmark.modeling.detector.network import DetectionNetwork
from maskrcnn_benchmark.modeling.suppression import Suppressor
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import Rois
from maskrcnn_benchmark.structures.image_list import ImageList, to_image_list


@dataclass(frozen=True)
class InViews:
    """A `Predict` for images at their own size. Its results have the first view's size."""

    model: Any
    views: TestViews

    def __call__(self, images: ImageList) -> list[BoxList]:
        has_seam = isinstance(self.model, DetectionNetwork) and self.model.offers_candidates()
        merge = self._merge_candidates if has_seam else self._merge_detections
        pairs = zip(images.tensors, images.image_sizes, strict=True)
        return [merge(image[:, :height, :width]) for image, (height, width) in pairs]

    def _shown(self, image: Tensor) -> Iterator[tuple[ImageList, bool]]:
        """Each view as a batch, and whether it is mirrored."""
        for short, long, mirrored in self.views.views:
            size = resized_size(image.shape[2], image.shape[1], short, long)
            view = F.interpolate(image[None], size[::-1], mode="bilinear", antialias=True)[0]
            view = view.flip(2) if mirrored else view
            yield to_image_list([view], self.views.size_divisible), mirrored

    def _merge_candidates(self, image: Tensor) -> BoxList:
        """Masks and keypoints are then predicted once, from the first view."""
        found: list[tuple[Rois, bool]] = []
        for batch, mirrored in self._shown(image):
            features = self.model.features(batch)
            if not found:
                first_features = features
            found.append((self.model.candidates(batch, features), mirrored))
        return self.model.finish(first_features, _joined(found))[0]

    def _merge_detections(self, image: Tensor) -> BoxList:
        """For a model that can only be called whole. Each detection keeps its view's fields."""
        results = [(self.model(batch)[0], mirrored) for batch, mirrored in self._shown(image)]
        first = results[0][0]
        if first.has_field("keypoints"):  # Which points swap in a mirror is not the model's to say.
            results = [(found, mirrored) for found, mirrored in results if not mirrored]
        views = []
        for found, mirrored in results:
            fields = _tensor_fields(found, mirrored, first.size)
            views.append((replace(Rois.of([found]), fields=fields), mirrored))
        merged = Suppressor(self.views.nms_threshold, self.views.limit)(_joined(views)).boxlists()[
            0
        ]
        if first.has_field("keypoints"):
            points = type(first.get_field("keypoints"))(merged.get_field("keypoints"), first.size)
            merged.add_field("keypoints", points)
        return merged


def _tensor_fields(found: BoxList, mirrored: bool, size: Sequence[int]) -> dict[str, Tensor]:
    """The fields as they would be in an upright view of this (width, height)."""
    fields = {name: v for name, v in found.extra_fields.items() if isinstance(v, Tensor)}
    if (masks := fields.get("mask")) is not None:
        if not masks.is_floating_point():  # They are pasted into the image.
            masks = F.interpolate(masks.byte(), (size[1], size[0])).to(masks.dtype)
        fields["mask"] = masks.flip(3) if mirrored else masks
    if found.has_field("keypoints"):
        fields["keypoints"] = found.get_field("keypoints").resize(size).keypoints
    return fields


def _joined(views: Sequence[tuple[Rois, bool]]) -> Rois:
    """The RoIs of all views of one image, mirrored back and in the first view's pixels."""
    first, placed = views[0][0], []
    for rois, mirrored in views:
        boxes = rois.boxes.clone()
        if mirrored:
            boxes[:, 0::2] = rois.sizes[0, 1] - rois.pixels.extent - rois.boxes[:, 0::2].flip(1)
        placed.append(replace(rois, boxes=boxes * (first.sizes / rois.sizes).flip(1).repeat(1, 2)))
    columns = ("boxes", "valid", "images", "ranks")
    joined: Any = {name: torch.cat([getattr(rois, name) for rois in placed]) for name in columns}
    fields = {name: torch.cat([rois.fields[name] for rois in placed]) for name in first.fields}
    return replace(first, **joined, fields=fields)
