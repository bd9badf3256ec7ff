"""Tell whether a run has learned nothing, and what is likely to be the cause."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import msgspec
import numpy as np

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.loading.views import augmentation
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.evaluation.results import Metrics
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.modeling.detector.family import CLASSIFICATION

_NEAR_ZERO = 0.02
_NEAR_CHANCE = 1.2
"""A classifier guesses if its accuracy is less than this many times that of chance."""
_LEAST_STEPS = 200
_LEAST_IMAGES = 10
_LEAST_PIXELS = 8
_STEPS_TO_FALL = 100
"""At a sound rate, the loss has fallen by then."""
_MOST_NAMED = 3
_LOSS_PARTS = 4
"""The loss is averaged over this many parts of the run."""
_DIVERGED, _FLAT = 1.5, 0.9
"""The last part's loss, as a multiple of the lowest part's and of the first's."""


@dataclass(frozen=True)
class Diagnosis:
    """The sign that a run has learned nothing, and its possible causes, in words for the user."""

    symptom: str
    causes: list[str]
    """The causes with their remedies, the likeliest first."""


@dataclass(frozen=True)
class Outcome:
    """What is known of a run that has ended."""

    cfg: Config
    steps: int
    results: Mapping[str, Metrics]
    """The scores of the model that the run hands back, by data set."""
    losses: Sequence[float]
    tables: Sequence[AnnotationTable]
    """The annotation tables of the training data."""
    mask_files: Mapping[str, Path]
    """Each data set's `segm.json`, which need not exist."""


def diagnose(run: Outcome) -> Diagnosis | None:
    """Explain why a run has learned nothing, or return None if it seems to have learned.

    It has learned nothing if a score is near 0, or if there is no score and the loss never fell.
    """
    symptom = " ".join(list(_low_scores(run))[:_MOST_NAMED])
    trend = _loss_trend(run.losses)
    if not run.results and trend in ("diverged", "flat"):
        symptom = "The training loss did not fall, and there is no validation data to tell more."
    if not symptom:
        return None
    causes = list(_causes(run, trend)) or [
        "The labels may not fit the images, or the scored images may be unlike the training ones. "
        "Look at the training samples and the mistakes in the report."
    ]
    return Diagnosis(symptom, causes)


def _low_scores(run: Outcome) -> Iterator[str]:
    """Yield a sentence for each task whose main score is near 0, or near chance.

    A task without ground truth has a negative score, and is passed over.
    """
    for name, tasks in run.results.items():
        for task, metrics in tasks.items():
            metric, value = next(iter(metrics.items()), ("", -1.0))
            score = f"{task} {metric} on {name} is {value:.3f}"
            if task == CLASSIFICATION:
                classes = describe(run.cfg).class_count(run.cfg) or 1
                if classes > 1 and value < _NEAR_CHANCE / classes:
                    yield f"The {score}, which guessing gives too."
            elif "AP" in metric or "AR" in metric:
                if not 0 <= value < _NEAR_ZERO:
                    continue
                if task == "segm" and _are_all_empty(run.mask_files.get(name)):
                    yield f"All masks on {name} are empty."
                else:
                    yield f"The {score}."


class _Mask(msgspec.Struct):
    """The part of a COCO run-length mask that tells whether it is empty."""

    counts: str


class _Detection(msgspec.Struct):
    """The part of a record in `segm.json` that holds its mask."""

    segmentation: _Mask


def _are_all_empty(file: Path | None) -> bool:
    """Whether this `segm.json` has detections, and none of their masks has a pixel."""
    if file is None:
        return False
    try:
        detections = msgspec.json.decode(file.read_bytes(), type=list[_Detection])
    except (OSError, msgspec.DecodeError):
        return False
    masks = (rle.decompress([one.segmentation.counts])[0] for one in detections)
    return bool(detections) and not any(runs is not None and runs[1::2].any() for runs in masks)


def _loss_trend(losses: Sequence[float]) -> str:
    """How the loss went: "diverged", "flat" or "fell". Empty if too few losses were logged."""
    if len(losses) < _LOSS_PARTS:
        return ""
    means = [fmean(part) for part in np.array_split(np.array(losses), _LOSS_PARTS)]
    if means[-1] > _DIVERGED * min(means):
        return "diverged"
    return "flat" if means[-1] > _FLAT * means[0] else "fell"


def _causes(run: Outcome, trend: str) -> Iterator[str]:
    """Yield the possible reasons why the run has learned nothing, the likeliest first."""
    cfg = run.cfg
    is_short = run.steps < _LEAST_STEPS or run.steps <= cfg.SOLVER.WARMUP_ITERS
    if trend == "diverged":
        yield f"The loss rose again. Lower SOLVER.BASE_LR from {cfg.SOLVER.BASE_LR:g}."
    side = _object_side(cfg, run.tables) if run.tables else 0.0
    if 0 < side < _LEAST_PIXELS:
        yield (
            f"The model sees the median object only {side:.1f} pixels wide. Raise "
            "INPUT.MIN_SIZE_TRAIN and INPUT.MIN_SIZE_TEST, or INPUT.TILE_SCALE for large images."
        )
    if trend == "flat" and run.steps >= _STEPS_TO_FALL:
        yield (
            f"The loss hardly fell. SOLVER.BASE_LR {cfg.SOLVER.BASE_LR:g} may be far too low or "
            "too high, or too many layers may be frozen."
        )
    if is_short:
        if cfg.SOLVER.MAX_EPOCHS:
            limit = "SOLVER.MAX_EPOCHS"
        elif cfg.SOLVER.MAX_MINUTES:
            limit = "SOLVER.MAX_MINUTES"
        else:
            limit = "SOLVER.MAX_ITER"
        yield f"The run took only {run.steps} step(s). Raise {limit}."
    images = sum(np.count_nonzero(np.diff(table.object_starts)) for table in run.tables)
    if run.tables and images < _LEAST_IMAGES:
        yield f"Only {images} training image(s) have objects. Label more."
    if _lacks_only_masks(run.results):
        yield (
            "Boxes were learned, but masks were not. Objects that fill little of their box, such "
            "as thin ones, need more steps or a higher resolution of the mask head."
        )
    if not cfg.MODEL.WEIGHT and not describe(cfg).classifies:
        yield "The run began from random weights, which need many more steps. Set MODEL.WEIGHT."


def _lacks_only_masks(results: Mapping[str, Metrics]) -> bool:
    """Whether on any data set the mask AP is near 0 although the box AP is not."""
    for tasks in results.values():
        mask_ap = tasks.get("segm", {}).get("AP", -1)
        box_ap = tasks.get("bbox", {}).get("AP", 0)
        if 0 <= mask_ap < _NEAR_ZERO and box_ap >= _NEAR_ZERO:
            return True
    return False


def _object_side(cfg: Config, tables: Sequence[AnnotationTable]) -> float:
    """The median root area of the objects' boxes at the size for testing, or 0 without any."""
    resize = augmentation(cfg, False)
    sides = [np.zeros(0)]
    for table in tables:
        sizes, kinds = np.unique(table.sizes, axis=0, return_inverse=True)
        resized = np.reshape([resize.sizes((w, h))[0] for w, h in sizes.tolist()], (-1, 2))
        scales = np.sqrt((resized / sizes).prod(axis=1))[kinds.ravel()]
        if cfg.INPUT.TILE_SCALE:
            scales[:] = cfg.INPUT.TILE_SCALE
        sides.append(np.sqrt(table.boxes[:, 2:].clip(0).prod(axis=1)) * scales[table.object_rows()])
    every = np.concatenate(sides)
    return float(np.median(every)) if len(every) else 0.0
