"""Describe and validate a config's data, as a value made of JSON's types alone."""

from collections import Counter
from typing import NotRequired, TypedDict

import numpy as np

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.catalog import build_dataset, dataset_names
from maskrcnn_benchmark.data.checks.coverage import validate_coverage
from maskrcnn_benchmark.data.checks.findings import Finding, FindingJson, accept, as_json
from maskrcnn_benchmark.data.checks.mirroring import limit_flips
from maskrcnn_benchmark.data.checks.overlap import IN_TRAINING_TOO, find_overlap
from maskrcnn_benchmark.data.checks.validation import (
    THOROUGH,
    Budget,
    validate,
    validate_keypoints,
    validate_training,
)
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.given_data import GivenData
from maskrcnn_benchmark.data.measuring import find_bands, fit_intensities
from maskrcnn_benchmark.data.record import DataRecord
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.structures.classes import Classes

_AREA_RANGES = {"small": 0, "medium": 32**2, "large": 96**2}


class Contents(TypedDict):
    """The counts and sizes that describe one data set."""

    image_folder: str
    images: int
    images_used: int
    images_opened: int
    images_decoded: int
    images_prelabelled: NotRequired[int]
    """The images with only a model's labels, which nobody has changed."""
    objects: int
    crowds: int
    masks: int
    rotated: NotRequired[bool]
    """Whether the objects are rotated boxes."""
    keypoints: int
    """The keypoints of one object."""
    most_objects: int
    """The most objects in one image."""
    classes: dict[str, dict[str, int]]
    """Name -> `objects`, `images`, and the `small`, `medium` and `large` objects, as in COCO."""
    sizes: dict[str, list[int]]
    """`image width`, `image height`, `box width`, `box height` -> least, median and most pixels."""


class SetCheck(TypedDict):
    """The result of checking one entry of DATASETS."""

    name: str
    entry: str
    training: bool
    contents: Contents | None
    """None if the set cannot be read, or is of a user's own kind."""
    findings: list[FindingJson]


class DataCheck(TypedDict):
    """The result of checking all of a config's data sets."""

    ok: bool
    """Whether a run would accept the data."""
    sets: list[SetCheck]


def check_given(given: GivenData, cfg: Config, budget: Budget, keypoints: bool = True) -> DataCheck:
    """Check every split at a path as `train --data` would use it, but with no images left out."""
    sources = [*given.training, *given.others]
    cfg = cfg.replaced(
        {
            "DATASETS.TRAIN": [source.entry for source in given.training],
            "DATASETS.TEST": [source.entry for source in given.others],
            "DATASETS.HOLD_OUT": 0.0,
            "DATASETS.RESERVED": (),
            "DATASETS.TRUST_PRELABELS": True,
        }
    )
    sets = check_data(cfg, budget, keypoints)["sets"]
    numbers = Counter[str]()
    for source, result in zip(sources, sets, strict=True):
        numbers[source.split] += 1
        number = numbers[source.split]
        result["name"] = source.split + (f"_{number}" if number > 1 else "")
        for finding in result["findings"]:
            if finding["what"] == IN_TRAINING_TOO and source in given.reserved:
                finding["what"] = "image is in the training data too, and is left out there"
    reported = sets[0]["findings"]
    reported += [
        finding for finding in as_json(given.training_findings()) if finding not in reported
    ]
    return verdict(sets)


def refuse_errors(result: DataCheck) -> None:
    """Raise an `InputError` with the errors of the first data set that has any."""
    for found in result["sets"]:
        errors = [Finding(**f) for f in found["findings"] if f["level"] == "error"]
        accept(found["entry"], errors)


