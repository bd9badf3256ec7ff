"""From the entries of DATASETS.TRAIN and DATASETS.TEST to checked data sets."""

import dataclasses
import logging
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from pathlib import Path, PureWindowsPath

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import follows_detectron2, intensity_range_of
from maskrcnn_benchmark.config.defaults import DEFAULTS
from maskrcnn_benchmark.config.detectron2.zoo import dataset_named
from maskrcnn_benchmark.config.imports import load_catalog
from maskrcnn_benchmark.data import datasets as factories
from maskrcnn_benchmark.data.checks.coverage import validate_coverage
from maskrcnn_benchmark.data.checks.findings import Finding, accept
from maskrcnn_benchmark.data.checks.validation import (
    find_near_names,
    validate,
    validate_keypoints,
    validate_training,
)
from maskrcnn_benchmark.data.datasets.abstract import DetectionDataset
from maskrcnn_benchmark.data.datasets.table_dataset import TableDataset, Transforms
from maskrcnn_benchmark.data.formats import CLASSIFIER_FORMATS
from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.data.formats.entries import (
    format_of,
    identity,
    is_path,
    read_entry,
)
from maskrcnn_benchmark.data.formats.format import LabelledImages
from maskrcnn_benchmark.data.formats.image_places import split_name
from maskrcnn_benchmark.data.formats.provenance import with_provenance
from maskrcnn_benchmark.data.hold_out import held_out, near_copies_in, withheld
from maskrcnn_benchmark.data.measuring import fit_intensities
from maskrcnn_benchmark.data.media.channels import channels_of, shown_channels_of
from maskrcnn_benchmark.data.media.images import check_image
from maskrcnn_benchmark.data.record import DataRecord
from maskrcnn_benchmark.data.rotation import as_rotated
from maskrcnn_benchmark.data.splits import parse_entry
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.structures.bounding_box import Pixels
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.utils.registry import Registry

logger = logging.getLogger(__name__)

DATASETS = Registry()
"""Users' data sets by name. An entry is called with (cfg, is_train, transforms)."""

_CHECKED_FILES = 20_000
_SKIP_EMPTY_IMAGES = ("COCODataset", "PascalVOCDataset", "CityScapesDataset", "TableDataset")


def build_datasets(
    cfg: Config,
    is_train: bool,
    classes: Classes | None = None,
    transforms: Transforms | None = None,
    record: DataRecord | None = None,
    measures: bool = False,
    needs_images: bool = True,
) -> list[DetectionDataset]:
    """Build and check a detector's data set for each entry of DATASETS.TRAIN or DATASETS.TEST.

    All are labelled by `classes`, or else by the union of their own, or for MODEL.KEEP_CLASSES by
    both. A hold-out follows the `record` of the weights. With `measures`, images of over 8 bits get
    an intensity range if the config has none. Without `needs_images`, only the labels are checked.
    """
    entries = _entries(cfg, is_train)
    if is_train and not entries:
        raise InputError("DATASETS.TRAIN is empty. Name a data set or an annotation file there.")
    with reading_once():
        datasets = [build_dataset(cfg, entry, is_train, transforms, record) for entry in entries]
        tabled = [dataset for dataset in datasets if isinstance(dataset, TableDataset)]
        for dataset in tabled:
            accept(dataset.table.source, validate_coverage(dataset, cfg))
            accept(dataset.table.source, _left_out_findings(cfg, dataset, is_train))
    data_classes = Classes.union(dataset.classes for dataset in tabled)
    if follows_detectron2(cfg):
        data_classes = data_classes.by_id()
    if classes is None:
        classes = data_classes
    elif is_train and cfg.MODEL.KEEP_CLASSES:
        classes = classes.extended_by(data_classes)
    if measures and not cfg.INPUT.INTENSITY_RANGE:
        fit_intensities(tabled)
    for dataset in tabled:
        _log_contents(dataset)
        spelled = classes if is_train else dataset.respelled(classes)
        dataset.use_classes(spelled.with_keypoints_of([data_classes]))
        findings = validate(dataset, is_train, cfg.DATALOADER.STRICT, needs_images=needs_images)
        accept(dataset.table.source, findings)
        if describe(cfg).keypoints:
            accept(dataset.table.source, validate_keypoints(dataset))
    if is_train and len(tabled) == len(datasets):
        accept(", ".join(entries), validate_training(tabled, cfg.DATASETS.MAX_UNREAD))
    return datasets


