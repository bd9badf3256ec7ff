"""The types of transformers' detectors that are supported, and building one from its config."""

import ast
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from types import ModuleType
from typing import Any

from packaging.version import Version
from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.hub import losses
from maskrcnn_benchmark.modeling.hub.configs import NetworkConfig
from maskrcnn_benchmark.utils.imports import how_to_install, import_extra
from maskrcnn_benchmark.utils.spelling import suggest

OLDEST = "5.22"
"""The oldest supported release of transformers: the lower bound of the extra."""
SEGMENTER = "RfDetrForInstanceSegmentation"
TIES = "tied_parameters"
"""The key in a stored config that maps each further name of a shared parameter to its first."""

_NAMES_CODE = ("auto_map", "attn_implementation", "_attn_implementation", "experts_implementation")
_OVERRULED = {"anchor_image_size": None, "eval_size": None}
"""With these set, a model can be tested at one size only."""


Description = Mapping[str, Any]
"""A model's `config.json`, parsed."""


@dataclass(frozen=True)
class Kind:
    """One type of transformers' detectors, and what training it needs to know."""

    title: str
    """The name that messages use."""
    network: str
    """The prefix of its model class in transformers, such as `Detr`."""
    processor: str
    """The prefix of its image processor's class."""
    recipe: str
    """The name of the recipe that fine-tunes it."""
    criterion: losses.Criterion
    reads_padding: bool = False
    """Whether it masks a batch's padding. The others take it for a part of the image."""
    is_square: bool = False
    """Whether its input must be square."""

    def multiple(self, config: NetworkConfig) -> int:
        """What the sides of the network's input must be multiples of."""
        if self.reads_padding:
            return 1
        if not self.is_square:
            # DEIMv2's light encoder halves its only map once more.
            is_light = getattr(config, "encoder_type", "") == "lite"
            return max(config.feat_strides) * (2 if is_light else 1)
        body = config.backbone_config
        return body.patch_size * getattr(body, "num_windows_side", body.num_windows)


KINDS = {
    "detr": Kind("DETR", "Detr", "Detr", "detr", losses.detr, reads_padding=True),
    "rt_detr": Kind("RT-DETR", "RTDetr", "RTDetr", "rt_detr", losses.rt_detr),
    "rt_detr_v2": Kind("RT-DETRv2", "RTDetrV2", "RTDetr", "rt_detr", losses.rt_detr),
    "d_fine": Kind("D-FINE", "DFine", "RTDetr", "d_fine", losses.rt_detr),
    "deimv2": Kind("DEIMv2", "Deimv2", "RTDetr", "deimv2", losses.rt_detr),
    "lw_detr": Kind(
        "LW-DETR", "LwDetr", "DeformableDetr", "lw_detr", losses.lw_detr, is_square=True
    ),
    "rf_detr": Kind("RF-DETR", "RfDetr", "RfDetr", "rf_detr", losses.lw_detr, is_square=True),
}
"""The supported kinds, by their config's `model_type`."""


def stored_description(cfg: Config) -> dict[str, Any]:
    """The model's transformers config, parsed from MODEL.HUB.CONFIG."""
    try:
        description = json.loads(cfg.MODEL.HUB.CONFIG)
        KINDS[description["model_type"]]
    except (LookupError, TypeError, ValueError):
        raise InputError(
            "MODEL.HUB.CONFIG describes no detector. Leave it out, and set MODEL.WEIGHT to one, "
            "such as hf://facebook/detr-resnet-50."
        ) from None
    return description


def segments(description: Description) -> bool:
    """Whether the described model has a mask head."""
    return SEGMENTER in (description.get("architectures") or ())


@contextmanager
def quiet_transformers() -> Iterator[ModuleType]:
    """Import transformers, and yield it with its progress bars and warnings turned off.

    Its reports are not about our settings. Raises InputError if it is missing or too old.
    """
    library = import_extra("transformers", "transformers")
    for needed in ("scipy", "timm"):
        import_extra(needed, "transformers")
    found = version("transformers")
    if Version(found) < Version(OLDEST):
        raise InputError(
            f"This needs transformers {OLDEST} or later, but {found} is installed. "
            f"{how_to_install('transformers')}"
        )
    logs = library.logging
    level = logs.get_verbosity()
    had_bars = logs.is_progress_bar_enabled()
    logs.set_verbosity(logging.ERROR)
    logs.disable_progress_bar()
    try:
        yield library
    finally:
        logs.set_verbosity(level)
        if had_bars:
            logs.enable_progress_bar()


def network_class(library: ModuleType, description: Description) -> Any:
    """The model class in transformers for this description.

    It is always one of the library's own, so that no repository's code is run.
    """
    detector = f"{KINDS[description['model_type']].network}ForObjectDetection"
    return getattr(library, SEGMENTER if segments(description) else detector)


def config_of(library: ModuleType, description: Description, **changes: object) -> Any:
    """Build transformers' config object from a description, with `changes` to its keys."""
    settings = _without_code({**description, **changes})
    settings.pop(TIES, None)
    try:
        return network_class(library, description).config_class.from_dict(settings)
    except Exception as error:  # Its validators' errors share no base.
        cause = " ".join(str(error).split())
        raise InputError(f"transformers refuses the model's config: {cause}") from error


def _without_code(settings: Mapping[str, object]) -> dict[str, object]:
    """The `settings` without the keys that can name code, at any depth.

    An attention implementation may name a repository, whose kernel would be fetched and run.
    """
    return {
        key: _without_code(value) if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if not str(key).startswith(_NAMES_CODE)
    }


def build_network(description: Description, options: Sequence[str], classes: int) -> Any:
    """Build transformers' model for `classes` classes, with fresh weights.

    `options` are the `key=value` changes of MODEL.HUB.OPTIONS. Exactly those parameters are shared
    that the loaded model shared.
    """
    changes: dict[str, object] = {
        key: value for key, value in _OVERRULED.items() if key in description
    }
    for option in options:
        key, _, text = map(str.strip, option.partition("="))
        if key not in description:
            raise InputError(
                f"MODEL.HUB.OPTIONS names {key}, which is not in this model's config."
                f"{suggest(key, description)}"
            )
        try:
            changes[key] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            changes[key] = text
    names = {index: str(index) for index in range(classes)}
    with quiet_transformers() as library:
        config = config_of(
            library, description, **changes, id2label=names, tie_word_embeddings=False
        )
        try:
            network = network_class(library, description)(config)
        except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"transformers cannot build this model: {error}. Check MODEL.HUB.OPTIONS."
            ) from error
    for name, first in description.get(TIES, {}).items():
        owner, _, attribute = name.rpartition(".")
        setattr(network.get_submodule(owner), attribute, network.get_parameter(first))
    return network


def ties_of(network: nn.Module) -> dict[str, str]:
    """Map each further name of a shared parameter to its first name.

    transformers ties the heads of a fresh model, but not those that differ in a file.
    """
    firsts = {id(parameter): name for name, parameter in network.named_parameters()}
    every = network.named_parameters(remove_duplicate=False)
    return {name: firsts[id(p)] for name, p in every if firsts[id(p)] != name}
