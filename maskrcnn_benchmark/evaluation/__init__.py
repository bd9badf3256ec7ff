"""Score a model's detections against a data set."""

from maskrcnn_benchmark.evaluation import cityscapes, joined, voc  # noqa: F401  (they register)
from maskrcnn_benchmark.evaluation.detections import Detections, to_detections
from maskrcnn_benchmark.evaluation.results import COCOResults, Scores, check_expected_results
from maskrcnn_benchmark.evaluation.scoring import evaluate, score

__all__ = [
    "COCOResults",
    "Detections",
    "Scores",
    "check_expected_results",
    "evaluate",
    "score",
    "to_detections",
]