def dataset_names(cfg: Config, is_train: bool) -> list[str]:
    """A distinct folder name for each entry: its catalog name, or the split that its path names."""
    entries = _entries(cfg, is_train)
    paths = {e for e in entries if e not in DATASETS and (describe(cfg).classifies or is_path(e))}
    paths |= set(filter(_leaves_its_folder, entries))
    taken = set(entries) - paths
    names = []
    for entry in entries:
        name = entry
        is_held_out = not is_train and _is_divided(cfg, entry)
        if is_held_out or entry in paths:
            short = "val" if is_held_out else _short_name(*parse_entry(entry))
            name = short
            number = 1
            while name in taken:
                number += 1
                name = f"{short}_{number}"
            taken.add(name)
        names.append(name)
    return names


def _leaves_its_folder(name: str) -> bool:
    """Whether a name, if it were joined to a folder's path, could lead out of that folder."""
    path = PureWindowsPath(name)
    return bool(path.anchor) or ".." in path.parts


def with_final_test(cfg: Config) -> Config:
    """A copy of the config whose DATASETS.TEST goes on with the sets of DATASETS.FINAL_TEST."""
    used = set(map(identity, (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST)))
    final = [entry for entry in cfg.DATASETS.FINAL_TEST if identity(entry) not in used]
    return cfg.replaced({"DATASETS.TEST": (*cfg.DATASETS.TEST, *final)})


def classes_of(datasets: Iterable[object]) -> Classes | None:
    """The classes that `build_datasets` gave these data sets. None if all are of a user's kind."""
    for dataset in datasets:
        if isinstance(dataset, TableDataset | LabelledImages):
            return dataset.classes
        if isinstance(dataset, ConcatDataset) and (classes := classes_of(dataset.datasets)):
            return classes
    return None


def check_class_count(cfg: Config, classes: Classes | None) -> None:
    """Refuse a model with too few outputs for `classes`, and warn of one with too many."""
    outputs = describe(cfg)
    room = outputs.class_count(cfg)
    if classes is None or room is None or outputs.classifies:
        return
    given = room + 1
    needed = len(classes) + 1
    message = (
        f"{outputs.class_key} is {given}, but the data has {len(classes)} "
        f"class{'' if len(classes) == 1 else 'es'} plus the background. Set it to {needed}."
    )
    if given < needed:
        raise InputError(message)
    if given > needed and not outputs.guessed_class_keys:
        logger.warning("%s Scoring ignores the extra labels.", message)


def _entries(cfg: Config, is_train: bool) -> Sequence[str]:
    """The entries of DATASETS.TRAIN, or else of DATASETS.TEST."""
    entries: Sequence[str] = cfg.DATASETS.TRAIN if is_train else cfg.DATASETS.TEST
    return entries


def _is_divided(cfg: Config, entry: str) -> bool:
    """Whether an entry is both trained and tested on, and so is divided by DATASETS.HOLD_OUT."""
    sides = cfg.DATASETS.TRAIN, cfg.DATASETS.TEST
    return cfg.DATASETS.HOLD_OUT > 0 and all(identity(entry) in map(identity, s) for s in sides)


def _reserved_tables(cfg: Config) -> tuple[AnnotationTable, ...]:
    """The tables of DATASETS.RESERVED, without those that are trained on or are gone."""
    trained = set(map(identity, cfg.DATASETS.TRAIN))
    entries = (entry for entry in cfg.DATASETS.RESERVED if identity(entry) not in trained)
    return tuple(read_entry(entry) for entry in entries if parse_entry(entry)[0].exists())


def _usable_images(
    cfg: Config, entry: str, table: AnnotationTable, is_train: bool, record: DataRecord | None
) -> NDArray[np.bool_]:
    """Which of an entry's images may be trained on, or without `is_train` be scored, [I]."""
    is_divided = _is_divided(cfg, entry)
    if is_train:
        if record and record.fixes_hold_out and (not is_divided or _has_hold_out_of(table, record)):
            return ~record.has_held_out(table)
        wanted = ~withheld(table, _reserved_tables(cfg))
        if is_divided:
            wanted &= ~_validation_images(cfg, entry, table, record)
        elif table.prelabelled:  # These may be copies of images that are held out elsewhere.
            wanted &= ~_held_out_images(cfg, entry, table, record)
        return wanted
    wanted = np.ones(len(table), bool)
    if is_divided:
        wanted = _validation_images(cfg, entry, table, record) & ~withheld(
            table, _reserved_tables(cfg)
        )
    if table.prelabelled and not cfg.DATASETS.TRUST_PRELABELS:
        wanted &= ~table.is_prelabelled()
        if not wanted.any():
            raise InputError(
                f"The images to score in {table.source} have only a model's pre-labels, which "
                "nobody has changed. Correct them, or if they have all been checked, set "
                "DATASETS.TRUST_PRELABELS True."
            )
    return wanted