def check_data(
    cfg: Config,
    budget: Budget = THOROUGH,
    keypoints: bool = False,
    record: DataRecord | None = None,
) -> DataCheck:
    """Check DATASETS.TRAIN and DATASETS.TEST. Faults are in the result, and raise nothing.

    With `keypoints`, those are checked even if the config's model has none.
    """
    keypoints = keypoints or bool(describe(cfg).keypoints)
    sets: list[SetCheck] = []
    read: list[tuple[SetCheck, TableDataset]] = []
    for is_train, entries in ((True, cfg.DATASETS.TRAIN), (False, cfg.DATASETS.TEST)):
        for name, entry in zip(dataset_names(cfg, is_train), entries, strict=True):
            result = SetCheck(name=name, entry=entry, training=is_train, contents=None, findings=[])
            sets.append(result)
            try:
                dataset = build_dataset(cfg, entry, is_train, record=record)
            except InputError as error:
                result["findings"] = as_json([Finding("error", str(error).removesuffix("."))])
                continue
            if isinstance(dataset, TableDataset):
                read.append((result, dataset))

    training = [dataset for result, dataset in read if result["training"]]
    classes = Classes.union(dataset.classes for dataset in training or [d for _, d in read])
    if not cfg.INPUT.CHANNELS:  # As `train --data` would choose.
        bands = find_bands(training or [dataset for _, dataset in read])
        for _, dataset in read:
            dataset.use_channels(bands)
    if not cfg.INPUT.INTENSITY_RANGE:
        limits = fit_intensities(training or [dataset for _, dataset in read])
        for _, dataset in read:
            dataset.use_range(limits)
    tests = [dataset for result, dataset in read if not result["training"]]
    copies = find_overlap(training, tests, budget.compared)
    for (result, dataset), copy_findings in zip(read, copies, strict=True):
        result["contents"] = _contents(dataset, budget)
        dataset.use_classes(classes if result["training"] else dataset.respelled(classes))
        findings = list(validate_coverage(dataset, cfg))
        findings += validate(dataset, result["training"], cfg.DATALOADER.STRICT, budget)
        if keypoints:
            findings += validate_keypoints(dataset)
        result["findings"] = as_json([*findings, *copy_findings])
    if training and len(training) == len(cfg.DATASETS.TRAIN):
        sets[0]["findings"] += as_json(validate_training(training, cfg.DATASETS.MAX_UNREAD))
        posed = [dataset.table for dataset in training] if keypoints else []
        _, flip_findings = limit_flips(cfg, classes.names, posed)
        sets[0]["findings"] += as_json(flip_findings)
    return verdict(sets)


def verdict(sets: list[SetCheck]) -> DataCheck:
    """Combine the checks of all data sets. The result is `ok` if none has an error."""
    ok = all(finding["level"] != "error" for result in sets for finding in result["findings"])
    return DataCheck(ok=ok, sets=sets)


def _contents(dataset: TableDataset, budget: Budget) -> Contents:
    """Count a data set's images, objects and classes, and measure their sizes."""
    table = dataset.table
    opened, decoded = budget.sample(dataset)
    ranges = np.digitize(table.areas, list(_AREA_RANGES.values()))
    pairs = np.unique(table.labels * len(table) + table.object_rows())
    columns = {"objects": table.labels, "images": pairs // max(1, len(table))}
    columns |= {name: table.labels[ranges == n] for n, name in enumerate(_AREA_RANGES, 1)}
    counts = {k: np.bincount(v, minlength=len(table.classes) + 1) for k, v in columns.items()}
    names = ("image width", "image height", "box width", "box height")
    sides = zip(names, (*table.sizes.T, *table.boxes[~table.degenerate, 2:].T), strict=True)
    return Contents(
        image_folder=str(table.root),
        images=len(table),
        images_used=len(dataset),
        images_opened=len(opened),
        images_decoded=len(decoded),
        images_prelabelled=int(table.is_prelabelled().sum()),
        objects=len(table.labels),
        crowds=int(table.crowd.sum()),
        masks=0 if table.is_rotated else int(table.has_mask().sum()),
        rotated=table.is_rotated,
        keypoints=table.keypoints.shape[1],
        most_objects=int(np.diff(table.object_starts).max(initial=0)),
        classes={
            name: {column: int(values[label]) for column, values in counts.items()}
            for label, name in enumerate(table.classes.names, 1)
        },
        sizes={
            name: [round(value) for value in np.quantile(values, (0, 0.5, 1)).tolist()]
            for name, values in sides
            if len(values)
        },
    )
