"""How many objects a model can find in one image, and whether a result has reached that."""

from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Self

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.limits import CANDIDATES, DETECTIONS, limits_set_by
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.fields import GOOD_SCORE, SCORES, scores_before_suppression

_CANDIDATES_FOR_EACH = 8
"""Candidates crowd around the clearest objects, so with fewer than this for each, some get none."""
_LEAST_CANDIDATES_FOR_EACH = 4
"""With fewer than this, a result whose limit cannot grow counts as cut."""
_FULL_QUERIES = 0.8
_GOOD_QUERY = 0.3
"""A query detector is out of room if this share of its queries has this score."""


@dataclass(frozen=True)
class Limits:
    """A model's limits for one image or tile. 0 is no limit."""

    detections: int = 0
    candidates: int = 0
    """The proposals, or other candidates, among which the detections are chosen."""
    queries: int = 0
    """The most objects that the architecture has room for."""
    detections_key: str = ""
    candidates_key: str = ""
    """The config keys that set the first two."""
    growing: tuple[str, ...] = ()
    """The limits in TEST.GROWING_LIMITS that apply to this model."""
    is_exported: bool = False

    @classmethod
    def of(cls, cfg: Config) -> Self:
        """The limits of the model that `cfg` describes."""
        outputs = describe(cfg)
        candidates = {key: attrgetter(key)(cfg) for key in outputs.candidates_keys}
        tightest = min(candidates, key=candidates.__getitem__, default="")
        growing = tuple(cfg.TEST.GROWING_LIMITS)
        if not limits_set_by([outputs.limit_key]):  # Such as a Hub detector's, which stays as set.
            growing = tuple(limit for limit in growing if limit != DETECTIONS)
        return cls(
            detections=max(attrgetter(outputs.limit_key)(cfg), 0),
            candidates=candidates.get(tightest, outputs.candidates),
            detections_key=outputs.limit_key,
            candidates_key=tightest,
            growing=growing,
        )

    def times(self, detections: int, candidates: int) -> Self:
        """These limits, with those on detections and on candidates multiplied by the factors."""
        return replace(
            self, detections=self.detections * detections, candidates=self.candidates * candidates
        )

    def reached(self, found: BoxList) -> set[str]:
        """The limits that an image's detections have filled with good ones."""
        good = int((found.get_field(SCORES) >= GOOD_SCORE).sum())
        reached = set()
        if 0 < self.detections <= (scores_before_suppression(found) >= GOOD_SCORE).sum():
            reached.add(DETECTIONS)
        if 0 < self.candidates <= good * _CANDIDATES_FOR_EACH:
            reached.add(CANDIDATES)
        return reached

    def cut_score(self, found: BoxList) -> float:
        """The highest score that an object may have had that a limit left out. 0 if none was."""
        good = int((found.get_field(SCORES) >= GOOD_SCORE).sum())
        if 0 < self.candidates <= good * _LEAST_CANDIDATES_FOR_EACH:
            return 1.0
        scores = scores_before_suppression(found)
        if self.queries > 0 and (scores >= _GOOD_QUERY).sum() >= self.queries * _FULL_QUERIES:
            return 1.0
        return float(scores.min()) if DETECTIONS in self.reached(found) else 0.0

    def remedy(self) -> str:
        """What a user can do about a result that was cut."""
        tiles = "tiles (--tiles, or a larger TEST.TILE_SCALE)"
        keys = " and ".join(filter(None, (self.detections_key, self.candidates_key)))
        if self.queries and not 0 < self.detections < self.queries:
            return f"This model has room for {self.queries} objects, so use {tiles} or an R-CNN."
        if not self.is_exported:
            return f"Raise {keys}, or use {tiles}."
        return (
            f"An exported file's limits are fixed. Use the model's checkpoint or {tiles}, or "
            f"export it again with a higher {keys or 'limit'}."
        )