def _has_hold_out_of(table: AnnotationTable, record: DataRecord) -> bool:
    """Whether the record is that of a run which held out some of just this table's images."""
    held = record.has_held_out(table)
    return record.fixes_hold_out and bool(held.any() and (held | record.has_trained(table)).all())


def _held_out_images(
    cfg: Config, entry: str, table: AnnotationTable, record: DataRecord | None
) -> NDArray[np.bool_]:
    """Which of a training entry's images are held out, [I].

    The other training entries that are paths count too, since they may have copies.
    """
    entries = {identity(e): e for e in cfg.DATASETS.TRAIN if is_path(e) and e not in DATASETS}
    entries[identity(entry)] = entry
    tables = tuple(table if e == entry else _read_usable(cfg, e) for e in entries.values())
    tested = set(map(identity, cfg.DATASETS.TEST))
    shares = tuple(cfg.DATASETS.HOLD_OUT if key in tested else 0.0 for key in entries)
    division = held_out(tables, shares, _reserved_tables(cfg), record, cfg.DATASETS.TRUST_PRELABELS)
    return division[list(entries).index(identity(entry))]


def _validation_images(
    cfg: Config, entry: str, table: AnnotationTable, record: DataRecord | None
) -> NDArray[np.bool_]:
    """The hold-out of a divided entry, [I]. An entry that can spare no image is refused."""
    if record and _has_hold_out_of(table, record):
        return record.has_held_out(table)
    held = _held_out_images(cfg, entry, table, record)
    if not len(table.labels):
        raise InputError(f"{table.source} has no labelled images. Export it with its labels.")
    if not held.any() and record and record.has_trained(table).any():
        raise InputError(
            f"The weights were trained on the labelled images of {table.source}, or on near "
            'copies, so none can be held out for validation. Label more, or set DATASETS.TEST "()".'
        )
    if not held.any():
        raise InputError(
            f"{table.source} has one labelled image, too few to hold some out for validation. "
            "Copies, frames of one video and pre-labels that nobody has changed do not count. "
            "Label more, or set DATASETS.HOLD_OUT 0."
        )
    return held


def _read_usable(cfg: Config, entry: str) -> AnnotationTable:
    """Read an entry's table, without its incomplete images unless the config keeps those."""
    table = read_entry(entry)
    return table if cfg.DATASETS.KEEP_INCOMPLETE_IMAGES else table.complete()


def _left_out_findings(cfg: Config, dataset: TableDataset, is_train: bool) -> Iterator[Finding]:
    """Warn of near copies of reserved images, and of pre-labelled images that are not scored.

    These are the images that `_usable_images` takes from a data set besides a hold-out, or had to
    leave in it.
    """
    whole = dataset.whole
    cases = {}
    if is_train and cfg.DATASETS.RESERVED:
        is_used = np.isin(whole.file_names, dataset.table.file_names)
        are_near = near_copies_in(whole, _reserved_tables(cfg))
        what = "image, a near copy or a frame of its video is in a validation or test split"
        cases[f"{what}, so it is not trained on"] = are_near & ~is_used
        cases[f"{what}, which inflates AP. Split the data by video or scene"] = are_near & is_used
    elif not (is_train or dataset.is_divided or cfg.DATASETS.TRUST_PRELABELS):
        what = "image has only pre-labels that nobody has changed, so it is not scored"
        cases[what] = whole.is_prelabelled()
    for what, which in cases.items():
        if names := list(compress(whole.file_names, which)):
            yield Finding("warning", what, names)


def _short_name(path: Path, split: str | None) -> str:
    """A name for a data set's results folder: its split, or else the name of its own folder."""
    folder = path.parent.parent if path.parent.name.lower() == "annotations" else path.parent
    return re.sub(r"[^\w.-]+", "_", split or split_name(path) or folder.name).strip("._") or "data"


