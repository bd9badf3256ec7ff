"""Cityscapes' instance-level AP, computed by cityscapesscripts from overlaps measured here.

The package's own matching wants a PNG file for each detection, and does not run on NumPy 2.4.
"""

import copy
import logging
import os
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from types import ModuleType

import msgspec
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.config.limits import COCO_LIMIT
from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.datasets import CityScapesDataset
from maskrcnn_benchmark.data.formats.cityscapes import (
    CLASS_IDS,
    IDS_PER_CLASS,
    SUFFIXES,
    read_instance_ids,
)
from maskrcnn_benchmark.data.formats.mask_images import instance_runs
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.coco_format import JsonObject
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.results import OWN_AP, PER_CLASS, Metrics, Scores, format_metrics
from maskrcnn_benchmark.evaluation.scoring import PROPOSALS, score
from maskrcnn_benchmark.utils import run_files
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.utils.imports import how_to_install

_FILES = {"bbox": "boxResult.json", "segm": "maskResult.json"}

Matches = dict[str, dict[str, list[JsonObject]]]
"""One image as the package takes it: "groundTruth" or "prediction" -> class name -> regions."""

logger = logging.getLogger(__name__)


def official_scorer() -> ModuleType:
    """The module of cityscapesscripts that scores instances. Its absence is an InputError."""
    try:
        from cityscapesscripts.evaluation import evalInstanceLevelSemanticLabeling
    except ImportError as error:
        raise InputError(
            f"Scoring on Cityscapes needs cityscapesscripts. {how_to_install('cityscapes')}"
        ) from error
    return evalInstanceLevelSemanticLabeling


@score.register(CityScapesDataset)
def score_cityscapes(
    dataset: CityScapesDataset,
    detections: Sequence[Detections],
    iou_types: Sequence[str],
    output_folder: str | os.PathLike[str] | None = None,
    scorer: str = "hotcoco",
    max_detections: int = COCO_LIMIT,
    may_count_all: bool = False,
) -> Scores:
    """Put the benchmark's own `mAP` and `mAP50`, from the instance images, before COCO's metrics.

    `evaluate` returns each task's result document.
    """
    tasks = [task for task in iou_types if task in (*_FILES, PROPOSALS)]
    by_coco_rules = score.dispatch(object)
    coco = by_coco_rules(
        dataset, detections, tasks, output_folder, scorer, max_detections, may_count_all
    )
    if PROPOSALS in iou_types:
        return coco
    if others := [task for task in iou_types if task not in _FILES]:
        logger.warning("Cityscapes has boxes and masks only. Not scored: %s", ", ".join(others))
    official = official_scorer()
    settings = copy.copy(official.args)
    official.setInstanceLabels(settings)
    void = {label.id for label in official.labels if label.ignoreInEval}
    names = dict(enumerate(dataset.classes.names, 1))

    matches = {task: {-1: _lowest_false_detections(settings.instLabels)} for task in tasks}
    for index, (row, found) in enumerate(zip(dataset.rows, detections, strict=True)):
        path = dataset.table.source / f"{dataset.table.image_ids[row]}{SUFFIXES['mask']}"
        ids = read_instance_ids(path)
        if ids.shape[::-1] != dataset.table.size(row):
            raise InputError(f"{path} is not of its image's size. Unpack the annotations again.")
        regions = dict(instance_runs(ids))
        for task in tasks:
            truth = _ImageTruth(ids, regions, void, settings.instLabels, task)
            matches[task][index] = truth.match(found, names)

    metrics: Metrics = {}
    documents = {}
    for task in tasks:
        precisions = official.evaluateMatches(matches[task], settings)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Mean of empty slice")
            averages = official.computeAverages(precisions, settings)
        documents[task] = official.prepareJSONDataForResults(averages, precisions, settings)
        means, classes = _means_and_class_aps(averages)
        metrics[task] = means | coco.metrics[task]
        logger.info("%s", format_metrics(f"{task}, by Cityscapes' rules", means | classes))
        if output_folder:
            folder = Path(output_folder, run_files.CITYSCAPES_SCORES)
            folder.mkdir(parents=True, exist_ok=True)
            with atomic_write(folder / _FILES[task]) as file:
                encoded = msgspec.json.encode(documents[task], enc_hook=float)
                file.write(msgspec.json.format(encoded))
    return Scores(metrics, lambda: documents)


def _means_and_class_aps(averages: JsonObject) -> tuple[dict[str, float], dict[str, float]]:
    """The means, and the AP of each class that has objects."""
    headline = {OWN_AP: averages["allAp"], f"{OWN_AP}50": averages["allAp50%"]}
    classes = {PER_CLASS + name: values["ap"] for name, values in averages["classes"].items()}
    means = {name: -1.0 if np.isnan(ap) else float(ap) for name, ap in headline.items()}
    return means, {name: float(ap) for name, ap in classes.items() if not np.isnan(ap)}


