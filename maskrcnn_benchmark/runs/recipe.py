"""From a folder of labelled images to a plan: what the data, the weights and the machine decide."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from maskrcnn_benchmark.config import Config, load_config
from maskrcnn_benchmark.config.files import named_settings
from maskrcnn_benchmark.config.node import Values
from maskrcnn_benchmark.config.settings import Origin, Request
from maskrcnn_benchmark.data.catalog import build_dataset, read_labelled_images
from maskrcnn_benchmark.data.checks.overview import check_given, refuse_errors
from maskrcnn_benchmark.data.checks.validation import START_UP, Budget
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.data.given_data import Data, GivenData, classifier_settings
from maskrcnn_benchmark.data.loading.build import image_sizes
from maskrcnn_benchmark.data.loading.views import augmentation
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import describe, recipe_of
from maskrcnn_benchmark.modeling.detector.family import BOXES, PROPOSALS, Outputs
from maskrcnn_benchmark.runs.bands import choose_bands
from maskrcnn_benchmark.runs.fine_masks import choose_box_fitting, choose_refinement
from maskrcnn_benchmark.runs.keeping import keep_heads, keep_input
from maskrcnn_benchmark.runs.placing import place
from maskrcnn_benchmark.runs.plan import Plan
from maskrcnn_benchmark.runs.resume import CONFIG_FILE
from maskrcnn_benchmark.runs.sizing import choose_crop, choose_sizes, make_room_for_crowds
from maskrcnn_benchmark.runs.starts import choose_start, hasten_attached_heads
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.utils.devices import find_device
from maskrcnn_benchmark.weights.class_rows import classes_to_keep
from maskrcnn_benchmark.weights.own_model import (
    may_bring_model,
    model_settings,
    recipe_for_weights,
    recipe_settings,
)
from maskrcnn_benchmark.weights.run_folder import file_of
from maskrcnn_benchmark.weights.sources import read_source
from maskrcnn_benchmark.weights.storage import Checkpoint

_HELD_OUT_A_MINUTE = {"cpu": 100, "cuda": 2000}
"""With a time budget, the most images that are held out, since all of them are scored."""
_LEAST_HELD_OUT = 50
_MOST_WORKERS = 16
_TUNED_IMAGES = 250
"""The number of training images that a recipe's length suits."""
_MOST_LISTED_CLASSES = 20
_TASK_NAMES = {
    BOXES: "boxes",
    PROPOSALS: "proposals",
    "segm": "masks",
    "keypoints": "keypoints",
    "obb": "rotated boxes",
}
_UPRIGHT_NMS = 0.7
"""The IoU of a family's own NMS under a rotated head. At a lower one, neighbours on a diagonal
would remove each other before their rotated boxes are known."""

_NO_HOLD_OUT = (
    "There are too few labelled images to hold some out, so none are scored. Near copies, frames "
    "of one video and pre-labels that nobody has changed do not count."
)


def plan_for_data(
    data: Data,
    config_file: str | os.PathLike[str] | None = None,
    overrides: Sequence[object] = (),
) -> Plan:
    """Plan a run on the labelled images at one or more paths, or find the one to resume.

    With a `config_file`, only the data and what it decides are filled in.
    """
    command = {str(key): str(value) for key, value in zip(overrides[::2], overrides[1::2])}
    if config_file:
        command[CONFIG_FILE] = Path(config_file).stem
    plan = Plan(Request(config_file, list(overrides)), command=command)
    with reading_once():
        if describe(plan.cfg).classifies:
            plan.choose(classifier_settings(data))
            return place(plan, data, _choose_classifier)
        given = GivenData.at(data, plan.cfg)
        plan.choose(given.training_settings())
        _check_data(plan, given)
        if not plan.cfg.DATASETS.TRAIN:
            raise InputError("DATASETS.TRAIN is empty. Leave it out to train on --data.")
        plan = place(plan, data, _choose_detector)
    if not plan.cfg.DATASETS.TEST and not plan.is_given("DATASETS.TEST"):
        plan.notes.append(_NO_HOLD_OUT)
    return plan


