"""COCO's average precision, through hotcoco or pycocotools.

Shapes: T IoU thresholds, Q recall thresholds, C classes, A area ranges.
"""

from typing import TYPE_CHECKING

import hotcoco
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.coco_format import JsonObject, Results, truth_document
from maskrcnn_benchmark.evaluation.results import PER_CLASS, COCOResults
from maskrcnn_benchmark.evaluation.rotated import rotated_average_precision
from maskrcnn_benchmark.structures.keypoint import PersonKeypoints

if TYPE_CHECKING:
    from pycocotools.cocoeval import COCOeval

_OTHER_KEYPOINT_SIGMA = 0.05
"""The OKS sigma of keypoints other than a person's joints, for which COCO has its own."""


def average_precision(
    dataset: TableDataset, results: Results, scorer: str, max_detections: int
) -> dict[str, float]:
    """One task's metrics, counting the best `max_detections` of a class in each image."""
    if scorer not in _EVALUATORS:
        raise InputError(f"The scorer is {' or '.join(_EVALUATORS)}, not {scorer!r}.")
    if not dataset.has_objects() or not dataset.has_truth(results.task):
        return dict.fromkeys(COCOResults.METRICS[results.task], -1.0)
    if results.task == "obb":  # Neither scorer knows the overlap of any four corners.
        return rotated_average_precision(dataset, results, max_detections)
    evaluator = coco_evaluator(dataset, results, scorer, max_detections)
    evaluator.evaluate()
    evaluator.accumulate()
    # `summarize` prints, and pycocotools' takes AP at 100 detections whatever the limit.
    assert evaluator.eval is not None
    precision = np.asarray(evaluator.eval["precision"])[..., 0]  # [T, Q, C, A]; -1 without truth

    any_size = precision[..., 0]
    metrics = {"AP": _mean(any_size), "AP50": _mean(any_size[0]), "AP75": _mean(any_size[5])}
    for index, size in enumerate(evaluator.params.areaRngLbl[1:], 1):
        metrics[f"AP{size[0]}"] = _mean(precision[..., index])
    for index, label in enumerate(evaluator.params.catIds):
        if (value := _mean(any_size[..., index])) >= 0:
            metrics[PER_CLASS + dataset.table.classes.names[label - 1]] = value
    return metrics


def coco_evaluator(
    dataset: TableDataset, results: Results, scorer: str, max_detections: int
) -> "hotcoco.COCOeval | COCOeval":
    """The scorer's `COCOeval` for one task, ready to `evaluate`."""
    num_keypoints = dataset.table.keypoints.shape[1]
    if results.task == "keypoints":
        _check_keypoints(dataset, results)

    evaluator = _EVALUATORS[scorer](truth_document(dataset, results.task), results)
    evaluator.params.maxDets = [max_detections]
    if results.task == "keypoints" and num_keypoints != len(PersonKeypoints.NAMES):
        sigmas = [_OTHER_KEYPOINT_SIGMA] * num_keypoints
        evaluator.params.kpt_oks_sigmas = sigmas if scorer == "hotcoco" else np.array(sigmas)
    return evaluator


def _check_keypoints(dataset: TableDataset, results: Results) -> None:
    """Refuse predictions with another number of keypoints than the labels have."""
    labelled = dataset.table.keypoints.shape[1]
    if results.shapes and len(results.shapes[0]) != 3 * labelled:
        raise InputError(
            f"{dataset.table.source} has {labelled} keypoints an object, but the model predicts "
            f"{len(results.shapes[0]) // 3}. Check MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES."
        )


def _mean(precision: NDArray[np.float64]) -> float:
    """The mean of the precisions that are defined, or -1 if there is no ground truth for any."""
    known = precision[precision >= 0]
    return float(known.mean()) if known.size else -1.0


def _hotcoco_evaluator(truth: JsonObject, results: Results) -> hotcoco.COCOeval:
    """A hotcoco evaluator that is loaded with the ground truth and the results."""
    reference = hotcoco.COCO(truth)
    if results.task == "keypoints" or not results.shapes:
        return hotcoco.COCOeval(reference, reference.load_res(results.for_scorer()), results.task)
    columns = np.column_stack([results.rows + 1, results.boxes, results.scores, results.labels])
    if results.task == "bbox":
        found = reference.load_res(columns)
    else:
        found = reference.load_res(columns, segmentation=results.shapes)
        # A mask's size range is that of its own area, not its box's.
        found.update_anns(ids=np.arange(len(columns)) + 1, area=hotcoco.mask.area(results.shapes))
    return hotcoco.COCOeval(reference, found, results.task)


def _pycocotools_evaluator(truth: JsonObject, results: Results) -> "COCOeval":
    """A pycocotools evaluator that is loaded with the ground truth and the results."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    reference = COCO()
    reference.dataset = truth
    reference.createIndex()
    found = reference.loadRes(results.for_scorer()) if results.shapes else COCO()
    return COCOeval(reference, found, results.task)


_EVALUATORS = {"hotcoco": _hotcoco_evaluator, "pycocotools": _pycocotools_evaluator}
