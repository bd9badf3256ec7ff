"""Gather a run folder's files, and its data if that is still there, into `report.html`."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from maskrcnn_benchmark.config import Config, default_config
from maskrcnn_benchmark.config.imports import NAMES_CODE
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.data.checks.overview import DataCheck, check_data
from maskrcnn_benchmark.data.checks.validation import Budget
from maskrcnn_benchmark.data.datasets import CityScapesDataset, PascalVOCDataset
from maskrcnn_benchmark.data.loading.table_batches import TableBatches
from maskrcnn_benchmark.data.loading.views import augmentation
from maskrcnn_benchmark.data.media.bands import picture_of
from maskrcnn_benchmark.data.record import DataRecord
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.modeling.detector.family import PROPOSALS
from maskrcnn_benchmark.reporting import charts
from maskrcnn_benchmark.reporting.label_section import Detected, LabelSection
from maskrcnn_benchmark.reporting.pages import write_page
from maskrcnn_benchmark.reporting.pictures import data_uri, sample_picture
from maskrcnn_benchmark.reporting.review import MOST_IMAGES, review, spaced_rows
from maskrcnn_benchmark.reporting.saved_run import SavedRun, ScoredSet, optional, table_dataset
from maskrcnn_benchmark.structures.image_list import InputFormat
from maskrcnn_benchmark.utils import run_files
from maskrcnn_benchmark.weights.run_folder import RunFolder, Summary

logger = logging.getLogger("maskrcnn_benchmark")

_CHECK_BUDGET = Budget(500, 30e6)
_SAMPLES = 8
_CUT_IMAGES_NAMED = 50

DetectTraining = Callable[[SavedRun], Iterable[Detected]]
"""A function that runs a model on training images. That takes too long for the end of a run."""


@dataclass
class Page:
    """The content of the report. Empty parts are left out."""

    title: str
    summary: Summary = field(default_factory=dict)
    steps: int = 0
    curves: list[charts.Chart] = field(default_factory=list)
    sets: list[ScoredSet] = field(default_factory=list)
    labels: LabelSection = field(default_factory=LabelSection)
    samples: list[tuple[str, str]] = field(default_factory=list)
    """The file name and data URI of each sample picture."""
    check: DataCheck | None = None
    settings: dict[str, object] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Notes on which parts are missing, and why."""


def write_report(
    run: SavedRun, detect_training: DetectTraining | None = None, label_images: int | None = None
) -> Path:
    """Write `report.html` with the sections that can be made, and return its path.

    Label errors are sought in `label_images` of each test set at most, and in the training images
    that `detect_training` gives.
    """
    page = Page(
        title=run.folder.resolve().name,
        summary=run.summary,
        steps=run.steps,
        curves=run.history.charts(),
        sets=run.sets,
    )
    page.notes += run.notes
    if not page.sets:
        page.notes.append("This run has not been evaluated, so there are no scores.")
    with optional("Everything about the data is", page.notes):
        defaults = flatten(default_config())
        settings = sorted(flatten(run.cfg).items())
        page.settings = {key: value for key, value in settings if value != defaults.get(key)}
        if not describe(run.cfg).classifies:
            _add_data(page, run, MOST_IMAGES if label_images is None else label_images)
            if label_images != 0 and describe(run.cfg).task != PROPOSALS:
                _add_training_labels(page, run, detect_training)
    with optional("The list of likely label errors is", page.labels.notes):
        page.labels.conclude(run.folder)
    path = RunFolder(run.folder).report
    write_page(path, run_files.REPORT, page)  # Its template has the same name.
    return path


def report_on_run(
    cfg: Config,
    detect_training: DetectTraining | None = None,
    label_images: int | None = None,
    drafts: Path | None = None,
) -> None:
    """Write the report at the end of training or testing. A failure is only logged.

    The run's files are in OUTPUT_DIR, or in `drafts` if they are still to be moved there.
    """
    try:
        overrides = [word for key in NAMES_CODE for word in (key, cfg[key])]
        run = SavedRun(drafts or cfg.OUTPUT_DIR, overrides)
        name = write_report(run, detect_training, label_images).name
        logger.info("The report is %s", Path(cfg.OUTPUT_DIR, name))
    except Exception as error:
        logger.warning("%s was not written: %s: %s", run_files.REPORT, type(error).__name__, error)


def _add_data(page: Page, run: SavedRun, label_images: int) -> None:
    """Add the sections that read the data: mistakes, test labels, samples and the data check."""
    cfg = run.cfg
    record = run.record
    for scored in page.sets:
        if "bbox" in scored.metrics:
            with optional("The analysis of errors is", scored.notes):
                if names := run.cut_images(scored):
                    scored.notes.append(_about_cut_images(names))
                dataset = run.test_set(scored)
                own_rules = isinstance(dataset, PascalVOCDataset | CityScapesDataset)
                tasks = [] if own_rules else list(scored.metrics)
                scored.review = review(dataset, run.result_folder(scored), tasks)
                boxes = scored.review.files.boxes
                found = {row: boxes(row) for row in spaced_rows(dataset, label_images)}
                page.labels.add(Detected(scored.name, dataset, found, is_training=False))
    if cfg.DATASETS.TRAIN and not run.is_test:
        with optional("Training samples are", page.notes):
            page.samples = _samples(cfg, record)
    if cfg.DATASETS.TRAIN or cfg.DATASETS.TEST:
        with optional("The data check is", page.notes):
            page.check = check_data(cfg, _CHECK_BUDGET, record=record)


def _about_cut_images(names: list[str]) -> str:
    """A note that names the images whose detections filled a limit of the model."""
    listed = ", ".join(names[:_CUT_IMAGES_NAMED])
    if len(names) > _CUT_IMAGES_NAMED:
        listed += f" and others in {run_files.CUT_IMAGES}"
    return (
        f"{len(names):,} of these images fill a limit of the model, so their counts are doubtful "
        f"and the scores may be too low: {listed}. Tiles or higher limits would find more."
    )


def _add_training_labels(page: Page, run: SavedRun, detect: DetectTraining | None) -> None:
    """Add the likely label errors of the training images, or a note on how to search for them."""
    with optional("Training labels are", page.labels.notes):
        if detect:
            for detected in detect(run):
                page.labels.add(detected)
        if not any(searched.is_training for searched in page.labels.sets):
            page.labels.notes.append(
                "Training labels were not searched. `maskrcnn report RUN` does that for a run that "
                "has ended, and `maskrcnn test MODEL --data PATH` for the training split there."
            )


def _samples(cfg: Config, record: DataRecord) -> list[tuple[str, str]]:
    """A few augmented images of the first training set, each as a file name and a data URI.

    They pass through the training loader's own code.
    """
    dataset = table_dataset(cfg, cfg.DATASETS.TRAIN[0], True, record)
    views = augmentation(cfg, True)
    source = TableBatches([dataset], views, InputFormat.of(cfg.INPUT), 0, workers=0, pin=False)
    chosen = np.random.default_rng(0).permutation(len(dataset))[:_SAMPLES].tolist()
    samples = []
    for images, targets, (index,) in source([(index, (index,))] for index in chosen):
        height, width = images.image_sizes[0]
        pixels = images.pixels[0, :height, :width].numpy()
        image = np.asarray(picture_of(pixels, dataset.table.shown_channels))
        picture = sample_picture(image, targets[0], dataset.classes.names)
        samples.append((dataset.get_img_info(index)["file_name"], data_uri(picture)))
    return samples
