"""Read the detections that any tool wrote in COCO's form, as those of a data set's images."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from maskrcnn_benchmark.data.checks.findings import accept, examples
from maskrcnn_benchmark.data.checks.unknown_classes import find_unknown_classes
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.record import DataRecord
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.evidence import (
    Interpretation,
    Overlap,
    best_overlap,
    choose,
    refuse_other_numbering,
)
from maskrcnn_benchmark.evaluation.readings import (
    BoxForm,
    Key,
    Reading,
    classes_by_id,
    count_outside,
    images_by_id,
    images_by_name,
    labels_by_name,
)
from maskrcnn_benchmark.evaluation.resized_boxes import refuse_resized_boxes
from maskrcnn_benchmark.evaluation.result_records import ResultRecords, is_own_result_file
from maskrcnn_benchmark.structures.classes import plain_name
from maskrcnn_benchmark.utils import run_files

logger = logging.getLogger(__name__)

_LEFT_OUT = 0
"""The label of the detections of a class that the data lacks. They are not scored."""
_POOR_FIT = 0.25
"""Below this share of the possible fit, boxes outside their images show a misreading."""
_MANY_OUTSIDE = 0.2
"""The share of the boxes that may then be outside."""


def record_behind(file: Path) -> DataRecord:
    """The data record of the run or test that wrote a results file, or an empty one.

    It tells which images were held out, and its `scored` has only the set that the file is about.
    """
    if is_own_result_file(file):
        for folder in file.absolute().parents[:2]:  # The best model's files lie one folder deeper.
            if folder.parent.name == run_files.INFERENCE:
                record = DataRecord.read(folder.parent.parent)
                return record.about(folder.name)
    return DataRecord()


def read_results(
    file: Path, datasets: Mapping[str, TableDataset]
) -> tuple[str, list[Detections], tuple[str, ...]]:
    """The name of the data set that the file is about, each item's detections, and the tasks.

    Names count before ids. A data set without objects takes on the classes that the file names.
    """
    content = ResultRecords(file)
    candidates = _recorded_set_or_all(datasets, record_behind(file))
    listed = {name: _with_incomplete_images(dataset) for name, dataset in candidates.items()}
    name, image_readings = _find_data_set(content, listed)
    dataset = listed[name]
    detections = _interpret(content, dataset, image_readings, _class_readings(content, dataset))
    if dataset is not datasets[name]:
        by_id = dict(zip(dataset.table.image_ids, detections, strict=True))
        dataset = datasets[name]
        detections = [by_id[dataset.table.image_ids[row]] for row in dataset.rows]
    if 0 < len(content.listed_sizes) < len(dataset):
        logger.warning(
            "%s is about %d of the %d images of %s. Objects in the others count as missed.",
            file,
            len(content.listed_sizes),
            len(dataset),
            name,
        )
    return name, detections, content.tasks


def _with_incomplete_images(dataset: TableDataset) -> TableDataset:
    """The data set with the images that it left out as incomplete, on which a tool may have run."""
    if set(dataset.whole.incomplete) <= set(dataset.table.image_ids):
        return dataset
    ids = {*dataset.table.image_ids, *dataset.whole.incomplete}
    wider = TableDataset(dataset.whole)
    wider.keep(np.array([id in ids for id in dataset.whole.image_ids]))
    wider.use_classes(dataset.classes)
    return wider


def _recorded_set_or_all(
    datasets: Mapping[str, TableDataset], record: DataRecord
) -> Mapping[str, TableDataset]:
    """The data set that the record names as scored if it is among them, and otherwise all."""
    for name, dataset in datasets.items():
        if record.scored and record.listing(dataset) in record.scored.values():
            return {name: dataset}
    return datasets


def _find_data_set(
    content: ResultRecords, datasets: Mapping[str, TableDataset]
) -> tuple[str, list[Reading]]:
    """The data set that has all the file's images, and the readings that find them all in it."""
    keys = content.image_keys
    readings: dict[str, list[Reading]] = {}
    fits: dict[str, tuple[int, bool]] = {}
    for name, dataset in datasets.items():
        if content.names_images:
            by_name, agreement = images_by_name(keys, dataset)
            readings[name] = [by_name]
        else:
            readings[name] = images_by_id(keys, dataset)
            agreement = 0
        if _complete_readings(readings[name], keys):
            fits[name] = agreement, len(content.listed_sizes) == len(dataset)
    if not fits:
        pairs = [
            (name, reading)
            for name, of_set in readings.items()
            for reading in of_set
            if not reading.is_guess
        ]
        name, nearest = max(pairs, key=lambda pair: len(pair[1].numbers))
        unknown = [key for key in keys if key not in nearest.numbers]
        raise InputError(
            f"{content.file} has {len(keys)} images, and {len(unknown)} of them, such as "
            f"{unknown[0]!r}, match no single image of {name} ({datasets[name].table.source}). "
            "Name the annotation file or split that it was made for, as in --data PATH#val."
        )
    names = [name for name, fit in fits.items() if fit == max(fits.values())]
    if len(names) > 1:
        raise InputError(
            f"{content.file} fits {' and '.join(names)} equally. Name the annotation file that "
            f"it was made for, or the split, as in --data PATH#{names[0]}."
        )
    return names[0], _complete_readings(readings[names[0]], keys)


