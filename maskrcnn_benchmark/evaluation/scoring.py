"""Score a data set's detections, log the figures and write the result files."""

import logging
import os
from collections.abc import Sequence, Sized
from functools import partial, singledispatch
from pathlib import Path
from typing import Any, TypedDict

import msgspec
import numpy as np
import torch

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.limits import COCO_LIMIT, SCORING
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.formats.entries import is_path
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.coco import average_precision
from maskrcnn_benchmark.evaluation.coco_format import Category, JsonObject, Results, collect_results
from maskrcnn_benchmark.evaluation.detections import Detections, to_detections
from maskrcnn_benchmark.evaluation.proposals import proposal_recall
from maskrcnn_benchmark.evaluation.results import (
    USUAL_THRESHOLD,
    COCOResults,
    Metrics,
    Scores,
    check_expected_results,
    format_metrics,
)
from maskrcnn_benchmark.evaluation.truth import as_table_dataset
from maskrcnn_benchmark.modeling.detector.family import PROPOSALS
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.utils import run_files
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.utils.logger import escaped
from maskrcnn_benchmark.utils.memory import collection_paused

_COCO_KEYPOINT_LIMIT = 20
_MOST_NAMED = 5

logger = logging.getLogger(__name__)


@singledispatch
def score(
    dataset: object,
    detections: Sequence[Detections],
    iou_types: Sequence[str],
    output_folder: str | os.PathLike[str] | None = None,
    scorer: str = "hotcoco",
    max_detections: int = COCO_LIMIT,
    may_count_all: bool = False,
) -> Scores:
    """Score by COCO's rules. `detections` has one entry for each item of `dataset`, in order.

    `iou_types` holds "bbox", "segm", "keypoints" and "obb", or "box_proposal" alone, for recall.
    With `may_count_all`, every detection counts if an image holds more objects than COCO's limit.
    A kind of data set with rules of its own gives them to `score.register`.
    """
    summary = COCOResults(*iou_types)
    check_count(dataset, detections)
    truth = as_table_dataset(dataset, masks="segm" in iou_types)
    folder = Path(output_folder) if output_folder else None
    if folder:
        folder.mkdir(parents=True, exist_ok=True)

    if (truth.table.object_ids == 0).any():
        logger.info(
            "%s has an annotation with the id 0. It is scored like any other; pycocotools on "
            "that file counts it as missed, and so gives a lower AP.",
            truth.table.source,
        )

    _record_cut_images(truth, detections, folder)
    metrics: Metrics = {}
    for task in iou_types:
        if task == PROPOSALS:
            metrics[task] = proposal_recall(truth, detections)
            logger.info("%s", format_metrics(task, metrics[task]))
        else:
            limit = detection_limit(truth, detections, task, max_detections, may_count_all)
            with collection_paused():
                metrics[task] = _score_task(truth, detections, task, folder, scorer, limit)
        summary.results[task].update((name, metrics[task][name]) for name in summary.METRICS[task])
    if folder:
        name = run_files.PROPOSAL_SCORES if PROPOSALS in metrics else run_files.COCO_SCORES
        with atomic_write(folder / name) as file:
            torch.save(summary, file)
    return Scores(metrics, partial(_original_result, summary, truth, detections))


def evaluate(
    dataset: Any,
    predictions: Sequence[BoxList],
    output_folder: str | os.PathLike[str] | None,
    **kwargs: Any,
) -> object:
    """Score a model's outputs, one BoxList for each item of `dataset`.

    The keywords are `iou_types`, `box_only`, `expected_results`, `expected_results_sigma_tol`,
    and `score`'s `scorer` and `max_detections`. COCO's rules give a `COCOResults` and each task's
    list of result records, or None with `box_only`.
    """
    tasks = (PROPOSALS,) if kwargs.get("box_only") else kwargs.get("iou_types", ("bbox",))
    detections = []
    for index, prediction in enumerate(predictions):
        info = dataset.get_img_info(index)
        size = (int(info["width"]), int(info["height"]))
        detections.append(to_detections(prediction, size, masks="segm" in tasks))
    options = {name: kwargs[name] for name in ("scorer", "max_detections") if name in kwargs}
    scores = score(dataset, detections, tasks, output_folder, **options)
    expected = kwargs.get("expected_results") or ()
    check_expected_results(scores.metrics, expected, kwargs.get("expected_results_sigma_tol", 4))
    return scores.original()


def check_count(dataset: object, detections: Sequence[Detections]) -> None:
    """Refuse an empty data set, and detections that are not one entry for each of its items."""
    count = len(dataset) if isinstance(dataset, Sized) else 0
    if not count or len(detections) != count:
        raise InputError(f"Cannot score {len(detections)} predictions on {count} images.")


