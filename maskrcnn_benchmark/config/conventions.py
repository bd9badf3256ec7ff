"""The settings that belong to a set of weights: its pixel format and its box conventions."""

import math
from typing import Any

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
"""A built model takes these over from the weights that it loads."""

FIXED = ("MODEL.BOX_CONVENTION", "MODEL.ANCHOR_STYLE", "MODEL.RULES")
"""The data depends on these too, so the config decides, and a mismatch is reported."""

ORIGINAL_PASTING = "MODEL.ROI_MASK_HEAD.ORIGINAL_PASTING"
"""torchvision's weights ask for this. A model adopts it only to predict, so training ends it."""

FITTED_INPUT = ("INPUT.CHANNELS", "INPUT.INTENSITY_RANGE", "INPUT.TILE_SCALE")
"""These were fitted to the training images, and hold wherever a config leaves them open."""


def follows_detectron2(cfg: Config) -> bool:
    return cfg.MODEL.RULES == "detectron2"


def intensity_range_of(cfg: Config) -> tuple[float, ...]:
    limits = tuple(map(float, cfg.INPUT.INTENSITY_RANGE))
    if limits and not (len(limits) == 2 and -math.inf < limits[0] < limits[1] < math.inf):
        raise InputError(
            f"INPUT.INTENSITY_RANGE is {limits}. Give the value of black, then a higher one of "
            'white, such as "(0, 4095)".'
        )
    return limits


def conventions_of(cfg: Config) -> dict[str, Any]:
    values = flatten(cfg)
    return {key: values[key] for key in ADOPTED + FIXED}
