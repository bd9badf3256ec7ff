"""The settings that belong to a set of weights: its pixel format and its box conventions."""

import math

from maskrcnn_benchmark.config.node import Config, flatten
from maskrcnn_benchmark.errors import InputError

ADOPTED = (
    "INPUT.TO_BGR255",
    "INPUT.PIXEL_MEAN",
    "INPUT.PIXEL_STD",
    "MODEL.RESNETS.STRIDE_IN_1X1",
    "MODEL.FROZEN_BN_EPS",
    "MODEL.ROI_ALIGN_ALIGNED",
)
"""The keys whose values a built model takes over from the weights that it loads."""

FIXED = ("MODEL.BOX_CONVENTION", "MODEL.ANCHOR_STYLE", "MODEL.RULES")
"""The keys that the data depends on too, so that the config decides, and a mismatch is reported."""

ORIGINAL_PASTING = "MODEL.ROI_MASK_HEAD.ORIGINAL_PASTING"
"""A key that torchvision's weights set. A model adopts it only to predict, so training ends it."""

FITTED_INPUT = (
    "INPUT.CHANNELS",
    "INPUT.SHOWN_CHANNELS",
    "INPUT.INTENSITY_RANGE",
    "INPUT.TILE_SCALE",
)
"""The keys that were fitted to the training images, and hold where a config leaves them open."""


def follows_detectron2(cfg: Config) -> bool:
    """Whether the model resizes, breaks ties and pastes masks by detectron2's rules."""
    return cfg.MODEL.RULES == "detectron2"


def intensity_range_of(cfg: Config) -> tuple[float, ...]:
    """The values of black and white in INPUT.INTENSITY_RANGE, checked. Empty if it is not set."""
    limits = tuple(map(float, cfg.INPUT.INTENSITY_RANGE))
    rises = all(low < high for low, high in zip(limits[::2], limits[1::2]))
    if len(limits) % 2 or not (rises and all(map(math.isfinite, limits))):
        raise InputError(
            f"INPUT.INTENSITY_RANGE is {limits}. Give the value of black, then a higher one of "
            'white, such as "(0, 4095)", or such a pair for each channel in turn.'
        )
    return limits


def conventions_of(cfg: Config) -> dict[str, object]:
    """The config's values of the ADOPTED and FIXED keys, by dotted key."""
    values = flatten(cfg)
    return {key: values[key] for key in ADOPTED + FIXED}
