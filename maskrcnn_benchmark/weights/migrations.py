"""Convert what earlier releases stored into today's form, as it is read.

No other module knows an earlier form. Checkpoint format 1 has two: that of the first release, and
that of the second, which added entries under the same number. Each step below therefore fills in
only what is absent. A run's text files and ONNX files have no number, and go by their content.
"""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from maskrcnn_benchmark.config.conventions import ORIGINAL_PASTING
from maskrcnn_benchmark.config.defaults import DEFAULTS
from maskrcnn_benchmark.config.limits import CANDIDATES, COCO_LIMIT, DETECTIONS, GROWING, SCORING

FORMAT_VERSION = 2
"""The format of the checkpoints that this release writes."""
ASSUMED_KEYS = "assumed_keys"
"""A converted checkpoint's list of the settings that its release did not have."""

_Value = TypeVar("_Value")
_Entries = dict[str, Any]
"""A checkpoint, or a dictionary within it."""

_REMOVED_KEYS = ("MODEL.ROI_HEADS.NEAR_TRUTH",)
_DETECTION_LIMITS = ("MODEL.ROI_HEADS.DETECTIONS_PER_IMG", "TEST.DETECTIONS_PER_IMG")
_UNSTATED_ONNX_SIZES = {"INPUT.MIN_SIZE_TEST": 480, "INPUT.MAX_SIZE_TEST": 640}
"""The size of the tiles for an ONNX file that does not state its own. It resizes them to that."""


def migrate_checkpoint(checkpoint: _Entries) -> _Entries:
    """A checkpoint, or a safetensors file's content, in today's format.

    Afterwards its `config`, if it has one, holds every key, and `assumed_keys` lists those added:
    see `stated_settings`. Another project's file has no format number, and stays as it is.
    """
    if checkpoint.get("format_version") != 1:
        return checkpoint
    migrated = checkpoint | {"format_version": FORMAT_VERSION}
    settings = {}
    if "config" in checkpoint:
        settings = migrated["config"] = _complete_settings(checkpoint["config"])
        migrated[ASSUMED_KEYS] = [key for key in settings if key not in checkpoint["config"]]
        # Gradients were capped if the starting weights had such a name.
        migrated.setdefault("needs_clipping", settings["MODEL.WEIGHT"].startswith("hf://timm/"))
    if _has_torchvisions_classes(checkpoint.get("class_names", ())):
        migrated["conventions"] = checkpoint.get("conventions", {}) | {ORIGINAL_PASTING: True}
    if "trainer" in checkpoint:
        iteration = checkpoint.get("iteration", 0)
        migrated["trainer"] = migrate_trainer_state(checkpoint["trainer"], settings, iteration)
    if "score" in checkpoint and "results" not in checkpoint:
        migrated["score"] = _with_cityscapes_name(checkpoint["score"])
    return migrated


def stated_settings(checkpoint: _Entries) -> _Entries:
    """A checkpoint's `config` without the keys that its conversion added.

    Compare a command with these to learn what it changes. A user who repeats an old run's command
    has changed nothing, even if today that command gives a newer key another value.
    """
    assumed = set(checkpoint.get(ASSUMED_KEYS, ()))
    return {key: value for key, value in checkpoint.get("config", {}).items() if key not in assumed}


def implied_settings(stored: _Entries) -> _Entries:
    """The keys that a run's stored settings lack, and whose defaults would change its behaviour.

    Each has the value that describes what the run did. `stored` has dotted keys and parsed values.
    """
    implied = {
        "DATASETS.TRUST_PRELABELS": True,  # All labels were scored, whoever had made them.
        GROWING: _growing_limits(stored),
    }
    family = stored.get("MODEL.META_ARCHITECTURE")
    is_rcnn = family == "GeneralizedRCNN" and not stored.get("MODEL.RETINANET_ON")
    if family and not is_rcnn and (stored.get("MODEL.MASK_ON") or stored.get("MODEL.KEYPOINT_ON")):
        implied["MODEL.HEADS.ATTACH"] = False  # Only a family's own heads followed those keys.
    return {key: value for key, value in implied.items() if key not in stored}


