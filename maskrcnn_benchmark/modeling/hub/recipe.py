"""The recipes of the Hub's detectors, whose weights bring their architecture and image size."""

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import ADOPTED, FIXED
from maskrcnn_benchmark.config.defaults import DEFAULTS
from maskrcnn_benchmark.config.node import Values
from maskrcnn_benchmark.modeling.detector.recipe import Recipe
from maskrcnn_benchmark.modeling.hub.kinds import KINDS, stored_description
from maskrcnn_benchmark.modeling.hub.rates import authors_rates

_DETR_CPU_SIDE = 512
"""The short side of the images in DETR's recipe for a CPU."""


class HubRecipe(Recipe):
    """Fine-tunes each type of model at its authors' rates."""

    title = "Hub detector"
    architecture_key = "MODEL.HUB.CONFIG"
    weights_keys = (
        "MODEL.META_ARCHITECTURE",
        "MODEL.MASK_ON",
        "MODEL.KEYPOINT_ON",
        "MODEL.ROTATED_ON",
        "MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES",
        "MODEL.HEADS.CHANNELS",
        "MODEL.HEADS.FIT_BOXES",
        "MODEL.HEADS.MASK_RESOLUTION",
        "MODEL.ROI_MASK_HEAD.REFINEMENT",
        "MODEL.HUB.",
        "INPUT.MIN_SIZE",
        "INPUT.MAX_SIZE",
        "INPUT.FIXED_SIZE",
        "INPUT.ANTIALIAS",
        *ADOPTED,
        *FIXED,
    )
    largest_cpu_batch = 4

    def config_for_weights(self, cfg: Config, stored: Values) -> str:
        """The name of the shipped fine-tuning config that suits this Hub model and device."""
        name = KINDS[stored_description(cfg)["model_type"]].recipe
        side = stored.get("INPUT.MIN_SIZE_TEST", DEFAULTS["INPUT.MIN_SIZE_TEST"])
        can_shrink = side >= _DETR_CPU_SIDE and not self.fixes_input_size(cfg)
        if name == "detr" and can_shrink and not cfg.MODEL.DEVICE.startswith("cuda"):
            return "finetune/detr_cpu"
        return f"finetune/{name}"

    def size_settings(self, cfg: Config) -> Values:
        """The rates that the model's authors give to its size."""
        return authors_rates(stored_description(cfg))

    def fixes_input_size(self, cfg: Config) -> bool:
        """Whether every image is stretched or padded to one size."""
        return bool(cfg.INPUT.FIXED_SIZE or cfg.MODEL.HUB.PAD_TO)

    def crowd_settings(self, cfg: Config, objects: int) -> dict[str, int]:
        """Keep every query's detection, since their number is a part of the weights."""
        return {"MODEL.HUB.DETECTIONS_PER_IMG": 0}
