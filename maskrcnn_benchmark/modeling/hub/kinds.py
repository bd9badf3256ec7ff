"""The types of transformers' detectors that are supported, and building one from its config."""

import ast
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from packaging.version import Version
from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.hub import losses
from maskrcnn_benchmark.utils.imports import how_to_install, import_extra
from maskrcnn_benchmark.utils.spelling import suggest

OLDEST = "5.22"
"""The lower bound of the extra."""
SEGMENTER = "RfDetrForInstanceSegmentation"
TIES = "tied_parameters"
"""In a stored config: for each further name of a parameter, its first."""

_NAMES_CODE = ("auto_map", "attn_implementation", "_attn_implementation", "experts_implementation")
_OVERRULED = {"anchor_image_size": None, "eval_size": None}
"""With these set, a model can be tested at one size only."""


@dataclass(frozen=True)
class Kind:
    title: str
    network: str
    processor: str
    recipe: str
    criterion: losses.Criterion
    reads_padding: bool = False
    """Whether it masks a batch's padding. The others take it for a part of the image."""
    is_square: bool = False

    def multiple(self, config: Any) -> int:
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
"""By `model_type`."""


def stored_description(cfg: Config) -> dict[str, Any]:
    """MODEL.HUB.CONFIG, parsed."""
    try:
        description = json.loads(cfg.MODEL.HUB.CONFIG)
        KINDS[description["model_type"]]
    except (LookupError, TypeError, ValueError):
        raise InputError(
            "MODEL.HUB.CONFIG describes no detector. Leave it out, and set MODEL.WEIGHT to one, "
            "such as hf://facebook/detr-resnet-50."
        ) from None
    return description


def segments(description: Mapping[str, Any]) -> bool:
    return SEGMENTER in (description.get("architectures") or ())


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The library, without its progress bars and reports, which are not about our settings."""
    library = import_extra("transformers", "transformers")
    for needed in ("scipy", "timm"):
        import_extra(needed, "transformers")
    if Version(found := version("transformers")) < Version(OLDEST):
        raise InputError(
            f"This needs transformers {OLDEST} or later, but {found} is installed. "
            f"{how_to_install('transformers')}"
        )
    logs = library.logging
    level, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity(logging.ERROR)
    logs.disable_progress_bar()
    try:
        yield library
    finally:
        logs.set_verbosity(level)
        if had_bars:
            logs.enable_progress_bar()


def network_class(library: Any, description: Mapping[str, Any]) -> Any:
    """Always one of the library's own, so that no repository's code is run."""
    detector = f"{KINDS[description['model_type']].network}ForObjectDetection"
    return getattr(library, SEGMENTER if segments(description) else detector)


def config_of(library: Any, description: Mapping[str, Any], **changes: Any) -> Any:
    settings = _without_code({**description, **changes})
    settings.pop(TIES, None)
    try:
        return network_class(library, description).config_class.from_dict(settings)
    except Exception as error:  # Its validators' errors share no base.
        cause = " ".join(str(error).split())
        raise InputError(f"transformers refuses the model's config: {cause}") from error


def _without_code(settings: Mapping[str, Any]) -> dict[str, Any]:
    """An attention implementation may name a repository, whose kernel would be fetched and run."""
    return {
        key: _without_code(value) if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if not str(key).startswith(_NAMES_CODE)
    }


def build_network(description: Mapping[str, Any], options: Sequence[str], classes: int) -> Any:
    """With fresh weights, and exactly those parameters shared that the loaded model shared."""
    changes: dict[str, Any] = {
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
    """transformers ties the heads of a fresh model, but not those that differ in a file."""
    firsts = {id(parameter): name for name, parameter in network.named_parameters()}
    every = network.named_parameters(remove_duplicate=False)
    return {name: firsts[id(p)] for name, p in every if firsts[id(p)] != name}
