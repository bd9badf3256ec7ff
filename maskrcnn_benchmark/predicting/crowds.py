"""Detect again, with higher limits, in an image whose objects have filled a model's limits."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch

from maskrcnn_benchmark.config.limits import CANDIDATES, DETECTIONS
from maskrcnn_benchmark.layers.rotated_overlap import polygon_areas
from maskrcnn_benchmark.modeling.detector.limits import Limits
from maskrcnn_benchmark.modeling.suppression import raising_limits
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.fields import CUT, GOOD_SCORE, ROTATED, scores_before_suppression
from maskrcnn_benchmark.structures.image_list import ImageBatch, slice_images

_LIMIT_FACTORS = (4, 16, 64)
"""The limits of each further try, as multiples of the model's own."""
_MOST_COVERAGE = 2
"""Real objects' boxes, weighted by their scores, cover an image fewer times than this."""
_SURE_SCORE = 0.8
"""From this median score on, detections count as real however much they overlap."""
_MOST_COPIES = 8
"""A trained model gives an object fewer good boxes than this before rotated NMS."""


@dataclass(frozen=True)
class RetryWithHigherLimits:
    """A `Predict` that calls another again, with higher limits, on each image that fills them.

    A result that a limit has still cut gets the field CUT.
    """

    predict: Callable[[ImageBatch], list[BoxList]]
    limits: Limits

    def __call__(self, images: ImageBatch) -> list[BoxList]:
        """Detect in the images, and again with higher limits in each one that reached a limit."""
        results = self.predict(images)
        return [self._retry_if_full(found, images, row) for row, found in enumerate(results)]

    def _retry_if_full(self, found: BoxList, images: ImageBatch, row: int) -> BoxList:
        """Return the final detections of image `row`, whose first try gave `found`."""
        if not found.has_field("scores"):  # Proposals are scored at their limit.
            return found
        limits = self.limits
        growing = self.limits.growing
        for factor in _LIMIT_FACTORS:
            reached = limits.reached(found)
            # More candidates are of no use if the detections are full and must stay so.
            is_stuck = DETECTIONS in reached and DETECTIONS not in growing
            if is_stuck or reached.isdisjoint(growing) or not _looks_like_objects(found):
                break
            detections = factor if DETECTIONS in growing else 1
            candidates = factor if CANDIDATES in growing else 1
            limits = self.limits.times(detections, candidates)
            with raising_limits(detections, candidates):
                (found,) = self.predict(cast(ImageBatch, slice_images(images, slice(row, row + 1))))
        if cut_score := limits.cut_score(found):
            scores = found.get_field("scores")
            found.add_field(CUT, torch.full_like(scores, cut_score, dtype=torch.float32))
        return found


def _looks_like_objects(found: BoxList) -> bool:
    """Whether the detections look like real objects, as opposed to an untrained model's noise.

    An untrained model fills any limit too, but with unsure boxes that lie over each other. Those
    that rotated NMS has removed count too, or what is left of any pile would look real.
    """
    scores = found.get_field("scores").float()
    good = int((scores >= GOOD_SCORE).sum())
    copies = int((scores_before_suppression(found) >= GOOD_SCORE).sum()) / max(good, 1)
    if copies > _MOST_COPIES:
        return False
    areas = found.area()
    if found.has_field(ROTATED):  # The upright boxes of real neighbours on a diagonal overlap.
        areas = polygon_areas(found.get_field(ROTATED).corners)
    coverage = copies * (areas * scores).sum() / math.prod(found.size)
    return bool(coverage < _MOST_COVERAGE or scores.median() >= _SURE_SCORE)