def _complete_readings(readings: Sequence[Reading], keys: Sequence[Key]) -> list[Reading]:
    """The readings that explain every key, or none if only guesses do."""
    complete = [reading for reading in readings if len(reading.numbers) == len(keys)]
    return [] if all(reading.is_guess for reading in complete) else complete


def _class_readings(content: ResultRecords, dataset: TableDataset) -> list[Reading]:
    """The ways to read all the file's class keys as labels. Having none is an InputError."""
    if content.names_classes:
        return [_classes_by_name(content, dataset)]
    readings = classes_by_id(content.class_keys, dataset)
    if complete := _complete_readings(readings, content.class_keys):
        return complete
    unknown = [key for key in content.class_keys if key not in readings[0].numbers]
    raise _unknown_classes_error(content.file, unknown, dataset)


def _classes_by_name(content: ResultRecords, dataset: TableDataset) -> Reading:
    """Match the file's class names with the data set's labels.

    Classes that the data lacks are left out, as a model's are, unless one may be misnamed.
    """
    used = list(map(str, content.class_keys))
    names = list(dict.fromkeys([*content.listed_classes, *used]))
    labels = labels_by_name(names, dataset)
    unknown = [name for name in used if name not in labels]
    labelled = dataset.labelled_classes().names
    matched = {dataset.table.classes.names[label - 1] for label in labels.values()}
    unmatched = [name for name in labelled if name not in matched]
    if not content.listed_classes:
        is_misspelled = {*map(plain_name, unknown)} & {*map(plain_name, labelled)}
        if unknown and (unmatched or is_misspelled):
            raise _unknown_classes_error(content.file, unknown, dataset)
        # Without a list, a class that was never detected is not known to be missing.
        unmatched = [name for name in unmatched if plain_name(name) in map(plain_name, names)]
    accept(dataset.table.source, find_unknown_classes(unmatched, names, len(labelled)))
    if unknown:
        logger.info("The data lacks these classes, so they are not scored: %s", examples(unknown))
    return Reading({name: labels.get(name, _LEFT_OUT) for name in used}, "the class names")


def _unknown_classes_error(file: Path, unknown: Sequence[Key], dataset: TableDataset) -> InputError:
    names = dataset.table.classes.names
    known = examples([f"{id}: {names[label - 1]}" for label, id in dataset.category_ids.items()])
    return InputError(
        f"{file} has classes ({examples([repr(key) for key in unknown])}) that "
        f"{dataset.table.source} lacks; it has {known or 'none'}. Name the annotation file that "
        "the results were made for, or give each detection the category_name of one of these "
        "classes."
    )


