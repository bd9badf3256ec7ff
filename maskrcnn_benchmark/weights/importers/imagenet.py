"""ImageNet weights: ResNets in the layout that timm and torchvision share, and any of timm's."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from torch import Tensor

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.backbone.resnet import BASIC_DEPTHS, BLOCK_COUNTS
from maskrcnn_benchmark.weights.importers.registry import IMPORTERS, Conventions, Importer
from maskrcnn_benchmark.weights.storage import Checkpoint

logger = logging.getLogger(__name__)

HubConfig = dict[str, Any]
"""The content of a JSON file that describes a model on the Hub, such as `config.json`."""

_TIMM = "body.timm."
_C4_HEAD = re.compile(r"roi_heads\.\w+\.feature_extractor\.head\.")
_THIRD_STAGE_BLOCK = re.compile(r"\blayer3\.(\d+)\.")
_MEAN = (0.485, 0.456, 0.406)
_STD = (0.229, 0.224, 0.225)
_DEAD_VARIANCE = 1e-30
"""timm's A1 ResNets have variances of 1e-45. The least in torchvision's ResNet-50 is 4e-16."""


def torch_conventions(mean: Sequence[float] = _MEAN, std: Sequence[float] = _STD) -> Conventions:
    """The conventions of weights from torchvision or timm, which take normalised RGB."""
    return {
        "INPUT.TO_BGR255": False,
        "INPUT.PIXEL_MEAN": list(mean),
        "INPUT.PIXEL_STD": list(std),
        "MODEL.RESNETS.STRIDE_IN_1X1": False,
        "MODEL.FROZEN_BN_EPS": 1e-5,
    }


def _has_timm_body(cfg: Config) -> bool:
    return cfg.MODEL.BACKBONE.CONV_BODY.startswith("timm/")


def _is_resnet(checkpoint: Checkpoint, cfg: Config) -> bool:
    """Whether the weights are a plain ResNet's, to be loaded into this project's own ResNet."""
    marks = {"conv1.weight", "bn1.running_var", "layer1.0.conv1.weight"}
    is_foreign = "format_version" not in checkpoint
    return marks <= checkpoint["model"].keys() and is_foreign and not _has_timm_body(cfg)


def _translate_resnet(checkpoint: Checkpoint, cfg: Config) -> Checkpoint:
    """Translate a plain ResNet's names, and give it torch's conventions if it has torch's marks.

    Caffe's ResNets are passed around under the same keys, but without those marks.
    """
    state = checkpoint["model"]
    conventions = checkpoint.get("conventions", {})
    renamed = {f"stem.{k}" if k.startswith(("conv1.", "bn1.")) else k: v for k, v in state.items()}
    if "fc.weight" in state or "bn1.num_batches_tracked" in state:
        conventions = torch_conventions() | conventions
    if not conventions:
        logger.warning(
            "These ResNet weights do not show how they were trained. INPUT, "
            "MODEL.RESNETS.STRIDE_IN_1X1 and MODEL.FROZEN_BN_EPS must say so."
        )
    needs_clipping = checkpoint.get("needs_clipping") or _has_dead_channels(state)
    return {"model": renamed, "conventions": conventions, "needs_clipping": needs_clipping}


def _has_dead_channels(state: Mapping[str, Tensor]) -> bool:
    """Whether a batch norm's variance has decayed to nothing, as in timm's own ResNets."""
    variances = (values for key, values in state.items() if key.endswith(".running_var"))
    return any(bool((values < _DEAD_VARIANCE).any()) for values in variances)


def _is_for_timm(checkpoint: Checkpoint, cfg: Config) -> bool:
    """Whether the weights are a plain backbone's, and the config has one of timm's as its body."""
    is_detector = any("body." in key or "res2.0." in key for key in checkpoint["model"])
    return _has_timm_body(cfg) and not is_detector


def _translate_for_timm(checkpoint: Checkpoint, cfg: Config) -> Checkpoint:
    """Name a plain backbone's tensors as those of a timm body."""
    renamed = {_timm_key(_TIMM + key): tensor for key, tensor in checkpoint["model"].items()}
    if "conventions" not in checkpoint:
        logger.warning("These weights do not show how they were trained. INPUT must say so.")
    conventions = checkpoint.get("conventions", {})
    return {"model": renamed, "conventions": conventions, "needs_clipping": True}


def _timm_key(key: str) -> str:
    """A key in the one spelling that a timm body's key and its saved twin share.

    timm renames `a.0` to `a_0` when it makes a body of a model. Other keys stay as they are.
    """
    _, found, rest = key.partition(_TIMM)
    return _TIMM + rest.removeprefix("model.").replace("_", ".") if found else key


def backbone_names(key: str) -> tuple[str, ...]:
    """What a model's tensor may be called in a plain backbone's weights.

    A deformable convolution starts from the plain one, and a C4 head from the body's last stage.
    """
    plain = key.replace(".conv2.conv.", ".conv2.")
    return plain, _C4_HEAD.sub("backbone.body.", plain), _timm_key(key)


def has_bottlenecks(checkpoint: Checkpoint) -> bool:
    """Whether the weights are of a ResNet-50 or a deeper one."""
    return any(".conv3." in key for key in checkpoint["model"])


def resnet_depth(checkpoint: Checkpoint) -> int:
    """The depth of the ResNet that the weights are of, or 0 if no built-in one has its blocks."""
    blocks = {found[1] for key in checkpoint["model"] if (found := _THIRD_STAGE_BLOCK.search(key))}
    is_basic = not has_bottlenecks(checkpoint)
    for depth, counts in BLOCK_COUNTS.items():
        if counts[2] == len(blocks) and (depth in BASIC_DEPTHS) == is_basic:
            return depth
    return 0


def has_detection_heads(checkpoint: Checkpoint) -> bool:
    """Whether the weights are an R-CNN's or a RetinaNet's, and so more than a backbone."""
    return any("rpn." in key for key in checkpoint["model"])


def body_magnitude(checkpoint: Checkpoint) -> float:
    """The median root mean square of the backbone's weight matrices, or 0 if there are none."""
    matrices = {key: tensor for key, tensor in checkpoint["model"].items() if tensor.dim() > 1}
    of_body = [tensor for key, tensor in matrices.items() if "body." in key]
    squares = [float(tensor.float().square().mean()) for tensor in of_body or matrices.values()]
    return math.sqrt(median(squares or [0.0]))


def from_timm(source: str, checkpoint: Checkpoint, about: HubConfig, cfg: Config) -> Checkpoint:
    """The weights of `hf://owner/name`, with the conventions from its config, `about`."""
    name = source.rpartition("/")[2]
    if not (_has_timm_body(cfg) or _is_resnet(checkpoint, cfg)):
        raise InputError(
            f"{source} is not a ResNet or ResNeXt in timm's layout. For another of timm's models, "
            f"set MODEL.BACKBONE.CONV_BODY timm/{name.partition('.')[0]}."
        )
    trained = about.get("pretrained_cfg", {})
    conventions = torch_conventions(trained.get("mean", _MEAN), trained.get("std", _STD))
    return checkpoint | {"conventions": conventions, "needs_clipping": "pretrained_cfg" in about}


IMPORTERS.register("ResNet", Importer(_is_resnet, _translate_resnet))
IMPORTERS.register("timm", Importer(_is_for_timm, _translate_for_timm))
