"""From a folder of labelled images to a config: the data and the machine decide."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from maskrcnn_benchmark.config import Config, load_config
from maskrcnn_benchmark.config.files import find_config
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.data.catalog import build_dataset, read_labelled_images
from maskrcnn_benchmark.data.checks.overview import check_given, refuse_errors
from maskrcnn_benchmark.data.checks.validation import START_UP, Budget
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.data.formats.yolo import holds_rotated_boxes
from maskrcnn_benchmark.data.given_data import Data, GivenData, classifier_settings
from maskrcnn_benchmark.data.loading.build import image_sizes
from maskrcnn_benchmark.data.loading.views import augmentation
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.engine.placing import place
from maskrcnn_benchmark.engine.plan import CONFIG_FILE, Plan
from maskrcnn_benchmark.engine.sizing import choose_sizes, make_room_for_crowds
from maskrcnn_benchmark.errors import DownloadError, InputError
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.modeling.detector.family import BOXES, PROPOSALS
from maskrcnn_benchmark.modeling.detector.hub import HUB_DETECTOR
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.utils.devices import find_device
from maskrcnn_benchmark.weights.importers.imagenet import has_bottlenecks
from maskrcnn_benchmark.weights.own_model import may_bring_model, own_recipe, recipe_settings
from maskrcnn_benchmark.weights.sources import read_source

_ON_GPU, _ON_CPU = "finetune/mask_rcnn_R_50_FPN", "finetune/mask_rcnn_R_50_FPN_cpu"
_SMALL, _QUICK = "finetune/mask_rcnn_R_18_FPN_cpu", "finetune/mask_rcnn_R_18_FPN_muon_cpu"
_SMALL_ON_GPU = "finetune/mask_rcnn_R_18_FPN"
_OF_QUICK = (
    *("MODEL.WEIGHT", "SOLVER.OPTIMIZER"),
    *("MODEL.BACKBONE.CONV_BODY", "MODEL.BACKBONE.FREEZE_CONV_BODY_AT"),
)
_SPEED_RUN = "pretrain/cifar10_speedrun"
_KEYPOINT_WEIGHTS = "torchvision://keypointrcnn_resnet50_fpn"
_CPU_BATCH = 4
_HELD_A_MINUTE, _LEAST_HELD = {"cpu": 100, "cuda": 2000}, 50
"""With a time budget, the most images that are held out, since all of them are scored."""
_ROTATED = (
    "The labels are rotated boxes, so the model learns the upright boxes around them. "
    "To learn the rotated ones as masks too, set MODEL.MASK_ON True."
)
_NO_HOLD_OUT = (
    "There are too few labelled images to hold some out, so none are scored. Near copies, frames "
    "of one video and pre-labels that nobody has changed do not count."
)
_TASK_NAMES = {BOXES: "boxes", PROPOSALS: "proposals", "segm": "masks", "keypoints": "keypoints"}
_OF_THE_RECIPE = re.compile(
    r"NMS|_TOP_N|BATCH_SIZE|BOX_LOSS|_BETA|SCORE_THRESH|INFERENCE_TH|FREEZE|MATCH_WEIGHTS|FEDERATED"
)
"""Settings of detectron2's models that fine-tuning does not take over."""
_NOT_ARCHITECTURE = ("WEIGHT", "FALLBACK_WEIGHT", "DEVICE", "SKIP_WEIGHTS", "FREEZE", "UNFREEZE_AT")


def plan_for_data(
    data: Data,
    config_file: str | os.PathLike[str] | None = None,
    overrides: Sequence[Any] = (),
) -> Plan:
    """With a `config_file`, only the data and what it decides are filled in."""
    plan = Plan(config_file, list(overrides))
    plan.command = {str(key): str(value) for key, value in zip(overrides[::2], overrides[1::2])}
    plan.command |= {CONFIG_FILE: Path(config_file).stem} if config_file else {}
    with reading_once():
        if describe(plan.cfg).classifies:
            plan.choices |= classifier_settings(data)
            return place(plan, data, _plan_classifier)
        given = GivenData.at(data, plan.cfg)
        plan.choices |= given.training_settings()
        _refuse_as_check_does(plan, given)
        if not plan.cfg.DATASETS.TRAIN:
            raise InputError("DATASETS.TRAIN is empty. Leave it out to train on --data.")
        plan = place(plan, data, _plan_detector)
    if not plan.cfg.DATASETS.TEST and not plan.is_given("DATASETS.TEST"):
        plan.notes.append(_NO_HOLD_OUT)
    return plan


