"""ImageNet weights: ResNets in the layout that timm and torchvision share, and any of timm's."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from maskrcnn_benchmark.errors import DownloadError, InputError
from maskrcnn_benchmark.weights.storage import read_checkpoint

logger = logging.getLogger(__name__)

_TIMM = "body.timm."
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def torch_conventions(mean: Sequence[float] = _MEAN, std: Sequence[float] = _STD) -> dict[str, Any]:
    return {
        "INPUT.TO_BGR255": False,
        "INPUT.PIXEL_MEAN": list(mean),
        "INPUT.PIXEL_STD": list(std),
        "MODEL.RESNETS.STRIDE_IN_1X1": False,
        "MODEL.FROZEN_BN_EPS": 1e-5,
    }


def is_resnet(state: Mapping[str, Tensor]) -> bool:
    return {"conv1.weight", "bn1.running_var", "layer1.0.conv1.weight"} <= state.keys()


def import_resnet(state: Mapping[str, Tensor], *normalisation: Sequence[float]) -> dict[str, Any]:
    """Caffe's ResNets are passed around under the same keys, but without these marks."""
    renamed = {f"stem.{k}" if k.startswith(("conv1.", "bn1.")) else k: v for k, v in state.items()}
    if normalisation or "fc.weight" in state or "bn1.num_batches_tracked" in state:
        return {"model": renamed, "conventions": torch_conventions(*normalisation)}
    logger.warning(
        "These ResNet weights do not show how they were trained. INPUT, "
        "MODEL.RESNETS.STRIDE_IN_1X1 and MODEL.FROZEN_BN_EPS must say so."
    )
    return {"model": renamed}


def timm_key(key: str) -> str:
    """One spelling for a timm body's key and the saved one: in bodies, `a.0` becomes `a_0`."""
    _, found, rest = key.partition(_TIMM)
    return _TIMM + rest.removeprefix("model.").replace("_", ".") if found else key


def import_timm(state: Mapping[str, Tensor], *normalisation: Sequence[float]) -> dict[str, Any]:
    """For a timm body. Without a `normalisation`, the config's stays."""
    renamed = {timm_key(_TIMM + key): tensor for key, tensor in state.items()}
    if not normalisation:
        logger.warning("These weights do not show how they were trained. INPUT must say so.")
        return {"model": renamed}
    return {"model": renamed, "conventions": torch_conventions(*normalisation)}


def read_from_hub(source: str, for_timm: bool = False) -> dict[str, Any]:
    """A timm model named `hf://owner/name`, or one file named `hf://owner/name/file`."""
    owner, _, rest = source.removeprefix("hf://").partition("/")
    name, _, file = rest.partition("/")
    checkpoint = read_checkpoint(_download(source, f"{owner}/{name}", file or "model.safetensors"))
    if file:
        return checkpoint
    if not (for_timm or is_resnet(checkpoint["model"])):
        raise InputError(
            f"{source} is not a ResNet or ResNeXt in timm's layout. For another of timm's models, "
            f"set MODEL.BACKBONE.CONV_BODY timm/{name.partition('.')[0]}."
        )
    about = json.loads(_download(source, f"{owner}/{name}", "config.json").read_bytes())
    trained = about.get("pretrained_cfg", {})
    importer = import_timm if for_timm else import_resnet
    return importer(checkpoint["model"], trained.get("mean", _MEAN), trained.get("std", _STD))


def _download(source: str, repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download  # Slow to import.

    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # The hub's errors, and its HTTP client's, share no base.
        cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise DownloadError(
            f"Cannot get {file} of {source}: {cause} "
            "Check the name and the network, or set MODEL.WEIGHT to a downloaded file."
        ) from error