def _check_data(plan: Plan, given: GivenData) -> None:
    """Refuse the data that `maskrcnn check` would refuse, and keep the other findings.

    The run examines its own images, so they are opened here only if it leaves out a split.
    """
    plan.findings = [finding for finding in given.training_findings() if finding.level != "error"]
    if plan.is_given("DATASETS.TRAIN"):
        return
    cfg = plan.cfg.replaced({"DATALOADER.KEEP_EMPTY_IMAGES": True})
    has_unused = any(source.entry not in cfg.DATASETS.TEST for source in given.others)
    budget = START_UP if has_unused else Budget(1, 1, 0)
    refuse_errors(check_given(given, cfg, budget, _may_learn_keypoints(plan)))


def _may_learn_keypoints(plan: Plan) -> bool:
    """Whether the user has not turned keypoints off."""
    return plan.cfg.MODEL.KEYPOINT_ON or not plan.is_given("MODEL.KEYPOINT_ON")


def _choose_classifier(plan: Plan) -> None:
    """Add a new classifier's choices: its classes, and a network that suits a CPU's time budget."""
    cfg = plan.cfg
    if plan.request.file and cfg.SOLVER.MAX_MINUTES and cfg.MODEL.DEVICE.startswith("cpu"):
        given = _values_in(plan.request.file)
        for usual, narrower in recipe_of(cfg.MODEL.META_ARCHITECTURE).budget_configs.items():
            if given == _values_in(usual):
                plan.use_recipe(narrower)
                plan.notes.append("On a CPU, a time budget is better spent on a narrower network.")
    entries = plan.request.choices["DATASETS.TRAIN"].value
    parts = [read_labelled_images(cfg, entry, True) for entry in entries]
    names = Classes.union(part.classes for part in parts).names
    plan.choose(describe(cfg).class_settings(len(names)))
    plan.notes += ["Task: classification", _class_line(names)]


def _values_in(file: str | os.PathLike[str]) -> Values:
    """What a config file and its bases set, as it is written."""
    return {setting.key: setting.written for setting in named_settings(file)}


def _choose_detector(plan: Plan) -> None:
    """Add a new detector's choices: its recipe, heads, classes, image sizes and schedule."""
    has_file = bool(plan.request.file)
    datasets = _training_sets(plan.cfg)
    tables = [dataset.table for dataset in datasets]
    classes = Classes.union(table.classes for table in tables)
    has_keypoints = any((table.keypoints[..., 2] > 0).any() for table in tables)

    weights = _given_weights(plan)
    has_own_model = _take_model_of(plan, weights)
    if not has_file and not has_own_model:
        choose_start(plan, has_keypoints and _may_learn_keypoints(plan), weights)
    keeps_classes = plan.cfg.MODEL.KEEP_CLASSES
    if keeps_classes:
        weights = weights if weights["model"] else _starting_weights(plan.cfg)
        classes = classes_to_keep(weights).classes.extended_by(classes)
    follows_data = not has_file or has_own_model or plan.cfg.MODEL.MATCH_WEIGHTS
    if follows_data or _would_attach(plan, "MODEL.MASK_ON"):
        _choose_head(plan, "MODEL.MASK_ON", _teaches_masks(tables))
    elif describe(plan.cfg).masks and not any(table.has_mask().any() for table in tables):
        plan.choose({"MODEL.MASK_ON": False})
    if follows_data or _would_attach(plan, "MODEL.KEYPOINT_ON"):
        _choose_head(plan, "MODEL.KEYPOINT_ON", has_keypoints)
    _choose_rotated(plan, tables, follows_data)
    if keeps_classes:
        keep_heads(plan, weights)
    _suit_nms_to_rotated_boxes(plan)
    plan.choose(describe(plan.cfg).class_settings(max(len(classes), 1)))
    if has_keypoints:
        keypoints = max(table.keypoints.shape[1] for table in tables)
        plan.choose({"MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES": keypoints})
    tasks = ", ".join(_TASK_NAMES[task] for task in describe(plan.cfg).tasks)
    plan.notes += [f"Task: {tasks}", _class_line(classes.names)]

    choose_bands(plan, datasets, weights)
    if keeps_classes and not has_file:
        keep_input(plan, weights)
    else:
        choose_sizes(plan, tables, is_recipe=not has_file)
    if not has_file and plan.cfg.MODEL.DEVICE.startswith("cuda"):
        _choose_workers(plan)
        if not has_own_model:
            choose_crop(plan, tables)
    if not has_file:
        hasten_attached_heads(plan)
        if not keeps_classes:  # A fresh head would change the kept classes' masks.
            choose_refinement(plan, tables)
        choose_box_fitting(plan, tables, weights)
        make_room_for_crowds(plan, [*tables, *_test_tables(plan.cfg)])
        windows = augmentation(plan.cfg, True).windows(image_sizes(datasets))
        _choose_schedule(plan, round(windows.sum()))
        _limit_hold_out(plan, sum(len(dataset.whole) for dataset in datasets))


