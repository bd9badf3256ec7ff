"""The one way from a trained model's name to its config and its network."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import follows_detectron2
from maskrcnn_benchmark.config.limits import CANDIDATES, GROWING, limits_set_by
from maskrcnn_benchmark.config.settings import Origin, Request, Settings
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.structures.model_info import ModelInfo, set_info
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer
from maskrcnn_benchmark.weights.importers.detectron2 import own_config
from maskrcnn_benchmark.weights.matching import layers
from maskrcnn_benchmark.weights.own_model import with_fitted_input, with_stored_heads, with_weights
from maskrcnn_benchmark.weights.run_folder import RunFolder, file_of, weights_at
from maskrcnn_benchmark.weights.sources import read_source

_REMEDY = "Name a trained checkpoint of this config with --ckpt or MODEL.WEIGHT."
_DRAWING = (
    Tensor.uniform_,
    Tensor.normal_,
    nn.init.uniform_,
    nn.init.normal_,
    nn.init.kaiming_uniform_,
)
"""The functions that fill a tensor with random numbers. All of `nn.init` draws through them."""


class Trained:
    """A model that was read, with its `cfg` and the `source` of its weights, but not yet built.

    `model` is a run's folder, a weights file or a name. Without one, the weights are the last
    checkpoint in OUTPUT_DIR or else MODEL.WEIGHT, as in the original. `config`, a config or its
    file, takes the place of the one that the weights hold. So does a Request, with its overrides.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None,
        config: Config | Request | str | os.PathLike[str] | None = None,
        overrides: Sequence[object] = (),
    ) -> None:
        config = config or (own_config(os.fspath(model)) if model else None)
        if isinstance(config, Request):
            request = config
        elif isinstance(config, Config):
            request = Request(overrides=overrides, base=config)
        else:
            request = Request(config, overrides)
        cfg = request.settings.cfg
        folder = RunFolder(cfg.OUTPUT_DIR)
        names_weights = request.is_given("MODEL.WEIGHT") or request.is_given("MODEL.WEIGHTS")
        is_named = model or (follows_detectron2(cfg) and names_weights)
        if not is_named and folder.has_checkpoint():
            self.source, self._checkpoint = folder.read_latest(cfg)
        elif model or cfg.MODEL.WEIGHT:
            self.source = weights_at(model) if model else file_of(cfg.MODEL.WEIGHT)
            self._checkpoint = read_source(self.source, cfg)
        else:
            raise InputError(f"There is no checkpoint in {cfg.OUTPUT_DIR!r}. {_REMEDY}")
        if model and not config:
            request = self._as_stored(request)
        settings = with_weights(request.settings, self._checkpoint)
        settings = with_stored_heads(settings, self._checkpoint)
        settings = with_fitted_input(settings, self._checkpoint)
        self.cfg = _with_given_limits(settings, request).cfg

    def _as_stored(self, request: Request) -> Request:
        """The request with the checkpoint's own settings under it, for this machine and folder."""
        if "config" not in self._checkpoint:
            raise InputError(
                f"{self.source} does not hold its config. Name one with --config-file."
            )
        here = {
            "MODEL.DEVICE": request.settings.cfg.MODEL.DEVICE,
            "OUTPUT_DIR": Path(self.source).parent,
        }
        request = Request(overrides=request.overrides, stored=self._checkpoint["config"] | here)
        request.warn_of_sizes()
        return request

    def build(self) -> nn.Module:
        """The network with all its weights, on the CPU and in evaluation mode."""
        with _WithoutRandomWeights():  # A weight that the checkpoint lacks is an error below.
            model = build_detection_model(self.cfg)
        checkpointer = DetectronCheckpointer(self.cfg, model)
        checkpointer.restore(self.source, self._checkpoint, resume=False)
        if "origin" in self._checkpoint and (unused := _unused(checkpointer.report.skipped)):
            raise InputError(
                f"The config has no place for {layers(unused)} of {self.source}. Use its own."
            )
        if missing := checkpointer.report.fresh:
            raise InputError(f"{self.source} has no weights for {layers(missing)}. {_REMEDY}")
        # No checkpointer takes these over or saves them, since further training outdates them.
        set_info(model, thresholds=ModelInfo.from_dict(self._checkpoint).thresholds)
        return model.eval()


class _WithoutRandomWeights(TorchFunctionMode):
    """A block that sets parameters to zero where it would draw them, for a model that loads all."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if function in _DRAWING and isinstance(target, nn.Parameter):
            return nn.init.zeros_(target)
        return function(*args, **kwargs)


def _unused(skipped: Sequence[str]) -> list[str]:
    """The skipped tensors that would change the result. Masks or keypoints may be turned off."""
    return [
        key for key in skipped if not key.startswith(("roi_heads.mask.", "roi_heads.keypoint."))
    ]


def _with_given_limits(settings: Settings, request: Request) -> Settings:
    """Keep the limit on candidates from growing, if the user's overrides set it."""
    if CANDIDATES not in limits_set_by(request.given_keys) or request.is_given(GROWING):
        return settings
    growing = tuple(limit for limit in settings.cfg.value(GROWING) if limit != CANDIDATES)
    return settings.imposed({GROWING: growing}, Origin.DERIVED)
