"""Look again, with higher limits, at an image whose objects have filled a model's limits."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch

from maskrcnn_benchmark.config.limits import CANDIDATES, DETECTIONS
from maskrcnn_benchmark.modeling.detector.limits import Limits
from maskrcnn_benchmark.modeling.suppression import raising_limits
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.fields import CUT
from maskrcnn_benchmark.structures.image_list import ImageBatch, slice_images

_FACTORS = (4, 16, 64)
"""The limits of each further look, as multiples of the model's own."""
_MOST_COVERED, _SURE = 2, 0.8


@dataclass(frozen=True)
class LookingAgain:
    """A `Predict` around another. A result that a limit has still cut gets the field CUT."""

    predict: Callable[[ImageBatch], list[BoxList]]
    limits: Limits

    def __call__(self, images: ImageBatch) -> list[BoxList]:
        results = self.predict(images)
        return [self._complete(found, images, row) for row, found in enumerate(results)]

    def _complete(self, found: BoxList, images: ImageBatch, row: int) -> BoxList:
        if not found.has_field("scores"):  # Proposals are scored at their limit.
            return found
        limits, growing = self.limits, self.limits.growing
        for factor in _FACTORS:
            reached = limits.reached(found.get_field("scores"))
            # More candidates are of no use if the detections are full and must stay so.
            is_stuck = DETECTIONS in reached and DETECTIONS not in growing
            if is_stuck or reached.isdisjoint(growing) or not _looks_like_objects(found):
                break
            detections = factor if DETECTIONS in growing else 1
            candidates = factor if CANDIDATES in growing else 1
            limits = self.limits.times(detections, candidates)
            with raising_limits(detections, candidates):
                (found,) = self.predict(cast(ImageBatch, slice_images(images, slice(row, row + 1))))
        scores = found.get_field("scores")
        if cut_score := limits.cut_score(scores):
            found.add_field(CUT, torch.full_like(scores, cut_score, dtype=torch.float32))
        return found


def _looks_like_objects(found: BoxList) -> bool:
    """An untrained model fills any limit, but with unsure boxes that lie over each other."""
    scores = found.get_field("scores").float()
    covered = (found.area() * scores).sum() / math.prod(found.size)
    return bool(covered < _MOST_COVERED or scores.median() >= _SURE)
