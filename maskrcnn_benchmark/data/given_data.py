"""What the paths that the user gives stand for, alike in `check`, `train`, `test` and `convert`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path

from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import follows_detectron2
from maskrcnn_benchmark.data.checks.findings import Finding, accept
from maskrcnn_benchmark.data.checks.leaks import mistaken_splits, untrained_folder
from maskrcnn_benchmark.data.checks.ledger import ledger, refusal
from maskrcnn_benchmark.data.checks.predictions import predictions_as_labels
from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.data.formats.entries import find_classifier_splits, identity, read_entry
from maskrcnn_benchmark.data.formats.foreign import TEXTS, holds_labels
from maskrcnn_benchmark.data.formats.pairing import tree_of
from maskrcnn_benchmark.data.formats.parsing import folders_in
from maskrcnn_benchmark.data.formats.survey import Source, Survey, survey
from maskrcnn_benchmark.data.hold_out import HOLD_OUT, copies_in, held_out
from maskrcnn_benchmark.data.record import DataRecord
from maskrcnn_benchmark.data.splits import SPLITS, parse_entry, split_named
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import describe, name_classes
from maskrcnn_benchmark.structures.classes import Classes

Data = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
"""The path of a data set, or those of several."""


def paths_of(data: Data) -> list[str]:
    """The given paths as a list, each once however it is spelled. An empty list is refused."""
    given = [data] if isinstance(data, str | os.PathLike) else data
    paths: dict[tuple[str, str | None], str] = {}
    for path in given:
        place, split = parse_entry(path)
        paths.setdefault((os.path.realpath(place), split), os.fspath(path))
    if not paths:
        raise InputError("The list of data sets is empty. Name at least one.")
    return list(paths.values())


@dataclass(frozen=True)
class GivenData:
    """The data found under the user's paths, and which of it trains, validates and tests.

    A source is one split of one data set.
    """

    surveys: list[Survey]
    """What was found under each path."""
    findings: list[Finding]
    """The findings about the files, such as those that no data set claims."""
    trusts_prelabels: bool
    keeps_incomplete: bool

    @staticmethod
    def at(data: Data, cfg: Config) -> "GivenData":
        """Survey the data at these paths.

        Call it within `reading_once`, along with whatever else reads the same data.
        """
        surveys = [survey(path) for path in paths_of(data)]
        findings = [finding for found in surveys for finding in _file_findings(found, cfg)]
        return GivenData(
            surveys, findings, cfg.DATASETS.TRUST_PRELABELS, cfg.DATASETS.KEEP_INCOMPLETE_IMAGES
        )

    @property
    def found(self) -> Survey:
        """The only survey, for commands that take just one path."""
        (found,) = self.surveys
        return found

    @cached_property
    def sources(self) -> list[Source]:
        """The sources under all the paths. One that lies under two of them counts once."""
        sources: dict[tuple[str, str | None], Source] = {}
        for found in self.surveys:
            for source in found.sources:
                sources.setdefault(identity(source.entry), source)
        return list(sources.values())

    @property
    def training(self) -> list[Source]:
        """The sources to train on: the "train" splits, or else the "val" or the "test" splits."""
        first = min((source.split for source in self.sources), key=SPLITS.index)
        return [source for source in self.sources if source.split == first]

    @property
    def others(self) -> list[Source]:
        """The sources that have labels and are not trained on."""
        return [s for s in self.sources if s not in self.training and s.has_labels]

    @cached_property
    def reserved(self) -> list[Source]:
        """The validation and test splits, whose images are never trained on.

        One that has all the training images only repeats them, and is no split.
        """
        training = [source.table for source in self.training if source.table]
        return [
            source
            for source in self.sources
            if source.table and source not in self.training
            if not all(copies_in(table, (source.table,)).all() for table in training)
        ]

    def to_score(self, split: str) -> list[Source]:
        """The sources of a split that have truth to score against."""
        sources = [s for s in self.reserved if s.split == split and s.has_labels]
        return [s for s in sources if self.trusts_prelabels or not _is_only_prelabels(s)]

    def to_divide(self) -> list[Source]:
        """The training sources that need a hold-out, since their path has no validation split.

        A path with such a split and nothing to train on validates all the others.
        """
        training = set(self.training)
        validation = set(self.to_score("val"))
        validated = [found for found in self.surveys if not validation.isdisjoint(found.sources)]
        if any(training.isdisjoint(found.sources) for found in validated):
            return []
        return [s for s in self.training if not any(s in found.sources for found in validated)]

    def held_counts(self) -> dict[Source, int]:
        """How many images a hold-out takes from each source of `to_divide` that can spare any."""
        divided = self.to_divide()
        if not divided:
            return {}
        tables = {source: source.table for source in self.training if source.table is not None}
        if not self.keeps_incomplete:
            tables = {source: table.complete() for source, table in tables.items()}
        if not tables:
            return {}
        shares = tuple(HOLD_OUT if source in divided else 0.0 for source in tables)
        reserved = tuple(source.table for source in self.reserved if source.table)
        held = held_out(tuple(tables.values()), shares, reserved, None, self.trusts_prelabels)
        counts = {}
        for (source, table), is_held in zip(tables.items(), held, strict=True):
            is_scored = is_held & (self.trusts_prelabels | ~table.is_prelabelled())
            counts[source] = int(is_scored.sum())
        return {source: count for source, count in counts.items() if count}

    def training_findings(self) -> list[Finding]:
        """All findings that matter for training on this data, such as misnamed splits."""
        findings = []
        for found in self.surveys:
            findings += [*untrained_folder(found), *mistaken_splits(found)]
        return [
            *findings,
            *self._missing_class_findings(),
            *self._unscored_findings(),
            *self.findings,
        ]

    def _unscored_findings(self) -> Iterator[Finding]:
        """Warn of the labels that are not scored, since they would flatter the model."""
        for source in self.others:
            if source.table and source not in self.reserved:
                what = f"{source.split}: has all the training images, and is not scored"
                yield Finding("warning", what, [source.entry])
        if self.trusts_prelabels:
            return
        for source in filter(_is_only_prelabels, self.reserved):
            what = f"{source.split}: has only pre-labels that nobody has changed, and is not scored"
            yield Finding("warning", what, [source.entry])
        tables = [source.table for source in self.training if source.table]
        names = [n for table in tables for n in compress(table.file_names, table.is_prelabelled())]
        if names:
            what = "image has only pre-labels that nobody has changed: trained on, but never scored"
            yield Finding("warning", what, names)

    def _missing_class_findings(self) -> Iterator[Finding]:
        """Say what it means that a path's training data lacks classes that another path has.

        Classes are joined by name, so one data set may show what only another one labels.
        """
        listed = {}
        drawn = {}
        for found in self.surveys:
            tables = [s.table for s in self.training if s.table and s in found.sources]
            names = {t.classes.names[n - 1] for t in tables for n in set(t.labels.tolist())}
            if names:  # Else its images are background for every class.
                drawn[found.top] = names
                listed[found.top] = {name for table in tables for name in table.classes.names}
        for path, names in listed.items():
            if missing := sorted(set().union(*listed.values()) - names):
                what = f"{path} lacks classes of the other data, so it is no background for them"
                yield Finding("note", what, missing)
            if empty := sorted(set().union(*drawn.values()) & (names - drawn[path])):
                what = (
                    f"{path} lists classes of the other data without objects, so it is background "
                    "for them. If they are only unlabelled there, remove them from its list"
                )
                yield Finding("warning", what, empty)

    def training_settings(self) -> dict[str, object]:
        """The DATASETS keys to train on the data. Without a `val`, images are held out."""
        scored = {*self.to_score("val"), *self.held_counts()}
        settings: dict[str, object] = {
            "DATASETS.TRAIN": _entries(self.training),
            "DATASETS.TEST": _entries([source for source in self.sources if source in scored]),
            "DATASETS.FINAL_TEST": _entries(self.to_score("test")),
            "DATASETS.RESERVED": _entries(self.reserved),
        }
        if len(self.surveys) > 1 and len(scored) > 1:
            settings["SOLVER.BEST_BY_MEAN"] = True
        if self.to_divide():
            settings["DATASETS.HOLD_OUT"] = HOLD_OUT
        return settings


def _is_only_prelabels(source: Source) -> bool:
    """Whether a source has pre-labels, and no object that a person has drawn or checked."""
    if source.table is None or not source.table.prelabelled:
        return False
    return bool(source.table.is_prelabelled()[source.table.object_rows()].all())


def _file_findings(found: Survey, cfg: Config) -> list[Finding]:
    """The findings about the files under one path. A path without annotations is refused."""
    findings = ledger(found, cfg.DATASETS.MAX_UNREAD)
    if not found.sources:
        raise InputError(refusal(found.top, findings))
    if not cfg.DATASETS.PREDICTIONS_AS_LABELS:
        findings += predictions_as_labels(found)
    first = found.sources[0].split
    return findings + [
        Finding("note", f"{source.split}: has no labels, and is not used", [source.entry])
        for source in found.sources
        if source.split != first and not source.has_labels
    ]


def settings_to_score(
    data: Data, cfg: Config, record: DataRecord | None = None
) -> dict[str, object]:
    """The config keys and values that make a model be scored on the data at all these paths."""
    return _merge_settings([_settings_to_score(path, cfg, record) for path in paths_of(data)])


def _merge_settings(settings: Sequence[dict[str, object]]) -> dict[str, object]:
    """Merge the settings of several paths: all their entries, and each switch that any turns on."""
    merged: dict[str, object] = {}
    for of_path in settings:
        for key, value in of_path.items():
            earlier = merged.get(key)
            if isinstance(value, list):
                entries = earlier if isinstance(earlier, list) else []
                merged[key] = list(dict.fromkeys([*entries, *value]))
            else:
                merged[key] = earlier or value
    return merged


def _settings_to_score(path: str, cfg: Config, record: DataRecord | None) -> dict[str, object]:
    """The config keys and values that make a model be scored on the data at one path.

    Every labelled split but the training one is scored, or else the only one. Labels that say that
    there are no objects count, since they show the false positives. If the only split has images
    that were held out from the weights, the trained ones are left out.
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
    sources = labelled or given.training
    prelabels = [] if given.trusts_prelabels else list(filter(_is_only_prelabels, sources))
    if 0 < len(prelabels) < len(sources):  # If they are all there is, they are refused later.
        what = "split has only pre-labels that nobody has changed, and is not scored"
        accept(path, [Finding("warning", what, _entries(prelabels))])
        sources = [source for source in sources if source not in prelabels]
    entries = _entries(sources)
    accept(path, [f for f in given.findings if f.level != "note" or not set(entries) & {*f.cases}])
    settings: dict[str, object] = {"DATASETS.TEST": entries}
    if record and record.trained:
        _, named_split = parse_entry(path)
        was_divided = False
        if not labelled and not named_split:
            was_divided = any(record.has_held_out(s.table).any() for s in sources if s.table)
        settings |= {"DATASETS.HOLD_OUT": 0.0, "TEST.SKIP_TRAINED": was_divided}
    return settings


