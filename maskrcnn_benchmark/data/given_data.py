"""What a path that the user gives stands for, alike in `check`, `train`, `test` and `convert`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import follows_detectron2
from maskrcnn_benchmark.data.checks.findings import Finding, accept
from maskrcnn_benchmark.data.checks.leaks import mistaken_splits, untrained_folder
from maskrcnn_benchmark.data.checks.ledger import ledger
from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.data.formats.entries import NAMES, find_classifier_splits, read_entry
from maskrcnn_benchmark.data.formats.parsing import folders_in
from maskrcnn_benchmark.data.formats.survey import Source, Survey, survey
from maskrcnn_benchmark.data.record import DataRecord
from maskrcnn_benchmark.data.splits import HOLD_OUT, held_out, parse_entry, split_named
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import describe, name_classes
from maskrcnn_benchmark.structures.classes import Classes


@dataclass(frozen=True)
class GivenData:
    found: Survey
    findings: list[Finding]
    """About the files that no data set claims."""

    @staticmethod
    def at(path: str | os.PathLike[str], cfg: Config) -> "GivenData":
        """Call it within `reading_once`, along with whatever else reads the same data."""
        found = survey(path)
        findings = ledger(found, cfg.DATASETS.MAX_UNREAD)
        if not found.sources:
            causes = "".join(f" Here, a {f}." for f in findings if f.level == "warning")
            raise InputError(
                f"Found no annotations in {path}.{causes} The known formats are {NAMES}. For a "
                "classifier, sort the images into train/CLASS/ and val/CLASS/, and train with a "
                "--config-file in pretrain/."
            )
        first = found.sources[0].split
        findings += [
            Finding("note", f"{source.split}: has no labels, and is not used", [source.entry])
            for source in found.sources
            if source.split != first and not source.has_labels
        ]
        return GivenData(found, findings)

    @property
    def training(self) -> list[Source]:
        """The training split, or else the first that there is."""
        return self.found.of_split(self.found.sources[0].split)

    @property
    def others(self) -> list[Source]:
        """The remaining sources that have labels."""
        return [s for s in self.found.sources if s not in self.training and s.has_labels]

    def held_counts(self) -> dict[Source, int]:
        """The images that a hold-out takes from each source: none if it is too small to divide."""
        tables = {source: source.table for source in self.training if source.table is not None}
        held = held_out([*tables.values()], [HOLD_OUT] * len(tables)) if tables else []
        return {source: int(own.sum()) for source, own in zip(tables, held, strict=True)}

    def training_findings(self) -> list[Finding]:
        return [*untrained_folder(self.found), *mistaken_splits(self.found), *self.findings]

    def training_settings(self) -> dict[str, Any]:
        """The DATASETS keys to train on the data. Without a `val`, images are held out."""
        settings: dict[str, Any] = {"DATASETS.TRAIN": _entries(self.training)}
        if validation := [source for source in self.others if source.split == "val"]:
            return settings | {"DATASETS.TEST": _entries(validation)}
        divisible = [source for source, count in self.held_counts().items() if count]
        return settings | {"DATASETS.TEST": _entries(divisible), "DATASETS.HOLD_OUT": HOLD_OUT}


def settings_to_score(
    path: str | os.PathLike[str], cfg: Config, record: DataRecord | None = None
) -> dict[str, Any]:
    """Every labelled split but the training one is scored, or else the only one.

    Labels that say that there are no objects count, since they show the false positives. If the
    only split has images that were held out from the weights, the trained ones are left out.
    """
    if describe(cfg).classifies:
        place = parse_entry(path)[0]
        inner = folders_in(place)
        are_classes = len(inner) > 1 and not any(split_named(folder.name) for folder in inner)
        return {"DATASETS.TEST": [str(place)]} if are_classes else classifier_settings(path)
    with reading_once():
        given = GivenData.at(path, cfg)
    tests = [source for source in given.found.sources if source.split != "train"]
    labelled = [source for source in tests if source.has_labels or source.states_no_objects]
    entries = _entries(sources := labelled or given.training)
    accept(path, [f for f in given.findings if f.level != "note" or not set(entries) & {*f.cases}])
    settings: dict[str, Any] = {"DATASETS.TEST": entries}
    if record and record.trained:
        tables = (s.table for s in sources if s.table and not labelled and not parse_entry(path)[1])
        was_divided = any(record.has_held_out(table).any() for table in tables)
        settings |= {"DATASETS.HOLD_OUT": 0.0, "TEST.SKIP_TRAINED": was_divided}
    return settings


def choose_test_data(
    cfg: Config, path: str | os.PathLike[str] | None, overrides: Sequence[Any], record: DataRecord
) -> None:
    """Set DATASETS.TEST from the overrides, or else from the data at `path`, or else keep it."""
    if "DATASETS.TEST" in overrides[::2]:  # A set that the user names is scored whole.
        cfg.DATASETS.HOLD_OUT = 0.0
    elif path:
        cfg.merge_from_other_cfg(settings_to_score(path, cfg, record))
    cfg.merge_from_list(overrides)
    if not cfg.DATASETS.TEST:
        raise InputError("There is nothing to evaluate on. Give --data, or DATASETS.TEST.")


def classifier_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    train, test = find_classifier_splits(path)
    return {"DATASETS.TRAIN": [str(train)], "DATASETS.TEST": [str(test)]}


def classifier_folders(path: str | os.PathLike[str]) -> tuple[Path, Path] | None:
    """The training and test folders, if the data is a classifier's and has no label files."""
    try:
        train, test = folders = find_classifier_splits(path)
    except InputError:
        return None
    classes = {folder.name.lower() for folder in folders_in(train)}
    if train != test and (len(classes) < 2 or "images" in classes):
        return None
    found = survey(path)
    unread = (case for f in ledger(found, 1) if f.level == "warning" for case in f.cases)
    inside = tuple(os.path.join(folder, "") for folder in folders)
    return None if found.sources or any(case.startswith(inside) for case in unread) else folders


def _entries(sources: Sequence[Source]) -> list[str]:
    return [source.entry for source in sources]


def given_classes(cfg: Config, by_id: bool) -> Classes | None:
    """Those of MODEL.CLASS_NAMES: the names themselves, or those of the data at that path."""
    names = tuple(cfg.MODEL.CLASS_NAMES)
    if len(names) == 1 and (os.sep in names[0] or Path(names[0]).expanduser().exists()):
        with reading_once():
            entries = _entries(GivenData.at(names[0], cfg).training)
            classes = Classes.union(read_entry(entry).classes for entry in entries)
        return classes.by_id() if by_id else classes
    if len(set(names)) < len(names):
        raise InputError("MODEL.CLASS_NAMES has a name twice. Give each class its own.")
    return Classes(names, tuple(range(1, len(names) + 1))) if names else None


def name_given_classes(cfg: Config, model: Any) -> None:
    if classes := given_classes(cfg, follows_detectron2(cfg)):
        if len(classes) != (count := describe(cfg).class_count(cfg)):
            raise InputError(
                f"MODEL.CLASS_NAMES gives {len(classes)} classes, but the model has {count}. "
                "List them all in order, as in \"('cat', 'dog')\"."
            )
        name_classes(model, classes)
