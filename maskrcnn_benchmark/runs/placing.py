"""Which folder `train --data` uses: one whose run it goes on with, or else a new one."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum
from itertools import count
from pathlib import Path

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.config.settings import Origin, Settings
from maskrcnn_benchmark.data.catalog import build_dataset, read_labelled_images
from maskrcnn_benchmark.data.formats.entries import identity
from maskrcnn_benchmark.data.formats.format import LabelledImages
from maskrcnn_benchmark.data.given_data import Data, paths_of
from maskrcnn_benchmark.data.record import DataRecord
from maskrcnn_benchmark.data.splits import parse_entry
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.runs.plan import Plan
from maskrcnn_benchmark.runs.resume import CONFIG_FILE, EarlierRun
from maskrcnn_benchmark.runs.settings import for_resuming
from maskrcnn_benchmark.weights.changes import (
    ENVIRONMENT_KEYS,
    LENGTHENING_KEYS,
    NOT_INHERITED,
    Changes,
)
from maskrcnn_benchmark.weights.run_folder import RunFolder

Chooser = Callable[[Plan], None]
"""Adds a new run's choices to a plan that has only its data."""

_HEAD_KEYS = ("MODEL.MASK_ON", "MODEL.KEYPOINT_ON", "MODEL.ROTATED_ON")
_CHANNEL_KEYS = ("INPUT.CHANNELS", "INPUT.SHOWN_CHANNELS", "INPUT.CHANNEL_SHARES")
_MOST_NAMED = 3
"""The most data sets whose names go into the name of a run's folder."""


class _Match(IntEnum):
    """How well a command suits an earlier run. Lower is better."""

    REPEATS = 0
    GOES_ON = 1
    OTHER_RUN = 2


def place(plan: Plan, data: Data, choose: Chooser) -> Plan:
    """Complete a plan that has only its data, with a folder and a run's settings or new ones."""
    cfg = plan.cfg
    if cfg.OUTPUT_DIR == "." and not plan.is_given("OUTPUT_DIR"):
        return _place_by_data(plan, Path("runs", _name_of(data)), choose)
    run = _run_in(Path(cfg.OUTPUT_DIR), cfg) if cfg.OUTPUT_DIR else None
    if run is None:
        choose(plan)
        return plan
    if side := _differing_side(run, _record(cfg), cfg):
        raise run.other_data_error(side)
    return _resumed(plan, run, choose)


def _place_by_data(plan: Plan, first: Path, choose: Chooser) -> Plan:
    """Resume the run in `first` or a namesake that suits the command best, or take a free one."""
    cfg = plan.cfg
    found = (_run_in(folder, cfg) for folder in RunFolder(first).namesakes())
    runs = [run for run in found if run]
    record = _record(cfg) if runs else DataRecord()
    on_this_data = [run for run in runs if not _differing_side(run, record, cfg)]

    options = []
    for run in reversed(on_this_data):
        resumed = _resumed(plan, run, choose)
        resumed.choose({"OUTPUT_DIR": str(run.folder)})
        match = _match(run, resumed)
        if match is not _Match.OTHER_RUN:
            options.append((match, resumed))
    if options:
        return min(options, key=lambda option: option[0])[1]

    folder = _free_folder(first, taken=[run.folder for run in runs])
    plan.choose({"OUTPUT_DIR": str(folder)})
    if runs:
        cause = "this data with other settings" if on_this_data else "other data"
        last = (on_this_data or runs)[-1]
        plan.notes.append(f"{last.folder} holds a run on {cause}, so this one goes to {folder}.")
    choose(plan)
    return plan


def _free_folder(first: Path, taken: Sequence[Path]) -> Path:
    """The first of the folders NAME, NAME-2, NAME-3 and so on that is not taken."""
    if first not in taken:
        return first
    namesakes = (first.with_name(f"{first.name}-{number}") for number in count(2))
    return next(folder for folder in namesakes if folder not in taken)


def _run_in(folder: Path, cfg: Config) -> EarlierRun | None:
    """The description of a folder's run. There may be many, so their tensors are let go at once."""
    run = EarlierRun.at(folder, cfg)
    return run.without_tensors() if run else None


def _name_of(data: Data) -> str:
    """A name for a run's folder: those of its first data sets' folders, as in `old+new`."""
    names = list(dict.fromkeys(map(_folder_name, paths_of(data))))
    return "+".join(names[:_MOST_NAMED])


def _folder_name(given: str) -> str:
    """The name of the data set's folder at or above a path. `annotations` is only a part of one."""
    path = Path(given).expanduser().resolve()
    folders = [part for part in (path, *path.parents) if part.is_dir()]
    return next(part.name for part in folders if part.name.lower() != "annotations")


def _record(cfg: Config) -> DataRecord:
    """The record that a new run on the config's data would have."""
    training = _datasets(cfg, cfg.DATASETS.TRAIN, is_train=True)
    testing = _datasets(cfg, cfg.DATASETS.TEST, is_train=False)
    return DataRecord.of(training, testing, DataRecord())


def _datasets(cfg: Config, entries: Sequence[str], is_train: bool) -> Sequence[object]:
    """The data sets of these entries. A classifier's are joined into one, as its loader does."""
    if not describe(cfg).classifies:
        return [build_dataset(cfg, entry, is_train) for entry in entries]
    parts = [read_labelled_images(cfg, entry, is_train) for entry in entries]
    if len(parts) < 2:
        return parts
    return [LabelledImages.joined(parts, sorted({name for part in parts for name in part.names}))]