def with_test_data(
    cfg: Config, data: Data | None, overrides: Sequence[object], record: DataRecord
) -> Config:
    """A copy of a model's config for scoring it, with the overrides applied.

    Its DATASETS.TEST is that of the overrides, or else of the `data`, or else the config's own.
    """
    is_named = "DATASETS.TEST" in overrides[::2]
    of_the_run: dict[str, object] = {"DATASETS.FINAL_TEST": ()}
    if data or is_named:  # What a run's user vouched for was that run's data.
        of_the_run["DATASETS.TRUST_PRELABELS"] = False
        of_the_run["DATASETS.PREDICTIONS_AS_LABELS"] = False
        of_the_run["DATASETS.UNLABELLED_AS_BACKGROUND"] = False
    cfg = cfg.replaced(of_the_run).overridden(overrides)
    if is_named:  # A set that the user names is scored whole.
        cfg = cfg.replaced({"DATASETS.HOLD_OUT": 0.0})
    elif data:
        cfg = cfg.replaced(settings_to_score(data, cfg, record))
    cfg = cfg.overridden(overrides)
    if not cfg.DATASETS.TEST:
        raise InputError("There is nothing to evaluate on. Give --data, or DATASETS.TEST.")
    return cfg


def classifier_settings(data: Data) -> dict[str, object]:
    """DATASETS.TRAIN and DATASETS.TEST for a classifier, from the folders at these paths."""
    splits = map(find_classifier_splits, paths_of(data))
    return _merge_settings(
        [{"DATASETS.TRAIN": [str(train)], "DATASETS.TEST": [str(test)]} for train, test in splits]
    )


