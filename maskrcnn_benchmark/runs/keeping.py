"""What `train --data` chooses otherwise for MODEL.KEEP_CLASSES.

The kept classes learn little or nothing in the run, so the model must see images as it did before.
"""

from maskrcnn_benchmark.config.conventions import FITTED_INPUT
from maskrcnn_benchmark.config.defaults import DEFAULTS
from maskrcnn_benchmark.config.node import Values
from maskrcnn_benchmark.config.settings import Origin
from maskrcnn_benchmark.runs.plan import Plan
from maskrcnn_benchmark.weights.storage import Checkpoint

_HEADS = {
    "MODEL.MASK_ON": "masks",
    "MODEL.KEYPOINT_ON": "keypoints",
    "MODEL.ROTATED_ON": "rotated boxes",
}
_TEST_SIZES = ("INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST")
_TRAINING_SIZES = ("INPUT.MIN_SIZE_TRAIN", "INPUT.MAX_SIZE_TRAIN", "INPUT.CROP_SIZE")


def _settings_of(weights: Checkpoint) -> Values:
    """The settings that the weights state, with the defaults for the others."""
    return {**DEFAULTS, **(weights.get("own_settings") or weights.get("config", {}))}


def keep_heads(plan: Plan, weights: Checkpoint) -> None:
    """Turn off each head that the weights lack, and name each that the data lacks.

    Nothing would teach the first kind the kept classes, or the second kind the new ones.
    """
    stored = _settings_of(weights)
    for switch, what in _HEADS.items():
        is_chosen = switch in plan.request.choices and not plan.is_given(switch)
        if is_chosen and plan.cfg.value(switch) and not stored[switch]:
            plan.choose({switch: False}, Origin.WEIGHTS)
            plan.notes.append(
                f"The kept classes have no {what}, so none are learned. {switch} True learns "
                "them from the data's classes alone."
            )
        elif is_chosen and stored[switch] and not plan.cfg.value(switch):
            plan.notes.append(
                f"The data has no {what}, so the model loses those of the kept classes too. To "
                f"keep them, label the data with {what}."
            )


def keep_input(plan: Plan, weights: Checkpoint) -> None:
    """Choose the weights' own image sizes, tiles, channels and intensities.

    Published weights keep only their size for testing, as theirs for training may be too costly.
    """
    stored = _settings_of(weights)
    keys = [key for key in FITTED_INPUT if stored[key]]
    if not any(
        key.startswith(("INPUT.MIN_SIZE", "INPUT.MAX_SIZE")) for key in plan.request.given_keys
    ):
        keys += _TEST_SIZES
        if "format_version" in weights:
            keys += _TRAINING_SIZES
    plan.choose({key: stored[key] for key in keys}, Origin.WEIGHTS)
