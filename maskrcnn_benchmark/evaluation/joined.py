"""Scoring of several data sets that one loader serves."""

import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from torch.utils.data import ConcatDataset

from maskrcnn_benchmark.config.limits import COCO_LIMIT
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.results import Metrics, Scores
from maskrcnn_benchmark.evaluation.scoring import check_count, score


@score.register(ConcatDataset)
def score_joined(
    dataset: ConcatDataset[object],
    detections: Sequence[Detections],
    iou_types: Sequence[str],
    output_folder: str | os.PathLike[str] | None = None,
    scorer: str = "hotcoco",
    max_detections: int = COCO_LIMIT,
    may_count_all: bool = False,
) -> Scores:
    """Score each part by its own rules, into the subfolder 0, 1, and so on.

    A metric is the mean over the parts that have it. `evaluate` gives a list of their results.
    """
    check_count(dataset, detections)
    parts = []
    for number, (start, end) in enumerate(pairwise([0, *dataset.cumulative_sizes])):
        folder = Path(output_folder, str(number)) if output_folder else None
        part = dataset.datasets[number]
        found = detections[start:end]
        parts.append(score(part, found, iou_types, folder, scorer, max_detections, may_count_all))

    values: dict[tuple[str, str], list[float]] = {}
    for scores in parts:
        for task, figures in scores.metrics.items():
            for name, value in figures.items():
                known = values.setdefault((task, name), [])
                if value >= 0:
                    known.append(value)
    metrics: Metrics = {}
    for (task, name), known in values.items():
        metrics.setdefault(task, {})[name] = fmean(known) if known else -1.0
    return Scores(metrics, lambda: [scores.original() for scores in parts])