def classifier_folders(path: str | os.PathLike[str]) -> tuple[Path, Path] | None:
    """The training and test folders, if the data is a classifier's and has no label files."""
    try:
        folders = find_classifier_splits(path)
    except InputError:
        return None
    train, test = folders
    classes = {folder.name.lower() for folder in folders_in(train)}
    if train != test and (len(classes) < 2 or "images" in classes):
        return None
    found = survey(path)
    unread = [case for f in ledger(found, 1) if f.level == "warning" for case in f.cases]
    unread += (file for file in tree_of(found.top).paths(*TEXTS) if holds_labels(Path(file)))
    inside = tuple(os.path.join(folder, "") for folder in folders)
    return None if found.sources or any(case.startswith(inside) for case in unread) else folders


def _entries(sources: Sequence[Source]) -> list[str]:
    """The entry by which DATASETS.TRAIN or DATASETS.TEST would name each source."""
    return [source.entry for source in sources]


def given_classes(cfg: Config, by_id: bool) -> Classes | None:
    """The classes that MODEL.CLASS_NAMES lists, or those of the data at the path that it names.

    `by_id` sorts a data set's classes by their ids. None if the key is empty.
    """
    names = tuple(cfg.MODEL.CLASS_NAMES)
    if len(names) == 1 and (os.sep in names[0] or Path(names[0]).expanduser().exists()):
        with reading_once():
            entries = _entries(GivenData.at(names[0], cfg).training)
            classes = Classes.union(read_entry(entry).classes for entry in entries)
        return classes.by_id() if by_id else classes
    if len(set(names)) < len(names):
        raise InputError("MODEL.CLASS_NAMES has a name twice. Give each class its own.")
    return Classes(names, tuple(range(1, len(names) + 1))) if names else None


def name_given_classes(cfg: Config, model: nn.Module) -> None:
    """Give a model the class names of MODEL.CLASS_NAMES, if any. Their number must fit it."""
    if classes := given_classes(cfg, follows_detectron2(cfg)):
        count = describe(cfg).class_count(cfg)
        if len(classes) != count:
            raise InputError(
                f"MODEL.CLASS_NAMES gives {len(classes)} classes, but the model has {count}. "
                "List them all in order, as in \"('cat', 'dog')\"."
            )
        name_classes(model, classes)