def _plan_detector(plan: Plan) -> Plan:
    config_file = plan.base
    datasets: list[Any] = [build_dataset(plan.cfg, e, True) for e in plan.cfg.DATASETS.TRAIN]
    tables: list[AnnotationTable] = [dataset.table for dataset in datasets]
    table, classes = max(tables, key=len), Classes.union(table.classes for table in tables)
    has_keypoints = any((table.keypoints[..., 2] > 0).any() for table in tables)
    masked = np.concatenate([table.has_mask() for table in tables])
    has_masks = 2 * masked.sum() >= max(len(masked), 1)
    cfg = plan.cfg
    reads = cfg.MODEL.WEIGHT and (not config_file or may_bring_model(cfg))
    checkpoint = read_source(cfg.MODEL.WEIGHT, cfg) if reads else {"model": {}}
    has_own_model = _take_own_model(plan, checkpoint)
    if not (config_file or has_own_model):
        _choose_recipe(plan, has_keypoints, checkpoint)
    if not config_file or has_own_model or plan.cfg.MODEL.MATCH_WEIGHTS:
        if has_masks and all(map(holds_rotated_boxes, tables)):
            has_masks = False
            if not plan.is_given("MODEL.MASK_ON"):
                plan.notes.append(_ROTATED)
        _choose_heads(plan, {"MODEL.MASK_ON": bool(has_masks), "MODEL.KEYPOINT_ON": has_keypoints})
    elif describe(plan.cfg).masks and not masked.any():
        plan.choices["MODEL.MASK_ON"] = False
    plan.choices |= describe(plan.cfg).class_settings(max(len(classes), 1))
    if has_keypoints and not has_own_model:
        plan.choices["MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES"] = max(
            t.keypoints.shape[1] for t in tables
        )
    tasks = ", ".join(_TASK_NAMES[task] for task in describe(plan.cfg).tasks)
    plan.notes += [f"Task: {tasks}", _listed(classes.names)]
    choose_sizes(plan, table, is_recipe=not config_file)
    if not config_file:
        make_room_for_crowds(plan, [*tables, *_test_tables(plan.cfg)])
        windows = augmentation(plan.cfg, True).windows(image_sizes(datasets))
        _choose_schedule(plan, round(windows.sum()))
        _limit_hold_out(plan, sum(len(dataset.whole) for dataset in datasets))
    return plan


def _test_tables(cfg: Config) -> list[AnnotationTable]:
    """The labels of the validation and test sets."""
    entries = (*cfg.DATASETS.TEST, *cfg.DATASETS.FINAL_TEST)
    datasets = [build_dataset(cfg, entry, False) for entry in entries]
    return [dataset.table for dataset in datasets if isinstance(dataset, TableDataset)]


def _refuse_as_check_does(plan: Plan, given: GivenData) -> None:
    """The run examines its own images, so they are only opened here if it leaves out a split."""
    plan.findings = [f for f in given.training_findings() if f.level != "error"]
    if not plan.is_given("DATASETS.TRAIN"):
        cfg = plan.cfg
        cfg.DATALOADER.KEEP_EMPTY_IMAGES = True
        has_unused = any(source.entry not in cfg.DATASETS.TEST for source in given.others)
        budget = START_UP if has_unused else Budget(1, 1, 0)
        keypoints = cfg.MODEL.KEYPOINT_ON or not plan.is_given("MODEL.KEYPOINT_ON")
        refuse_errors(check_given(given, cfg, budget, keypoints))


def _choose_heads(plan: Plan, switches: dict[str, bool]) -> None:
    """Set those of the `switches` that change what the family outputs."""
    for key, value in switches.items():
        try:
            on, off = (
                describe(load_config(plan.base, [*plan.words, key, v])) for v in (True, False)
            )
        except InputError:
            if value:
                labels = "masks" if key == "MODEL.MASK_ON" else "keypoints"
                plan.notes.append(
                    f"This model cannot learn the data's {labels}, so they are left out."
                )
            continue
        if on != off:
            plan.choices[key] = value


def _plan_classifier(plan: Plan) -> Plan:
    cfg = plan.cfg
    is_speed_run = plan.base and find_config(plan.base).samefile(find_config(_SPEED_RUN))
    if is_speed_run and cfg.SOLVER.MAX_MINUTES and cfg.MODEL.DEVICE.startswith("cpu"):
        plan.base = f"{_SPEED_RUN}_cpu"
        plan.notes += ["On a CPU, a time budget is better spent on a narrower network."]
    parts = [read_labelled_images(cfg, entry, True) for entry in plan.choices["DATASETS.TRAIN"]]
    names = Classes.union(part.classes for part in parts).names
    plan.choices |= describe(cfg).class_settings(len(names))
    plan.notes += ["Task: classification", _listed(names)]
    return plan


def _listed(names: Sequence[str]) -> str:
    return "Classes: " + ", ".join(names[:20]) + ", ..." * (len(names) > 20)


def _take_own_model(plan: Plan, checkpoint: dict[str, Any]) -> bool:
    """Whether the model is one that MODEL.WEIGHT brings, with a recipe of its own."""
    cfg = plan.cfg
    if may_bring_model(cfg) and (recipe := own_recipe(cfg, checkpoint)):
        plan.base = plan.base or recipe
        plan.choices |= recipe_settings(plan.cfg, checkpoint)
    return plan.cfg.MODEL.META_ARCHITECTURE == HUB_DETECTOR