def _record_results(
    dataset: TableDataset, detections: Sequence[Detections], task: str, folder: Path | None
) -> Results:
    """One task's results in COCO's form. With a `folder`, they also go to `<task>.json` there."""
    results = collect_results(dataset, detections, task)
    if folder:
        names = dataset.table.classes.names
        categories = [Category(id, names[label - 1]) for label, id in dataset.category_ids.items()]
        files = {
            run_files.CATEGORIES: categories,
            run_files.detections_file(task): results.for_file(dataset),
        }
        for name, content in files.items():
            with atomic_write(folder / name) as file:
                file.write(msgspec.json.encode(content))
    return results


class ScoringOptions(TypedDict, total=False):
    """The arguments of `score` that a config decides."""

    scorer: str
    max_detections: int
    may_count_all: bool


def scoring_options(cfg: Config) -> ScoringOptions:
    """The config's arguments for `score`. The catalog's benchmarks keep their limit."""
    is_own_data = all(map(is_path, cfg.DATASETS.TEST))
    return {
        "scorer": cfg.TEST.SCORER,
        "max_detections": cfg.TEST.MAX_DETECTIONS,
        "may_count_all": is_own_data and SCORING in cfg.TEST.GROWING_LIMITS,
    }


def detection_limit(
    dataset: TableDataset,
    detections: Sequence[Detections],
    task: str,
    limit: int,
    may_count_all: bool,
) -> int:
    """How many detections of a class in an image count, where TEST.MAX_DETECTIONS is `limit`."""
    coco_limit = _COCO_KEYPOINT_LIMIT if task == "keypoints" else COCO_LIMIT
    if may_count_all and most_of_one_class(dataset) > coco_limit:
        return max(limit, *map(len, detections))
    return min(limit, coco_limit) if limit <= COCO_LIMIT else limit


def _record_cut_images(
    dataset: TableDataset, detections: Sequence[Detections], folder: Path | None
) -> None:
    """Name the images that filled a limit of the model, in the log and in a file for the report."""
    pairs = zip(dataset.rows.tolist(), detections, strict=True)
    names = [dataset.table.file_names[row] for row, found in pairs if found.is_cut]
    if names:
        shown = ", ".join(names[:_MOST_NAMED])
        if len(names) > _MOST_NAMED:
            shown += ", ..."
        logger.warning(
            "%d of %d images fill a limit of the model, so objects in them may count as missed: %s",
            len(names),
            len(dataset),
            escaped(shown),
        )
    if folder and (names or (folder / run_files.CUT_IMAGES).exists()):
        with atomic_write(folder / run_files.CUT_IMAGES) as file:
            file.write(msgspec.json.encode(names))


def _score_task(
    dataset: TableDataset,
    detections: Sequence[Detections],
    task: str,
    folder: Path | None,
    scorer: str,
    limit: int,
) -> dict[str, float]:
    """One task's metrics by COCO's rules. They are logged, and its results go to `folder`."""
    results = _record_results(dataset, detections, task, folder)
    metrics = average_precision(dataset, results, scorer, limit)
    if not dataset.has_objects():
        return metrics | (_false_positives(dataset, results) if task == "bbox" else {})
    if not dataset.has_truth(task):
        logger.info("%s has no labels for %s, which is not scored", dataset.table.source, task)
        return metrics
    title = f"{task}, at most {limit} detections of a class in an image"
    logger.info("%s", format_metrics(title, metrics))
    is_full = max(map(len, detections)) >= limit
    if is_full and (most := most_of_one_class(dataset)) > limit:
        logger.warning(
            "%s has an image with %d objects of one class, but only %d detections count towards "
            "%s AP. Raise TEST.MAX_DETECTIONS, and the model's DETECTIONS_PER_IMG.",
            dataset.table.source,
            most,
            limit,
            task,
        )
    return metrics


def _false_positives(dataset: TableDataset, results: Results) -> dict[str, float]:
    """Count and log the false positives on a data set without objects, which has no AP."""
    rows = results.rows[results.scores >= USUAL_THRESHOLD]
    logger.info(
        "%s has no objects, so it has no AP. False positives with a score of %g or more: %d, in %d "
        "of %d images. With any score: %d, the highest at %.3f.",
        dataset.table.source,
        USUAL_THRESHOLD,
        len(rows),
        len(np.unique(rows)),
        len(dataset),
        len(results.scores),
        results.scores.max(initial=0),
    )
    return {"FP": len(rows), "FP_per_image": len(rows) / len(dataset)}


def most_of_one_class(dataset: TableDataset) -> int:
    """The most objects of one class that any image has, without crowds."""
    table = dataset.table
    pairs = table.object_rows() * (len(table.classes) + 1) + table.labels
    return int(np.unique(pairs[~table.crowd], return_counts=True)[1].max(initial=0))


def _original_result(
    summary: COCOResults, dataset: TableDataset, detections: Sequence[Detections]
) -> tuple[COCOResults, dict[str, list[JsonObject]]] | None:
    """What `evaluate` returns: the summary and each task's records, or None for proposals."""
    if PROPOSALS in summary.results:
        return None
    with collection_paused():
        records = {
            task: collect_results(dataset, detections, task).for_file(dataset)
            for task in summary.results
        }
    return summary, records
