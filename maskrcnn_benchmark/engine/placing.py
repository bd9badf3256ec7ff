"""Which folder `train --data` uses: one whose run it goes on with, or else a new one."""

import os
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import fitted_input
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.data.catalog import build_dataset, read_labelled_images
from maskrcnn_benchmark.data.formats.entries import identity
from maskrcnn_benchmark.data.formats.format import LabelledImages
from maskrcnn_benchmark.data.given_data import Data, paths_of
from maskrcnn_benchmark.data.record import DataRecord
from maskrcnn_benchmark.data.splits import parse_entry
from maskrcnn_benchmark.engine.assembly import own_copy
from maskrcnn_benchmark.engine.plan import CONFIG_FILE, Plan
from maskrcnn_benchmark.engine.resuming import CIRCUMSTANCES, LENGTHENING, NOT_INHERITED, EarlierRun
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.weights.run_folder import RunFolder
from maskrcnn_benchmark.weights.trained import match_conventions

_MOST_NAMED = 3


def place(plan: Plan, data: Data, complete: Callable[[Plan], Plan]) -> Plan:
    """The whole plan, given one that has only its data. `complete` makes a new run's choices."""
    cfg = plan.cfg
    is_named = cfg.OUTPUT_DIR != "."
    if is_named:
        folders = [Path(cfg.OUTPUT_DIR)]
    else:
        folders = RunFolder(Path("runs", _name_of(data))).namesakes()
    runs = [run for folder in folders if cfg.OUTPUT_DIR and (run := _run_in(folder, cfg))]
    record = _record(cfg) if runs else DataRecord()
    reasons = {run.folder: _other_side(run, record, cfg) for run in runs}
    if is_named:
        if runs and (side := reasons[runs[0].folder]):
            raise runs[0].other_data(side)
        return _resumed(plan, runs[0], complete) if runs else complete(plan)

    options = []
    for run in reversed([run for run in runs if not reasons[run.folder]]):
        if _has_config_file(run, plan):
            resumed = _resumed(plan, run, complete)
            resumed.choices["OUTPUT_DIR"] = str(run.folder)
            options.append((_distance(run, resumed), resumed))
    if fitting := [option for option in options if option[0] is not None]:
        return min(fitting, key=lambda option: option[0] or 0)[1]

    first, taken = folders[0], {run.folder for run in runs}
    names = (first.with_name(f"{first.name}-{n}") if n > 1 else first for n in count(1))
    plan.choices["OUTPUT_DIR"] = str(folder := next(name for name in names if name not in taken))
    if runs:
        cause = "other data" if all(reasons.values()) else "this data with other settings"
        last = next((run for run in reversed(runs) if not reasons[run.folder]), runs[-1])
        plan.notes.append(f"{last.folder} holds a run on {cause}, so this one goes to {folder}.")
    return complete(plan)


def _run_in(folder: Path, cfg: Config) -> EarlierRun | None:
    """There may be many runs to choose from, so each one's tensors are let go at once."""
    run = EarlierRun.at(folder, cfg)
    return run.without_tensors() if run else None


def _name_of(data: Data) -> str:
    """The names of the first data sets' folders, as in `old+new`."""
    return "+".join(list(dict.fromkeys(map(_folder_name, paths_of(data))))[:_MOST_NAMED])


def _folder_name(given: str) -> str:
    path = Path(given).expanduser().resolve()
    folders = [part for part in (path, *path.parents) if part.is_dir()]
    return next(part.name for part in folders if part.name.lower() != "annotations")


def _record(cfg: Config) -> DataRecord:
    sides: list[list[Any]] = []
    for is_train, entries in ((True, cfg.DATASETS.TRAIN), (False, cfg.DATASETS.TEST)):
        if describe(cfg).classifies:
            parts = [read_labelled_images(cfg, entry, is_train) for entry in entries]
            sides.append(parts if len(parts) < 2 else [_joined(parts)])
        else:
            sides.append([build_dataset(cfg, entry, is_train) for entry in entries])
    return DataRecord.of(sides[0], sides[1], DataRecord())


def _joined(parts: list[LabelledImages]) -> LabelledImages:
    return LabelledImages.joined(parts, sorted({name for part in parts for name in part.names}))