def _interpret(
    content: ResultRecords,
    dataset: TableDataset,
    image_readings: Sequence[Reading],
    class_readings: Sequence[Reading],
) -> list[Detections]:
    """Each item's detections, under the readings and in the box form that the labels support."""
    placed = content.detections(dataset, image_readings[0])
    usual = Interpretation(Overlap(image_readings[0], BoxForm()), class_readings[0])
    if not dataset.has_objects() or not content.records:
        return _with_labels_and_coco_boxes(content, dataset, placed, usual)

    forms = content.box_forms()
    overlaps = [best_overlap(dataset, placed, content.class_keys, image_readings[0], forms)]
    for images in image_readings[1:]:
        with suppress(InputError):  # The sizes of its images or masks rule this reading out.
            moved = content.detections(dataset, images)
            overlaps.append(best_overlap(dataset, moved, content.class_keys, images, forms))
    candidates = [Interpretation(o, classes) for o in overlaps for classes in class_readings]
    chosen = choose(content.file, candidates, _has_ids_of(content, dataset))
    if not content.names_classes:
        refuse_other_numbering(content.file, chosen, overlaps, dataset.table.classes.names)

    if chosen.overlap is not overlaps[0]:
        placed = content.detections(dataset, chosen.overlap.images)
    detections = _with_labels_and_coco_boxes(content, dataset, placed, chosen)
    if chosen.overlap.total < _POOR_FIT * chosen.overlap.possible:
        _refuse_boxes_outside(content, dataset, detections)
    refuse_resized_boxes(content.file, dataset, placed, content.class_keys, forms, chosen.overlap)
    _warn_of_reading(content, chosen, usual)
    return detections


def _refuse_boxes_outside(
    content: ResultRecords, dataset: TableDataset, detections: Sequence[Detections]
) -> None:
    """Refuse a file in which many boxes end far outside their images."""
    pairs = zip(dataset.rows, detections, strict=True)
    outside = sum(count_outside(found.boxes, dataset.table.size(row)) for row, found in pairs)
    if outside > _MANY_OUTSIDE * len(content.records):
        raise InputError(
            f"{outside} of the {len(content.records)} boxes in {content.file} end far outside "
            "their images, and few lie on objects. Give x, y, width and height in the pixels of "
            "each image's file, not of a resized copy."
        )


def _has_ids_of(content: ResultRecords, dataset: TableDataset) -> bool:
    """Whether the file has the data set's own ids, as ours and plain COCO results do."""
    is_for_coco = dataset.table.source.suffix.lower() == ".json" and not content.names_images
    return (
        (is_for_coco or is_own_result_file(content.file))
        and set(map(str, content.image_keys)) <= set(map(str, dataset.table.image_ids))
        and (content.names_classes or set(content.class_keys) <= {*dataset.category_ids.values()})
    )


def _warn_of_reading(content: ResultRecords, chosen: Interpretation, usual: Interpretation) -> None:
    """Warn if the file is not read in the `usual` way, or if it fits the labels in none."""
    departures = []
    if chosen.overlap.images is not usual.overlap.images:
        departures.append(f"its image ids as {chosen.overlap.images.meaning}")
    if chosen.classes is not usual.classes:
        departures.append(f"its category ids as {chosen.classes.meaning}")
    if chosen.overlap.form != usual.overlap.form:
        departures.append(f"its boxes as {chosen.overlap.form}")
    if departures:
        logger.warning(
            "%s fits the labels far better with %s, and is read so",
            content.file,
            " and ".join(departures),
        )
    elif "bbox" in content.tasks and not chosen.is_beyond_chance:
        logger.warning(
            "The boxes of %s lie on almost no objects, under any reading. Unless the detector is "
            "that poor, they are for other images, or for resized ones",
            content.file,
        )


def _with_labels_and_coco_boxes(
    content: ResultRecords,
    dataset: TableDataset,
    placed: Sequence[Detections],
    chosen: Interpretation,
) -> list[Detections]:
    """The detections with the data set's labels, and with boxes in COCO's form."""
    labels = np.array([chosen.classes.numbers[key] for key in content.class_keys], np.int64)
    return [
        replace(
            found,
            boxes=chosen.overlap.form.to_coco(found.boxes, dataset.table.size(row)),
            labels=labels[found.labels],
        )
        for row, found in zip(dataset.rows, placed, strict=True)
    ]