def _lowest_false_detections(names: Sequence[str]) -> Matches:
    """A false detection of each class, ranked below all others, which changes no AP.

    Without it, the package fails on a class whose detections are all ignored.
    """
    false = {"confidence": -np.inf, "pixelCount": 1, "voidIntersection": 0, "matchedGt": []}
    return {"groundTruth": {n: [] for n in names}, "prediction": {n: [false] for n in names}}


class _ImageTruth:
    """One image's instances and groups, for one task. For "bbox", an instance is its box.

    `ids` [H, W] is the instance image, `regions` has the runs of each id in it, and `void` the ids
    that Cityscapes ignores. `names` are the classes that it scores.
    """

    def __init__(
        self,
        ids: NDArray[np.int32],
        regions: dict[int, NDArray[np.int64]],
        void: Collection[int],
        names: Sequence[str],
        task: str,
    ) -> None:
        """List the image's true objects by class, in the form that Cityscapes' scorer takes."""
        self._ids = ids
        self._void = void
        self._task = task
        self._objects: dict[str, list[JsonObject]] = {name: [] for name in names}
        self._boxes: dict[int, NDArray[np.float64]] = {}
        by_class = {CLASS_IDS[name]: objects for name, objects in self._objects.items()}
        for id, ends in regions.items():
            objects = by_class.get(id // IDS_PER_CLASS or id)  # A group has its class's id.
            if objects is None:
                continue
            area = (ends[1::2] - ends[:-1:2]).sum()
            if task == "bbox" and id >= IDS_PER_CLASS:
                self._boxes[id] = np.array(rle.bounding_box(ends, len(ids)), np.float64)
                area = self._boxes[id][2:].prod()
            no_distance = {"medDist": -1, "distConf": 0.0}
            objects.append({"instID": id, "pixelCount": area, "matchedPred": [], **no_distance})

    def match(self, found: Detections, names: dict[int, str]) -> Matches:
        """Measure how each detection overlaps the objects. `names` maps labels to class names."""
        if self._task == "segm" and found.masks is None and len(found):
            raise InputError("Cannot score 'segm': the model does not predict it.")
        predictions: dict[str, list[JsonObject]] = {name: [] for name in self._objects}
        usable = np.isfinite(found.scores) & np.isfinite(found.boxes).all(axis=1)
        for index in np.flatnonzero(usable).tolist():
            name = names.get(int(found.labels[index]), "")
            if name not in predictions:
                continue
            if self._task == "segm" and found.masks is not None:
                area, shared = self._under_mask(found.masks[index])
            else:
                area, shared = self._under_box(found.boxes[index], self._objects[name])
            if area <= 0:
                continue
            detection = {"confidence": float(found.scores[index]), "pixelCount": area}
            touched = []
            for item in self._objects[name]:
                if count := shared.get(item["instID"]):
                    item["matchedPred"].append(detection | {"intersection": count})
                    touched.append(item | {"intersection": count})
            void = sum(count for id, count in shared.items() if id in self._void)
            predictions[name].append(detection | {"matchedGt": touched, "voidIntersection": void})
        return {"groundTruth": self._objects, "prediction": predictions}

    def _under_mask(self, counts: str) -> tuple[float, dict[int, float]]:
        """A predicted mask's area, and how many of its pixels lie on each id."""
        height, width = self._ids.shape
        mask = rle.rasterise({"size": [height, width], "counts": counts}, (width, height))
        pixels = self._ids[mask != 0]
        return pixels.size, _pixels_by_id(pixels)

    def _under_box(
        self, box: NDArray[np.floating], objects: Sequence[JsonObject]
    ) -> tuple[float, dict[int, float]]:
        """A predicted box's area, and how much of it lies on each id.

        Of the instances, only the one with the best IoU counts, since boxes overlap unlike masks.
        """
        box = box.astype(np.float64)
        start = box[:2]
        end = start + box[2:].clip(min=0)
        area = float((end - start).prod())
        x1, y1, x2, y2 = np.concatenate([start, end]).round().clip(0, 2**30).astype(int)
        pixels = self._ids[y1:y2, x1:x2]
        shared = _pixels_by_id(pixels[pixels < IDS_PER_CLASS])
        candidates = []
        for item in objects:
            if (other := self._boxes.get(item["instID"])) is not None:
                sides = np.minimum(end, other[:2] + other[2:]) - np.maximum(start, other[:2])
                common = float(sides.clip(min=0).prod())
                iou = common / (area + item["pixelCount"] - common)
                candidates.append((iou, item["instID"], common))
        if candidates:
            _, id, common = max(candidates)
            shared[id] = common
        return area, shared


def _pixels_by_id(pixels: NDArray[np.int32]) -> dict[int, float]:
    """How many of these pixels of an instance image have each id."""
    ids, counts = np.unique(pixels, return_counts=True)
    return dict(zip(ids.tolist(), counts.tolist(), strict=True))
