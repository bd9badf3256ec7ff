"""Test-time augmentation: detect in resized and mirrored views of an image, and merge them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.data.loading.views import TestViews, resized_size
from maskrcnn_benchmark.layers.rotated_overlap import rotated_nms
from maskrcnn_benchmark.modeling.detector.family import DetectionNetwork
from maskrcnn_benchmark.modeling.suppression import Suppressor
from maskrcnn_benchmark.structures.bounding_box import FLIP_LEFT_RIGHT, BoxList
from maskrcnn_benchmark.structures.box_batch import Rois
from maskrcnn_benchmark.structures.fields import (
    GOOD_SCORE,
    ROTATED,
    MaskEncoding,
    mask_encoding,
    note_suppressed,
    scores_before_suppression,
)
from maskrcnn_benchmark.structures.image_list import ImageList, to_image_list
from maskrcnn_benchmark.structures.rotated_boxes import RotatedBoxes


@dataclass(frozen=True)
class MultiViewDetector:
    """A `Predict` that suppresses together what a model finds in several views of each image.

    Images are given at their own size. The results have the first view's size.
    """

    model: Callable[[ImageList], list[BoxList]]
    views: TestViews

    def __call__(self, images: ImageList) -> list[BoxList]:
        """Detect in several views of each image, and merge the results into one list an image."""
        pairs = zip(images.tensors, images.image_sizes, strict=True)
        unpadded = [image[:, :height, :width] for image, (height, width) in pairs]
        if isinstance(self.model, DetectionNetwork) and self.model.offers_candidates():
            return [self._merge_candidates(self.model, image) for image in unpadded]
        return [self._merge_detections(image) for image in unpadded]

    def _views_of(self, image: Tensor) -> Iterator[tuple[ImageList, bool]]:
        """Yield each view of an image [C, H, W] as a batch of one, and whether it is mirrored."""
        for short, long, mirrored in self.views.views:
            width, height = resized_size(image.shape[2], image.shape[1], short, long)
            view = F.interpolate(
                image[None], (height, width), mode="bilinear", antialias=self.views.antialias
            )[0]
            if mirrored:
                view = view.flip(2)
            yield to_image_list([view], self.views.size_divisible), mirrored

    def _merge_candidates(self, model: DetectionNetwork, image: Tensor) -> BoxList:
        """Pool the candidate boxes of all views, and let the model finish them together.

        Masks and keypoints are then predicted once, from the first view.
        """
        candidates: list[tuple[Rois, bool]] = []
        for batch, mirrored in self._views_of(image):
            features = model.features(batch)
            if not candidates:
                first_features = features
            candidates.append((model.candidates(batch, features), mirrored))
        return model.finish(first_features, _concatenate_views(candidates))[0]

    def _merge_detections(self, image: Tensor) -> BoxList:
        """Suppress the finished detections of all views, for a model that is only called whole.

        Each detection keeps the fields that it got in its view.
        """
        results = [(self.model(batch)[0], mirrored) for batch, mirrored in self._views_of(image)]
        first = results[0][0]
        if first.has_field("keypoints"):  # Which points swap in a mirror is not the model's to say.
            results = [(found, mirrored) for found, mirrored in results if not mirrored]
        views = []
        for found, mirrored in results:
            fields = _unmirrored_fields(found, mirrored, first.size)
            views.append((replace(Rois.of([found]), fields=fields), mirrored))
        pooled = _concatenate_views(views)
        if first.has_field(ROTATED):
            merged = self._suppress_rotated(pooled, [found for found, _ in results])
        else:
            (merged,) = Suppressor(self.views.nms_threshold, self.views.limit)(pooled).boxlists()
        if first.has_field("keypoints"):
            keypoints_type = type(first.get_field("keypoints"))
            merged.add_field("keypoints", keypoints_type(merged.get_field("keypoints"), first.size))
        return merged

    def _suppress_rotated(self, pooled: Rois, by_view: Sequence[BoxList]) -> BoxList:
        """Suppress the `pooled` detections of all views by the overlap of their rotated boxes.

        The result counts as full as the fullest view, so that a limit that cut any view is noticed.
        """
        fields = pooled.fields
        scores = fields["scores"].float()
        kept = rotated_nms(fields[ROTATED], scores, fields["labels"], self.views.nms_threshold)
        (merged,) = Suppressor(0, self.views.limit)(replace(pooled, valid=kept)).boxlists()
        merged.add_field(ROTATED, RotatedBoxes(merged.get_field(ROTATED), merged.size))

        all_scores = map(scores_before_suppression, by_view)
        fullest = max((of_view[of_view >= GOOD_SCORE] for of_view in all_scores), key=len)
        good = int((merged.get_field("scores") >= GOOD_SCORE).sum())
        note_suppressed(merged, fullest.sort(descending=True).values[good:])
        return merged


def _unmirrored_fields(found: BoxList, mirrored: bool, size: Sequence[int]) -> dict[str, Tensor]:
    """Return the fields as tensors, as they would be in an unmirrored view of (width, height)."""
    fields = {name: v for name, v in found.extra_fields.items() if isinstance(v, Tensor)}
    if "mask" in fields:
        masks = fields["mask"]
        if mask_encoding(found) is MaskEncoding.IMAGE_BITMAP:
            masks = F.interpolate(masks.byte(), (size[1], size[0])).to(masks.dtype)
        fields["mask"] = masks.flip(3) if mirrored else masks
    if mirrored and "mask_logits" in fields:
        fields["mask_logits"] = fields["mask_logits"].flip(2)
    if found.has_field("keypoints"):
        fields["keypoints"] = found.get_field("keypoints").resize(size).keypoints
    if found.has_field(ROTATED):
        rotated = found.get_field(ROTATED).resize(size)
        fields[ROTATED] = (rotated.transpose(FLIP_LEFT_RIGHT) if mirrored else rotated).corners
    return fields


def _concatenate_views(views: Sequence[tuple[Rois, bool]]) -> Rois:
    """Concatenate the RoIs of one image's views, mirrored back and in the first view's pixels."""
    first = views[0][0]
    placed = []
    for rois, mirrored in views:
        boxes = rois.boxes.clone()
        if mirrored:
            boxes[:, 0::2] = rois.sizes[0, 1] - rois.pixels.extent - rois.boxes[:, 0::2].flip(1)
        placed.append(replace(rois, boxes=boxes * (first.sizes / rois.sizes).flip(1).repeat(1, 2)))
    return replace(
        first,
        boxes=torch.cat([rois.boxes for rois in placed]),
        valid=torch.cat([rois.valid for rois in placed]),
        images=torch.cat([rois.images for rois in placed]),
        ranks=torch.cat([rois.ranks for rois in placed]),
        fields={name: torch.cat([rois.fields[name] for rois in placed]) for name in first.fields},
    )