def build_dataset(
    cfg: Config,
    entry: str,
    is_train: bool,
    transforms: Transforms | None = None,
    record: DataRecord | None = None,
) -> DetectionDataset:
    """Build one entry's data set, with its own classes, and with its images not yet checked.

    A hold-out follows the `record` of the weights that it is for.
    """
    skip_empty = is_train and not cfg.DATALOADER.KEEP_EMPTY_IMAGES
    keep_crowds = is_train and cfg.DATALOADER.KEEP_CROWDS
    steps = list(getattr(transforms, "transforms", ()))  # A data set may edit them in place.
    if entry in DATASETS:
        name = "TableDataset"
        dataset = DATASETS[entry](cfg, is_train, transforms)
    else:
        name, args = _factory_and_arguments(cfg, entry)
        if name == "COCODataset":
            args["remove_images_without_annotations"] = (
                skip_empty and not keep_crowds and cfg.DATALOADER.MIN_KEYPOINTS < 0
            )
        if name == "PascalVOCDataset":
            args["use_difficult"] = not is_train
        dataset = getattr(factories, name)(**args, transforms=transforms)
    if _is_divided(cfg, entry) and not isinstance(dataset, TableDataset):
        raise InputError(
            f"DATASETS.HOLD_OUT cannot divide {entry}, a data set of your own kind. "
            "Set it to 0, and name another in DATASETS.TEST."
        )
    if isinstance(dataset, TableDataset):
        with reading_once():
            dataset.whole = with_provenance(dataset.whole)
            dataset.table = with_provenance(dataset.table)
            if _is_part_of_rotated_set(cfg, entry, dataset.table):
                dataset.table = as_rotated(dataset.table)
            if dataset.table.incomplete and not cfg.DATASETS.KEEP_INCOMPLETE_IMAGES:
                dataset.keep(dataset.table.is_complete())
            wanted = _usable_images(cfg, entry, dataset.table, is_train, record)
        dataset.is_divided = _is_divided(cfg, entry)
        if not wanted.all():
            dataset.keep(wanted)
        if record and cfg.TEST.SKIP_TRAINED and not is_train:
            dataset.keep(~record.has_trained(dataset.table))
        edited = steps != list(getattr(transforms, "transforms", ()))
        dataset.has_own_transforms = edited or dataset.transforms is not transforms
        dataset.pixels = Pixels(cfg.MODEL.BOX_CONVENTION)
        dataset.use_range(intensity_range_of(cfg))
        dataset.use_channels(channels_of(cfg), shown_channels_of(cfg))
        if keep_crowds:
            dataset.keep_crowds = True
        if not is_train and cfg.TEST.KEEP_CROWDS:
            no_crowds = np.zeros_like(dataset.table.crowd)
            dataset.table = dataclasses.replace(dataset.table, crowd=no_crowds)
        if skip_empty and name in _SKIP_EMPTY_IMAGES:
            dataset.drop_empty_images(cfg.DATALOADER.MIN_KEYPOINTS)
    return dataset


def _is_part_of_rotated_set(cfg: Config, entry: str, table: AnnotationTable) -> bool:
    """Whether an entry's upright boxes are to be learned and scored as rotated ones of angle 0.

    They are if a training set has rotated boxes, and is joined with it or is another of its splits.
    """
    if not cfg.MODEL.ROTATED_ON or table.is_rotated or table.has_mask().any():
        return False

    def folder_of(name: str) -> str:
        """The folder that is an entry's source, or that holds its file."""
        place, _ = parse_entry(name)
        return os.path.realpath(place if place.is_dir() else place.parent)

    related = [
        other
        for other in filter(is_path, cfg.DATASETS.TRAIN)
        if entry in cfg.DATASETS.TRAIN or folder_of(other) == folder_of(entry)
    ]
    return any(read_entry(name).is_rotated for name in related if parse_entry(name)[0].exists())


def read_labelled_images(cfg: Config, entry: str, is_train: bool) -> LabelledImages:
    """One entry's data set for a classifier, with its own classes."""
    if entry in DATASETS:
        registered = DATASETS[entry](cfg, is_train, None)
        items = [(registered, index) for index in range(len(registered))]
        return LabelledImages(
            items, np.asarray(registered.targets, np.int64), tuple(registered.classes)
        )
    folder = Path(entry).expanduser()
    form = next(form for form in CLASSIFIER_FORMATS if form.recognises(folder))
    return form.read(folder, "train" if is_train else "test")