def _complete_settings(stored: _Entries) -> _Entries:
    """A run's stored settings with every key of today, and without those that are gone."""
    kept = {key: value for key, value in stored.items() if key not in _REMOVED_KEYS}
    return copy.deepcopy(dict(DEFAULTS)) | implied_settings(stored) | kept


def _growing_limits(stored: _Entries) -> tuple[str, ...]:
    """The limits of a run on the user's own files grow, unless the user limited its detections."""
    entries = stored.get("DATASETS.TRAIN") or ()
    is_on_own_files = any("/" in entry or "\\" in entry for entry in entries)
    is_limited = any(stored.get(key, COCO_LIMIT) < COCO_LIMIT for key in _DETECTION_LIMITS)
    if is_on_own_files and not is_limited:
        return CANDIDATES, DETECTIONS, SCORING
    return (SCORING,)


def _has_torchvisions_classes(class_names: Sequence[str]) -> bool:
    """Whether a model still has the classes of torchvision's COCO weights, with their gaps.

    That tells an untouched model of torchvision in a file that does not say how it pastes masks.
    """
    return "N/A 12" in class_names


def migrate_trainer_state(state: _Entries, settings: _Entries, iteration: int) -> _Entries:
    """A format 1 checkpoint's `trainer` entry, with all that today's trainer and its hooks read.

    `settings` is empty if the checkpoint has no config. `iteration` is the step that it is from.
    """
    state = {"ranking": "mAP"} | state  # VOC's or Cityscapes' own AP chose the best model.
    if settings and "max_iter" not in state:
        if not settings["SOLVER.MAX_EPOCHS"]:
            state["max_iter"] = settings["SOLVER.MAX_ITER"]
        elif state["status"] == "completed":
            state["max_iter"] = iteration
        else:  # Only the data can say how many steps the epochs are.
            state["max_iter"] = math.inf
    if budget := state["hooks"].get("TimeBudget"):
        spent = state["train_seconds"] + state["evaluation_seconds"] + state["checkpoint_seconds"]
        added = {"spent": spent, "evaluation": [0.0, 0, 0], "drops": []}
        state["hooks"] = state["hooks"] | {"TimeBudget": added | budget}
    return state


def _with_cityscapes_name(score: Mapping[str, float]) -> dict[str, float]:
    """The best model's score from the first release, under each name that it may have today.

    That release called Cityscapes' own figure AP, like COCO's, and did not say which one it stored.
    """
    also = {f"{name[:-2]}mAP": value for name, value in score.items() if name.endswith("/AP")}
    return dict(score) | also


def migrate_metrics(metrics: Mapping[str, _Value]) -> dict[str, _Value]:
    """A task's stored metrics under today's names. VOC's and Cityscapes' own were once `AP`."""
    headline = [name for name in metrics if not name.startswith("AP/")]
    if headline == ["mAP", "AP", "AP50"]:  # VOC's one figure had three names.
        return {name: value for name, value in metrics.items() if name not in ("AP", "AP50")}
    if headline == ["AP", "AP50"]:
        return {f"m{name}" if name in headline else name: value for name, value in metrics.items()}
    return dict(metrics)


def migrate_onnx_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    """An exported ONNX file's metadata, with the entries that earlier releases did not write."""
    settings = _UNSTATED_ONNX_SIZES | json.loads(metadata.get("settings", "{}"))
    names = json.loads(metadata.get("class_names", "[]"))
    most = settings.get("MODEL.ROI_HEADS.DETECTIONS_PER_IMG", COCO_LIMIT)
    implied = {
        "limits": json.dumps({"detections": most}),
        "original_pasting": json.dumps(_has_torchvisions_classes(names)),
    }
    return implied | dict(metadata) | {"settings": json.dumps(settings)}
