"""What a family of models says about fine-tuning it on a user's data."""

from collections.abc import Mapping

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.node import Values


class Recipe:
    """How a family is fine-tuned. This base suits any family whose architecture is in its config.

    A family names its own in the class attribute `recipe`. Configs are given by their shipped
    names.
    """

    title = "model"
    """What messages call a model of the family."""
    architecture_key = ""
    """The config key that a weights file fills with its architecture, if weights bring that."""
    weights_keys: tuple[str, ...] = ()
    """Prefixes of the config keys that such weights bring."""
    largest_cpu_batch: int | None = None
    """The most images in a batch that `train --data` chooses for a CPU."""
    budget_configs: Mapping[str, str] = {}
    """For some configs, the one that makes better use of a time budget on a CPU."""

    def config_for_weights(self, cfg: Config, stored: Values) -> str:
        """The config that fine-tunes weights which bring their architecture.

        `stored` are the weights' own settings, and `cfg` has taken over those that were open.
        """
        return ""

    def size_settings(self, cfg: Config) -> Values:
        """The settings that suit the size of such weights, and so overrule that config's."""
        return {}

    def fixes_input_size(self, cfg: Config) -> bool:
        """Whether the model takes one image size only, which the data must not change."""
        return bool(cfg.INPUT.FIXED_SIZE)

    def crowd_settings(self, cfg: Config, objects: int) -> dict[str, int]:
        """The family's own limits that suit images, or tiles, with up to this many objects."""
        proposals = cfg.MODEL.RPN.FPN_POST_NMS_TOP_N_TEST
        least = proposals if cfg.INPUT.TILE_SCALE else max(proposals, 1000)
        stages = ("PRE_NMS", "POST_NMS", "FPN_POST_NMS")
        return {f"MODEL.RPN.{stage}_TOP_N_TEST": max(least, 4 * objects) for stage in stages}