def _differing_side(run: EarlierRun, record: DataRecord, cfg: Config) -> str:
    """The side, "training" or "test", on which the run has other data. "" if there is none."""
    if run.record.training:
        if record.differs(run.record, "training"):
            return "training"
        return "test" if record.differs(run.record, "testing") else ""
    # A run without a record has only its paths. If those are gone, the data may have moved.
    stored = [identity(entry)[0] for entry in run.settings.get("DATASETS.TRAIN", ())]
    given = [identity(entry)[0] for entry in cfg.DATASETS.TRAIN]
    is_nested = any(
        os.path.commonpath([old, new]) in (old, new)
        for old in filter(os.path.isabs, stored)
        for new in filter(os.path.isabs, given)
    )
    return "training" if any(map(os.path.exists, stored)) and not is_nested else ""


def _resumed(plan: Plan, run: EarlierRun, choose: Chooser) -> Plan:
    """A copy of the plan that goes on with the run.

    Without a config file, the run's stored settings take the place of a recipe and of all choices.
    """
    plan = plan.copy()
    plan.choose(_validation_data_of(run, plan), Origin.RUN)
    if plan.request.file or not run.settings:
        if run.settings and not run.settings.get("INPUT.TILE_SCALE"):
            # Whether to train on tiles is decided once, when a run starts.
            plan.choose({"INPUT.TILE_SCALE": 0.0}, Origin.RUN)
        choose(plan)
        # So are the heads and the channels.
        chosen = [key for key in (*_HEAD_KEYS, *_CHANNEL_KEYS) if key in plan.request.choices]
        stored = dict.fromkeys(_CHANNEL_KEYS, ()) | dict(run.settings)
        plan.choose({key: stored[key] for key in chosen if key in stored}, Origin.RUN)
        return plan

    request = plan.request
    last_command = run.commands[-1] if run.commands else {}
    chosen_anew = {*NOT_INHERITED, *(request.choices.keys() - last_command.keys())}
    chosen_anew.discard("DATASETS.HOLD_OUT")
    inherited = flatten(plan.cfg).keys() - chosen_anew
    # What the last command gave is among the stored settings already, and may have been scaled.
    overrides = []
    for key, value in dict(zip(request.given_keys, request.overrides[1::2], strict=True)).items():
        if key in ENVIRONMENT_KEYS or last_command.get(key) != str(value):
            overrides += [key, value]
    plan.request = replace(
        request,
        stored={key: value for key, value in run.settings.items() if key in inherited},
        choices={key: choice for key, choice in request.choices.items() if key in chosen_anew},
        overrides=overrides,
    )
    plan.notes.append(f"The settings are those of the run in {run.folder}.")
    return plan


def _validation_data_of(run: EarlierRun, plan: Plan) -> dict[str, object]:
    """The run's validation data, if a new run on its data would hold images out of other sets."""
    old_train = run.settings.get("DATASETS.TRAIN", ())
    old_test = run.settings.get("DATASETS.TEST", ())
    new_train = plan.request.choices["DATASETS.TRAIN"].value
    new_test = plan.request.choices["DATASETS.TEST"].value
    share = run.settings.get("DATASETS.HOLD_OUT", 0.0)
    was_divided = {*old_train} & {*old_test} if share else set()
    is_same = len(was_divided) == len({*new_train} & {*new_test})
    if is_same or not old_test or len(old_train) != len(new_train):
        return {}
    moved = dict(zip(old_train, new_train, strict=True))
    entries = [moved.get(entry, entry) for entry in old_test]
    entries = [entry for entry in entries if parse_entry(entry)[0].exists()]
    return {"DATASETS.TEST": entries, "DATASETS.HOLD_OUT": share}


def _match(run: EarlierRun, resumed: Plan) -> _Match:
    """How well the command of the `resumed` plan suits the run."""
    command = resumed.command or {}
    settings = for_resuming(resumed.settings, run)
    changes = run.changes(settings.cfg)
    given = {*command, *ENVIRONMENT_KEYS}
    repeats_all_keys = any(earlier.keys() <= given for earlier in run.commands or [{}])
    if repeats_all_keys and not changes:
        return _Match.REPEATS
    # Rescaling hides a value's origin. It explains a change only if the batch size changed.
    origins = settings if "SOLVER.IMS_PER_BATCH" in changes else resumed.settings
    if CONFIG_FILE in command and _is_other_config(run, origins, changes):
        return _Match.OTHER_RUN
    if run.is_finished:
        only_lengthens = repeats_all_keys and changes.keys() <= set(LENGTHENING_KEYS)
        goes_on = only_lengthens and run.is_lengthened(changes, settings.cfg)
    else:
        goes_on = changes.keys().isdisjoint({"MODEL.WEIGHT", "DATASETS.HOLD_OUT"})
    return _Match.GOES_ON if goes_on else _Match.OTHER_RUN


def _is_other_config(run: EarlierRun, settings: Settings, changes: Changes) -> bool:
    """Whether the command's config file changes more than the run's length, whatever its name."""
    overridden = {key for command in run.commands for key in command}
    keys = changes.keys() - overridden - set(LENGTHENING_KEYS)
    return any(settings.origin(key) in (Origin.FILE, Origin.DEFAULT) for key in keys)
