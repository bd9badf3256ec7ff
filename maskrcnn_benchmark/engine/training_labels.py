"""Detect in a bounded sample of the training images, for the report's likely label errors."""

import logging
import math
import time
from collections.abc import Iterator

import numpy as np
import torch

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.catalog import dataset_names
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.formats.entries import identity
from maskrcnn_benchmark.data.given_data import Data, GivenData
from maskrcnn_benchmark.data.record import DataRecord
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.engine.detector import Detector
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.predicting.runners import Model
from maskrcnn_benchmark.reporting.console import progress
from maskrcnn_benchmark.reporting.label_section import Detected
from maskrcnn_benchmark.reporting.report import DetectTraining
from maskrcnn_benchmark.reporting.review import MOST_IMAGES
from maskrcnn_benchmark.reporting.saved_run import SavedRun, table_dataset

logger = logging.getLogger("maskrcnn_benchmark")

SECONDS = 60.0
"""The time for all training sets together, unless a number of images is asked for."""


def detecting_for_run(images: int | None) -> DetectTraining:
    """Return the report's step that runs a run's own model on the sets that it was trained on.

    `images` is the most images of each set. With None, the search ends after SECONDS.
    """

    def detect(run: SavedRun) -> Iterator[Detected]:
        """Yield the detections of the run's saved model on images of its training sets."""
        if sets := _training_sets(run.cfg, run.record):
            yield from _detect(Detector.load(run.folder, run.overrides), sets, images)

    return detect


def detecting_for_test(
    cfg: Config, model: Model, data: Data | None, images: int | None
) -> DetectTraining:
    """Return the report's step that runs a tested model on the unscored training images of `data`.

    `images` is the most images of each set. With None, the search ends after SECONDS.
    """

    def detect(run: SavedRun) -> Iterator[Detected]:
        """Yield the tested model's detections on the training images of `data`, if any."""
        if not data:
            return
        scored = set(map(identity, cfg.DATASETS.TEST))
        entries = [one.entry for one in GivenData.at(data, cfg).training if one.has_labels]
        is_divided = cfg.TEST.SKIP_TRAINED
        entries = [entry for entry in entries if is_divided or identity(entry) not in scored]
        training = cfg.replaced({"DATASETS.TRAIN": entries, "DATASETS.HOLD_OUT": 0.0})
        sets = _training_sets(training, run.record)
        if is_divided:  # Scoring took the images that the model was not trained on.
            for dataset in sets.values():
                dataset.keep(run.record.has_trained(dataset.table))
        if sets:
            yield from _detect(Detector(cfg, model), sets, images)

    return detect


def _training_sets(cfg: Config, record: DataRecord) -> dict[str, TableDataset]:
    """Build the data sets of DATASETS.TRAIN, by name. A hold-out follows the `record`."""
    entries = zip(dataset_names(cfg, True), cfg.DATASETS.TRAIN, strict=True)
    return {name: table_dataset(cfg, entry, True, record) for name, entry in entries}


def _detect(
    detector: Detector, sets: dict[str, TableDataset], images: int | None
) -> Iterator[Detected]:
    """Yield each set's detections in a sample of its images: `images`, or as many as time allows.

    The images come in a seeded order, so that those before the time is up are a fair sample.
    """
    for name, dataset in sets.items():
        rows = np.random.default_rng(0).permutation(np.unique(dataset.rows))
        rows = rows[: MOST_IMAGES if images is None else images]
        end = time.monotonic() + (SECONDS / len(sets) if images is None else math.inf)
        logger.info("Looking for label errors in %s. --label-images 0 leaves that out", name)
        found = {}
        for row in progress(rows.tolist(), f"Searching {name}", len(rows)):
            found[row] = _detections(detector, dataset.table, row)
            if time.monotonic() >= end:
                break
        yield Detected(name, dataset, found, is_training=True)


def _detections(detector: Detector, table: AnnotationTable, row: int) -> Detections:
    """Detect in one image, and return the boxes of the table's classes, with the table's labels."""
    path = table.image_path(row)
    try:
        records = detector.find_boxes(table.image(row), str(path)).to_coco()
    except torch.OutOfMemoryError as error:
        raise InputError(f"The GPU has no memory for {path}. Set MODEL.DEVICE cpu.") from error
    labels = {name: label for label, name in enumerate(table.classes.names, 1)}
    records = [record for record in records if record["category_name"] in labels]
    corners = None
    if all("obb" in record for record in records):
        corners = np.array([record["obb"] for record in records], np.float64).reshape(-1, 4, 2)
    return Detections(
        np.array([record["bbox"] for record in records], np.float64).reshape(-1, 4),
        np.array([record["score"] for record in records], np.float64),
        np.array([labels[record["category_name"]] for record in records], np.int64),
        corners=corners,
    )