def _other_side(run: EarlierRun, record: DataRecord, cfg: Config) -> str:
    """The side, "training" or "test", on which the run has other data, if there is one."""
    if run.record.training:
        if record.differs(run.record, "training"):
            return "training"
        return "test" if record.differs(run.record, "testing") else ""
    # A run of format 1 has only its paths. If those are gone, the data may have moved.
    stored = [identity(entry)[0] for entry in run.settings.get("DATASETS.TRAIN", ())]
    given = [identity(entry)[0] for entry in cfg.DATASETS.TRAIN]
    is_near = any(
        os.path.commonpath([a, b]) in (a, b)
        for a in filter(os.path.isabs, stored)
        for b in filter(os.path.isabs, given)
    )
    return "training" if any(map(os.path.exists, stored)) and not is_near else ""


def _commands(run: EarlierRun) -> list[dict[str, str]]:
    return run.checkpoint.get("commands", [])


def _has_config_file(run: EarlierRun, plan: Plan) -> bool:
    """False only if the plan has a config file, and none of the run's commands had that one.

    A run that has no record of its commands suits any plan.
    """
    files = {command.get(CONFIG_FILE) for command in _commands(run)}
    return not files or plan.command.get(CONFIG_FILE, files.copy().pop()) in files


def _resumed(plan: Plan, run: EarlierRun, complete: Callable[[Plan], Plan]) -> Plan:
    """Without a config file, the run's stored settings take the place of all choices."""
    plan = replace(plan, choices=dict(plan.choices), notes=list(plan.notes))
    plan.choices |= _own_hold_out(run, plan)
    if plan.base and run.settings and not run.settings.get("INPUT.TILE_SCALE"):
        plan.choices["INPUT.TILE_SCALE"] = 0.0
    if plan.base or not run.settings:
        return complete(plan)
    last, known = (_commands(run) or [{}])[-1], flatten(plan.cfg)
    placed = {*NOT_INHERITED, *(key for key in plan.choices if key not in last)}
    placed.discard("DATASETS.HOLD_OUT")
    # What the last command gave is among the stored settings already, and may have been scaled.
    pairs = dict(zip(plan.overrides[::2], plan.overrides[1::2], strict=True)).items()
    given = [(k, v) for k, v in pairs if k in CIRCUMSTANCES or last.get(k) != str(v)]
    plan.stored = {k: v for k, v in run.settings.items() if k in known and k not in placed}
    plan.choices = {key: value for key, value in plan.choices.items() if key in placed}
    plan.overrides = [word for pair in given for word in pair]
    plan.notes.append(f"The settings are those of the run in {run.folder}.")
    return plan


def _own_hold_out(run: EarlierRun, plan: Plan) -> dict[str, Any]:
    """The run's validation data, if a new run on its data would hold images out of other sets."""
    old_train, old_test = (run.settings.get(f"DATASETS.{side}", ()) for side in ("TRAIN", "TEST"))
    new_train, new_test = (plan.choices[f"DATASETS.{side}"] for side in ("TRAIN", "TEST"))
    share = run.settings.get("DATASETS.HOLD_OUT", 0.0)
    was_divided = {*old_train} & {*old_test} if share else ()
    is_same = len(was_divided) == len({*new_train} & {*new_test})
    if is_same or not old_test or len(old_train) != len(new_train):
        return {}
    moved = dict(zip(old_train, new_train, strict=True))
    entries = [moved.get(entry, entry) for entry in old_test]
    entries = [entry for entry in entries if parse_entry(entry)[0].exists()]
    return {"DATASETS.TEST": entries, "DATASETS.HOLD_OUT": share}


def _distance(run: EarlierRun, resumed: Plan) -> int | None:
    """0 if the command repeats one of the run's, 1 if it can go on with the run, or else None."""
    cfg = own_copy(resumed.cfg)
    match_conventions(cfg, run.checkpoint)
    cfg.merge_from_other_cfg(fitted_input(cfg, run.settings))
    changes, commands = run.changes(cfg), _commands(run) or [{}]
    given = {*resumed.command, *CIRCUMSTANCES}
    is_whole = any(command.keys() <= given for command in commands)
    if is_whole and not changes:
        return 0
    if not run.is_finished:
        return None if changes.keys() & {"MODEL.WEIGHT", "DATASETS.HOLD_OUT"} else 1
    is_longer = is_whole and changes.keys() <= set(LENGTHENING) and run.is_lengthened(cfg)
    return 1 if is_longer else None