def _choose_recipe(plan: Plan, has_keypoints: bool, given_weights: dict[str, Any]) -> None:
    on_cpu = not plan.cfg.MODEL.DEVICE.startswith("cuda")
    plan.base = _ON_CPU if on_cpu else _ON_GPU
    if plan.is_given("MODEL.WEIGHT"):
        return _suit_given_weights(plan, on_cpu, given_weights)
    if has_keypoints and (plan.cfg.MODEL.KEYPOINT_ON or not plan.is_given("MODEL.KEYPOINT_ON")):
        plan.choices["MODEL.WEIGHT"] = _KEYPOINT_WEIGHTS
    cfg = plan.cfg
    try:
        read_source(cfg.MODEL.WEIGHT, cfg)
        return
    except DownloadError as error:
        plan.notes += [
            f"COCO weights cannot be downloaded, so this starts from ImageNet weights. {error}"
        ]
    plan.choices["MODEL.WEIGHT"] = cfg.MODEL.FALLBACK_WEIGHT
    if on_cpu:
        del plan.choices["MODEL.WEIGHT"]
        _choose_small_recipe(plan)


def _choose_small_recipe(plan: Plan) -> None:
    """The quicker one's rates and frozen stage suit only its own body and weights."""
    plan.base = _QUICK
    own, given = flatten(load_config(_QUICK)), flatten(plan.cfg)
    if any(own[key] != given[key] for key in _OF_QUICK):
        plan.base = _SMALL


def _suit_given_weights(plan: Plan, on_cpu: bool, checkpoint: dict[str, Any]) -> None:
    """A detector trained here brings its architecture. Other weights only show their ResNet."""
    source = plan.cfg.MODEL.WEIGHT
    if not has_bottlenecks(checkpoint):
        if on_cpu:
            _choose_small_recipe(plan)
        elif source:
            plan.base = _SMALL_ON_GPU
    if not source:
        plan.choices |= {"MODEL.BACKBONE.FREEZE_CONV_BODY_AT": 0, "MODEL.RESNETS.NORM": "BN"}
    now = flatten(plan.cfg)
    for key, value in checkpoint.get("own_settings", {}).items():
        is_architecture = key.startswith("MODEL.") and not _OF_THE_RECIPE.search(key)
        if (
            is_architecture
            and key.removeprefix("MODEL.") not in _NOT_ARCHITECTURE
            and now[key] != value
        ):
            plan.choices[key] = value
    saved, now = checkpoint.get("config", {}), flatten(plan.cfg)
    for key, value in (
        saved.items()
        if saved.get("MODEL.META_ARCHITECTURE") == now["MODEL.META_ARCHITECTURE"]
        else ()
    ):
        section, _, name = key.partition(".")
        is_unused = name.startswith("ROI_KEYPOINT") and not saved["MODEL.KEYPOINT_ON"]
        is_unused |= name.startswith("ROI_MASK") and not saved["MODEL.MASK_ON"]
        if (
            section == "MODEL"
            and name not in _NOT_ARCHITECTURE
            and not is_unused
            and now.get(key, value) != value
        ):
            plan.choices[key] = value


def _choose_schedule(plan: Plan, images: int) -> None:
    """The recipe's length suits a few hundred images. More get longer, and so does a budget."""
    cfg, ranks = plan.cfg, int(os.environ.get("WORLD_SIZE", 1))
    tuned = load_config(plan.base).SOLVER
    each = tuned.IMS_PER_BATCH
    # Every rank sizes the batch by the same GPU, so that they agree, and none opens it.
    if (device := find_device(cfg.MODEL.DEVICE)).type == "cuda":
        gibibytes = torch.cuda.get_device_properties(device).total_memory / 2**30
        pixels = cfg.INPUT.MIN_SIZE_TEST * cfg.INPUT.MAX_SIZE_TEST / (800 * 1333)
        each = int(np.clip((gibibytes - 2) / (1.75 * pixels), 1, each))
    elif cfg.MODEL.META_ARCHITECTURE == HUB_DETECTOR:
        each = min(each, _CPU_BATCH)
    plan.choices["SOLVER.IMS_PER_BATCH"] = (
        max(min(each, -(-tuned.IMS_PER_BATCH // ranks)), 1) * ranks
    )
    batch = plan.cfg.SOLVER.IMS_PER_BATCH
    if batch != tuned.IMS_PER_BATCH:
        plan.choices["SOLVER.BASE_LR"] = round(
            tuned.BASE_LR * (batch / tuned.IMS_PER_BATCH) ** 0.5, 7
        )
    seen = tuned.MAX_ITER * tuned.IMS_PER_BATCH * max(images / 250, 1) ** 0.5
    if cfg.SOLVER.MAX_MINUTES:
        seen = max(seen, 300 * images)
    plan.choices["SOLVER.MAX_ITER"] = round(max(seen, 3 * images) / batch)


def _limit_hold_out(plan: Plan, images: int) -> None:
    cfg = plan.cfg
    rate = _HELD_A_MINUTE["cuda" if cfg.MODEL.DEVICE.startswith("cuda") else "cpu"]
    share = max(rate * cfg.SOLVER.MAX_MINUTES, _LEAST_HELD) / images
    if cfg.SOLVER.MAX_MINUTES and share < cfg.DATASETS.HOLD_OUT:
        plan.choices["DATASETS.HOLD_OUT"] = float(f"{share:.2g}")