def _class_line(names: Sequence[str]) -> str:
    """The note that lists the classes."""
    shown = list(names[:_MOST_LISTED_CLASSES])
    if len(names) > len(shown):
        shown.append("...")
    return "Classes: " + ", ".join(shown)


def _training_sets(cfg: Config) -> list[TableDataset]:
    """The config's training sets, which `train --data` needs to be files of labels."""
    datasets = []
    for entry in cfg.DATASETS.TRAIN:
        dataset = build_dataset(cfg, entry, True)
        if not isinstance(dataset, TableDataset):
            raise InputError(
                f"DATASETS.TRAIN names {entry}, which is not a file or a folder of labels, so "
                "--data cannot choose settings for it. Leave out one of the two."
            )
        datasets.append(dataset)
    return datasets


def _test_tables(cfg: Config) -> list[AnnotationTable]:
    """The labels of the validation and test sets."""
    entries = (*cfg.DATASETS.TEST, *cfg.DATASETS.FINAL_TEST)
    datasets = [build_dataset(cfg, entry, False) for entry in entries]
    return [dataset.table for dataset in datasets if isinstance(dataset, TableDataset)]


def _given_weights(plan: Plan) -> Checkpoint:
    """The contents of MODEL.WEIGHT if they can bear on the choice of model, or else no tensors."""
    cfg = plan.cfg
    if not plan.request.file or may_bring_model(plan.settings):
        return _starting_weights(cfg)
    return {"model": {}}


def _starting_weights(cfg: Config) -> Checkpoint:
    """The contents of MODEL.WEIGHT, or no tensors if it is empty."""
    return read_source(file_of(cfg.MODEL.WEIGHT), cfg) if cfg.MODEL.WEIGHT else {"model": {}}


def _take_model_of(plan: Plan, weights: Checkpoint) -> bool:
    """Take over a model that comes with weights and a recipe. Returns whether the plan has one."""
    if may_bring_model(plan.settings) and (name := recipe_for_weights(plan.settings, weights)):
        if not plan.request.file:
            plan.use_recipe(name)
        settings = plan.settings
        plan.choose(model_settings(settings, weights), Origin.WEIGHTS)
        plan.choose(recipe_settings(settings, weights), Origin.RECIPE)
    return bool(recipe_of(plan.cfg.MODEL.META_ARCHITECTURE).architecture_key)


def _teaches_masks(tables: Sequence[AnnotationTable]) -> bool:
    """Whether at least half of the objects have masks that are more than rotated boxes."""
    masked = sum(int(table.has_mask().sum()) for table in tables if not table.is_rotated)
    return 2 * masked >= max(sum(len(table.labels) for table in tables), 1)


def _choose_rotated(plan: Plan, tables: Sequence[AnnotationTable], follows_data: bool) -> None:
    """Learn rotated boxes in place of masks, if most objects are labelled with them."""
    switch = "MODEL.ROTATED_ON"
    rotated = sum(len(table.labels) for table in tables if table.is_rotated)
    is_wanted = 2 * rotated > sum(len(table.labels) for table in tables)
    may_choose = follows_data or plan.settings.is_open(switch) or not rotated
    if may_choose and is_wanted != plan.cfg.MODEL.ROTATED_ON:
        _choose_head(plan, switch, is_wanted)
    if is_wanted:
        _choose_head(plan, "MODEL.MASK_ON", False)