def build_labelled_images(
    cfg: Config, entries: Sequence[str], is_train: bool, classes: Classes | None
) -> LabelledImages:
    """Build and check a classifier's data set, which joins all these entries.

    It is labelled by `classes`, or else by the union of the entries' own.
    """
    if not entries:
        raise InputError("DATASETS.TRAIN is empty. Name a folder of class folders there.")
    if len(cfg.INPUT.CHANNELS) > 3:
        raise InputError("Only detectors take more than three INPUT.CHANNELS. Choose one to three.")
    parts = [read_labelled_images(cfg, entry, is_train) for entry in entries]
    names = (classes or Classes.union(part.classes for part in parts)).names
    for entry, part in zip(entries, parts, strict=True):
        logger.info("%s: %d images of %d classes", entry, len(part), len(part.names))
        accept(entry, find_near_names([*names, *part.names]))
        if error := unknown_class(entry, part, names):
            raise InputError(error)
    given = cfg.MODEL.CLASSIFIER.NUM_CLASSES
    if given < len(names):
        raise InputError(
            f"MODEL.CLASSIFIER.NUM_CLASSES is {given}, but the data has {len(names)} classes. "
            f"Set it to {len(names)}."
        )
    dataset = LabelledImages.joined(parts, names)
    dataset = dataclasses.replace(
        dataset, intensity_range=intensity_range_of(cfg), channels=channels_of(cfg)
    )
    if not cfg.DATALOADER.ON_DEVICE:  # Else they are all about to be decoded.
        step = math.ceil(len(dataset) / _CHECKED_FILES)
        for item in dataset.items[::step]:
            if isinstance(item, str):
                check_image(item, None, dataset.channels)
    return dataset


def unknown_class(entry: str, images: LabelledImages, names: Sequence[str]) -> str:
    """An error message if the images have a class that is not among `names`, and otherwise ""."""
    if unknown := sorted(set(images.names) - set(names)):
        return (
            f"{entry} has the class {unknown[0]!r}, which the model was not trained on. "
            "Name the class folders alike in all splits."
        )
    return ""


def _factory_and_arguments(cfg: Config, entry: str) -> tuple[str, dict[str, object]]:
    """The name of the class in `data.datasets` that reads an entry, and the arguments for it."""
    if is_path(entry):
        path, split = parse_entry(entry)
        form = format_of(path)
        if form.factory:
            return form.factory(path, split)
        return "TableDataset", {"table": read_entry(entry)}
    if os.path.isabs(entry):
        path, _ = parse_entry(entry)
        if not os.path.exists(path):
            raise InputError(f"{path} does not exist. If the data has moved, name it with --data.")
    if follows_detectron2(cfg) and DEFAULTS["PATHS_CATALOG"] == cfg.PATHS_CATALOG:
        found = dataset_named(entry)
    else:
        found = load_catalog(cfg).DatasetCatalog.get(entry)
    name = found["factory"]
    if not hasattr(factories, name):
        raise InputError(
            f"The catalog gives {entry} the factory {name}, which {factories.__name__} lacks. "
            "Set it as an attribute of that package."
        )
    return name, dict(found["args"])


def _log_contents(dataset: TableDataset) -> None:
    """Log how many images, objects and classes a data set has."""
    table = dataset.table
    logger.info(
        "%s: %d images (%d used) in %s; %d objects, %.1f%% of them crowds; %d classes",
        table.source,
        len(table),
        len(dataset),
        table.root,
        len(table.labels),
        100 * table.crowd.sum() / max(1, len(table.labels)),
        len(table.classes),
    )


def follow_classes(dataset: object, classes: Classes | None, is_train: bool) -> None:
    """Relabel a data set that a script made, in place, to match a model's `classes` by name."""
    if isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            follow_classes(part, classes, is_train)
    elif classes and isinstance(dataset, TableDataset):
        current = dataset.classes
        if not is_train:
            classes = dataset.respelled(classes)
        classes = classes.with_keypoints_of([current])
        if (current.names, current.keypoints) != (classes.names, classes.keypoints):
            dataset.use_classes(classes)
            accept(dataset.table.source, validate(dataset, is_train))
