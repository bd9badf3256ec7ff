"""The settings that belong to a set of weights rather than to a run."""

from typing import Any

from maskrcnn_benchmark.config.node import Config, flatten

ADOPTED = (
    "INPUT.TO_BGR255",
    "INPUT.PIXEL_MEAN",
    "INPUT.PIXEL_STD",
    "MODEL.RESNETS.STRIDE_IN_1X1",
    "MODEL.FROZEN_BN_EPS",
    "MODEL.ROI_ALIGN_ALIGNED",
)
"""A built model takes these over from the weights that it loads."""

FIXED = ("MODEL.BOX_CONVENTION", "MODEL.ANCHOR_STYLE")
"""The data depends on these too, so the config decides, and a mismatch is reported."""


def conventions_of(cfg: Config) -> dict[str, Any]:
    values = flatten(cfg)
    return {key: values[key] for key in ADOPTED + FIXED}