def _suit_nms_to_rotated_boxes(plan: Plan) -> None:
    """Under a rotated head, have the family's own NMS leave neighbours on a diagonal alone."""
    outputs = describe(plan.cfg)
    if outputs.rotated and 0 < plan.cfg.value(outputs.nms_key) < _UPRIGHT_NMS:
        plan.choose({outputs.nms_key: _UPRIGHT_NMS})


def _outputs_with(plan: Plan, switch: str, value: bool) -> Outputs:
    """What the plan's model would output with this value of a head's config key."""
    return describe(plan.cfg.replaced({switch: value}))


def _would_attach(plan: Plan, switch: str) -> bool:
    """Whether the config file leaves a head to the data, as its detector has no such head."""
    on, off = (_outputs_with(plan, switch, value) for value in (True, False))
    return plan.settings.is_open(switch) and on.attached != off.attached


def _choose_head(plan: Plan, switch: str, is_wanted: bool) -> None:
    """Turn a head on or off by its config key, if that changes what the model outputs."""
    if _outputs_with(plan, switch, True) != _outputs_with(plan, switch, False):
        plan.choose({switch: is_wanted})


def _choose_schedule(plan: Plan, images: int) -> None:
    """Choose the batch for the machine, its rate, and a length that grows with the data."""
    tuned = load_config(plan.request.file).SOLVER
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    each = min(_images_that_fit(plan.cfg, tuned.IMS_PER_BATCH), -(-tuned.IMS_PER_BATCH // ranks))
    plan.choose({"SOLVER.IMS_PER_BATCH": max(each, 1) * ranks}, Origin.MACHINE)
    batch = plan.cfg.SOLVER.IMS_PER_BATCH
    if batch != tuned.IMS_PER_BATCH:
        rate = tuned.BASE_LR * (batch / tuned.IMS_PER_BATCH) ** 0.5
        plan.choose({"SOLVER.BASE_LR": round(rate, 7)}, Origin.DERIVED)
    seen = tuned.MAX_ITER * tuned.IMS_PER_BATCH * max(images / _TUNED_IMAGES, 1) ** 0.5
    if plan.cfg.SOLVER.MAX_MINUTES:  # The budget ends the run, so its length is only a cap.
        seen = max(seen, 300 * images)
    plan.choose({"SOLVER.MAX_ITER": round(max(seen, 3 * images) / batch)})


def _choose_workers(plan: Plan) -> None:
    """Load a GPU's images on this rank's share of the cores, less one for the step."""
    spare = _usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
    if spare > plan.cfg.DATALOADER.NUM_WORKERS:
        plan.choose({"DATALOADER.NUM_WORKERS": min(spare, _MOST_WORKERS)}, Origin.MACHINE)


def _usable_cores() -> int:
    """The cores that this process may run on. Only Linux tells them from those of the machine."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _images_that_fit(cfg: Config, most: int) -> int:
    """How many images, up to `most`, one device should take in a step."""
    device = find_device(cfg.MODEL.DEVICE)
    if device.type != "cuda":
        return min(most, recipe_of(cfg.MODEL.META_ARCHITECTURE).largest_cpu_batch or most)
    # Every rank sizes the batch by the same GPU, so that they agree, and none opens it.
    gibibytes = torch.cuda.get_device_properties(device).total_memory / 2**30
    pixels = cfg.INPUT.MIN_SIZE_TEST * cfg.INPUT.MAX_SIZE_TEST / (800 * 1333)
    return int(np.clip((gibibytes - 2) / (1.75 * pixels), 1, most))


def _limit_hold_out(plan: Plan, images: int) -> None:
    """Under a time budget, hold out no more of the `images` than there is time to score."""
    cfg = plan.cfg
    rate = _HELD_OUT_A_MINUTE["cuda" if cfg.MODEL.DEVICE.startswith("cuda") else "cpu"]
    share = max(rate * cfg.SOLVER.MAX_MINUTES, _LEAST_HELD_OUT) / images
    if cfg.SOLVER.MAX_MINUTES and share < cfg.DATASETS.HOLD_OUT:
        plan.choose({"DATASETS.HOLD_OUT": float(f"{share:.2g}")})
