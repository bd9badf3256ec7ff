"""What scoring returns, and how it is shown and checked."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.logger import escaped

if TYPE_CHECKING:
    from pycocotools.cocoeval import COCOeval

Metrics = dict[str, dict[str, float]]
"""task -> metric -> fraction. A metric is -1 where there is no ground truth to compute it on.

A data set without objects also has the counts `FP` and `FP_per_image`, after the others.
"""

ExpectedResult = tuple[str, str, ArrayLike] | tuple[str, str, float, float]
"""A task, a metric, and its mean and deviation, as a pair or as two further items."""

PER_CLASS = "AP/"
"""The prefix of a metric that is one class's AP. The class's name follows."""
OWN_AP = "mAP"
"""The AP by the rules of VOC or Cityscapes. Names that start with "AP" are COCO's metrics."""
USUAL_THRESHOLD = 0.5
"""The score from which detections count where the labels suggest no other."""
_CLASSES_PER_LINE = 3

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scores:
    """What scoring one data set gives."""

    metrics: Metrics
    """The metrics of each task, with `AP/<name>` for each class that has ground truth."""
    original: Callable[[], object]
    """A function that builds the result of `evaluate`, which for COCO is slow."""


class COCOResults:
    """The headline metrics as `results[task][metric]`. This is what `coco_results.pth` holds."""

    METRICS: ClassVar[dict[str, list[str]]] = {
        "bbox": ["AP", "AP50", "AP75", "APs", "APm", "APl"],
        "segm": ["AP", "AP50", "AP75", "APs", "APm", "APl"],
        "box_proposal": [f"AR{size}@{n}" for n in (100, 1000) for size in ("", "s", "m", "l")],
        "keypoints": ["AP", "AP50", "AP75", "APm", "APl"],
        "obb": ["AP", "AP50", "AP75"],
    }

    def __init__(self, *iou_types: str) -> None:
        """Start every metric of each task at -1, and refuse an unknown task."""
        for task in iou_types:
            if task not in self.METRICS:
                raise InputError(f"Cannot score {task!r}. The tasks are {', '.join(self.METRICS)}.")
        self.results = OrderedDict(
            (task, OrderedDict.fromkeys(self.METRICS[task], -1.0)) for task in iou_types
        )

    def update(self, coco_eval: "COCOeval | None") -> None:
        """Take the figures of a summarised `COCOeval`. None changes nothing."""
        if coco_eval is not None:
            task = coco_eval.params.iouType
            stats = map(float, coco_eval.stats)
            self.results[task].update(zip(self.METRICS[task], stats, strict=False))

    def __repr__(self) -> str:
        return "\n" + "\n".join(format_metrics(*item) for item in self.results.items())


def main_score(
    results: Mapping[str, Metrics], preferred: str = "", by_mean: bool = False
) -> tuple[str, float]:
    """The name and value of the ranking metric: the first of the first data set's last task.

    Data sets and tasks without ground truth are passed over, and the value is -1 if all are such.
    A `preferred` metric comes before the others of its data set. With `by_mean`, the value is the
    mean of each data set's ranking metric.
    """
    if by_mean:
        of_each = (main_score({dataset: tasks}, preferred) for dataset, tasks in results.items())
        scores = {name: value for name, value in of_each if value >= 0}
        if scores:
            return " + ".join(scores), sum(scores.values()) / len(scores)
    headlines = []
    for dataset, tasks in results.items():
        order = [(task, preferred) for task in reversed(list(tasks)) if preferred in tasks[task]]
        order += [(task, next(iter(tasks[task]))) for task in reversed(list(tasks))]
        headlines += [(f"{dataset}/{task}/{name}", tasks[task][name]) for task, name in order]
    return next((pair for pair in headlines if pair[1] >= 0), headlines[0])


def top_accuracies(ranked: Sequence[Sequence[int]], labels: ArrayLike) -> dict[str, float]:
    """A classifier's top-1 and top-5 accuracy. `ranked` has each image's labels, best first."""
    hits = np.equal(ranked, np.reshape(labels, (-1, 1)))
    return {f"top{count}": float(hits[:, :count].any(1).mean()) for count in (1, 5)}


def format_metrics(title: str, metrics: Mapping[str, float]) -> str:
    """A table of one task's headline metrics, then its classes."""
    headline = {name: value for name, value in metrics.items() if not name.startswith(PER_CLASS)}
    classes = {
        escaped(n.removeprefix(PER_CLASS)): v for n, v in metrics.items() if n not in headline
    }
    lines = [
        f"Task: {title}",
        "".join(f"{name:>10}" for name in headline),
        "".join(f"{value:10.4f}" if value >= 0 else f"{'-':>10}" for value in headline.values()),
    ]
    width = max(map(len, classes), default=0)
    cells = [f"    {name:<{width}} {value:.4f}" for name, value in classes.items()]
    for start in range(0, len(cells), _CLASSES_PER_LINE):
        lines.append("".join(cells[start : start + _CLASSES_PER_LINE]))
    return "\n".join(lines)


def check_expected_results(
    metrics: Metrics, expected_results: Iterable[ExpectedResult], sigma_tol: float
) -> bool:
    """Log PASS or FAIL for each (task, metric, (mean, deviation)), and say whether all passed."""
    passed = True
    for task, metric, *spread in expected_results:
        mean, deviation = np.array(spread, np.float64).ravel()
        value = metrics.get(task, {}).get(metric, float("nan"))
        low, high = mean - sigma_tol * deviation, mean + sigma_tol * deviation
        inside = bool(low < value < high)
        logger.log(
            logging.INFO if inside else logging.ERROR,
            f"{'PASS' if inside else 'FAIL'}: {task} > {metric} is {value:.4f}; "
            f"TEST.EXPECTED_RESULTS allows {low:.4f} to {high:.4f}",
        )
        passed &= inside
    return passed
