"""This project's detectors and torchvision's, with the same weights and the same real images."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import near_objects
import torch
from torch import nn
from torchvision import models
from torchvision.models.detection.backbone_utils import _resnet_fpn_extractor
from torchvision.ops import FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from maskrcnn_benchmark.config import Config, load_config
from maskrcnn_benchmark.data import make_data_loader
from maskrcnn_benchmark.engine.steps.build import build_step
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.solver import make_optimizer
from maskrcnn_benchmark.utils.devices import autocast, cudnn_search
from maskrcnn_benchmark.weights.importers.torchvision import import_detector
from maskrcnn_benchmark.weights.matching import load_tensors

CONFIGS = {
    "maskrcnn": ("torchvision/maskrcnn_resnet50_fpn", "MODEL.ROI_BOX_HEAD.NUM_CLASSES", 81),
    "retinanet": ("torchvision/retinanet_resnet50_fpn", "MODEL.RETINANET.NUM_CLASSES", 264),
    "mlperf-retinanet": ("mlperf/retinanet",),
    "small": (
        *("finetune/mask_rcnn_R_18_FPN_cpu", "MODEL.ROI_BOX_HEAD.NUM_CLASSES", 81),
        *("SOLVER.OPTIMIZER", "adamw", "SOLVER.CLIP_GRAD_NORM", 0),
        *("MODEL.ROI_MASK_HEAD.BATCH_SIZE_PER_IMAGE", 0),  # The peer learns from every positive.
    ),
}


def configure(name: str, coco: Path, device: torch.device, overrides: Sequence[Any] = ()) -> Config:
    """The rate is zero, so that both sides keep the same weights and find the same RoIs."""
    file, *settings = CONFIGS[name]
    data = [str(coco / "annotations/instances_train2017.json")]
    settings += ["DATASETS.TRAIN", data, "DATASETS.TEST", data, "OUTPUT_DIR", "", "SEED", 0]
    settings += ["MODEL.DEVICE", device.type, "DTYPE", "auto", "MODEL.WEIGHT", ""]
    settings += ["MODEL.FROZEN_BN_EPS", 1e-5, "SOLVER.BASE_LR", 0, "SOLVER.GRAPH_SHAPES", 1]
    return load_config(file, [*settings, *overrides])


def peer(cfg: Config) -> nn.Module:
    """torchvision's model of the config's shape, with seeded weights of a trained net's scale."""
    torch.manual_seed(0)
    if cfg.MODEL.BACKBONE.CONV_BODY == "R-18-FPN":
        return _small_peer(cfg)
    kind = models.resnext50_32x4d if cfg.MODEL.RESNETS.NUM_GROUPS > 1 else models.resnet50
    body = kind(norm_layer=FrozenBatchNorm2d)
    for name, scale in body.named_buffers():
        if name.endswith("bn3.weight"):
            scale.fill_(0.25)
    if cfg.MODEL.RETINANET_ON:
        backbone = _resnet_fpn_extractor(body, 3, [2, 3, 4], LastLevelP6P7(256, 256))
        columns = cfg.MODEL.RETINANET.NUM_CLASSES - 1 + cfg.MODEL.RETINANET.BACKGROUND_CHANNEL
        model = models.detection.RetinaNet(backbone, columns)
    else:
        backbone = _resnet_fpn_extractor(body, 3)
        model = models.detection.MaskRCNN(
            backbone,
            cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES,
            box_batch_size_per_image=cfg.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE,
        )
    return model


def _small_peer(cfg: Config) -> nn.Module:
    """The small recipe's layers and numbers of proposals and RoIs, in torchvision's parts."""
    model, parts, body = cfg.MODEL, models.detection, models.resnet18()
    width, hidden = model.RESNETS.BACKBONE_OUT_CHANNELS, model.ROI_BOX_HEAD.MLP_HEAD_DIM
    layers, classes = model.ROI_MASK_HEAD.CONV_LAYERS, model.ROI_BOX_HEAD.NUM_CLASSES
    for frozen in (body.conv1, body.bn1, body.layer1):
        frozen.requires_grad_(False)
    stages = {f"layer{n + 1}": str(n) for n in range(4)}
    return parts.MaskRCNN(
        parts.backbone_utils.BackboneWithFPN(body, stages, [64, 128, 256, 512], width),
        rpn_pre_nms_top_n_train=model.RPN.PRE_NMS_TOP_N_TRAIN,
        rpn_post_nms_top_n_train=model.RPN.FPN_POST_NMS_TOP_N_TRAIN,
        rpn_batch_size_per_image=model.RPN.BATCH_SIZE_PER_IMAGE,
        box_batch_size_per_image=model.ROI_HEADS.BATCH_SIZE_PER_IMAGE,
        box_head=parts.faster_rcnn.TwoMLPHead(width * 49, hidden),
        box_predictor=parts.faster_rcnn.FastRCNNPredictor(hidden, classes),
        mask_head=parts.mask_rcnn.MaskRCNNHeads(width, layers, 1),
        mask_predictor=parts.mask_rcnn.MaskRCNNPredictor(layers[-1], layers[-1], classes),
    )


def ours(cfg: Config, like: nn.Module) -> nn.Module:
    model = build_detection_model(cfg)
    if cfg.MODEL.BACKBONE.CONV_BODY == "R-18-FPN":  # Its mask head is full whatever the weights.
        return model.to(cfg.MODEL.DEVICE)
    assert not load_tensors(model, import_detector(like.state_dict())["model"], "The peer").fresh
    return model.to(cfg.MODEL.DEVICE)


def wide_batches(cfg: Config, count: int) -> list[tuple[Any, Any]]:
    """The loader's first batches of wide images, on the device."""
    wide = (b for b in make_data_loader(cfg) if b[0].pixels.shape[1] <= b[0].pixels.shape[2])
    device = cfg.MODEL.DEVICE
    return [(i.to(device), t.to(device)) for i, t, _ in itertools.islice(wide, count)]


def our_step(cfg: Config, model: nn.Module, batches: list[Any]) -> Callable[[], Any]:
    device = torch.empty(0, device=cfg.MODEL.DEVICE).device
    step = build_step(cfg, model.train(), make_optimizer(cfg, model), device, None)
    turns = itertools.cycle(batches)
    return partial(lambda step: step(*next(turns)), step)


def for_peer(images: Any, targets: Any, masks: bool) -> tuple[list[Any], list[Any]]:
    pictures, truths = [], []
    for pixels, (height, width), target in zip(images.pixels, images.image_sizes, targets):
        pictures.append(pixels[:height, :width].permute(2, 0, 1).contiguous() / 255)
        truths.append({"boxes": target.bbox, "labels": target.get_field("labels")})
        if masks:
            bitmaps = target.get_field("masks").get_mask_tensor().view(-1, height, width)
            truths[-1]["masks"] = bitmaps.to(pixels.device)
    return pictures, truths


def tune(model: Any) -> None:
    model.to(memory_format=torch.channels_last)
    model.backbone.register_forward_pre_hook(
        lambda _, inputs: inputs[0].contiguous(memory_format=torch.channels_last)
    )


def peer_step(
    cfg: Config,
    model: Any,
    batches: list[Any],
    dtype: torch.dtype,
    tuned: bool,
    full_mask_head: bool,
) -> Callable[[], None]:
    """Its images and masks come resized, like ours.

    Tuning is channels-last, a fused update and cuDNN's search. The search stays off where the
    number of mask RoIs is drawn at random, since each new number would start it again.
    """
    device = torch.device(cfg.MODEL.DEVICE)
    model.transform.resize = lambda image, target: (image, target)
    model.to(device).train()
    if full_mask_head:
        near_objects.add_to_torchvision(model)
    if tuned:
        tune(model)
    trained = [p for p in model.parameters() if p.requires_grad]
    if cfg.SOLVER.OPTIMIZER == "sgd":
        optimizer: Any = torch.optim.SGD(trained, 0.0, 0.9, weight_decay=1e-4, fused=tuned or None)
    else:
        optimizer = torch.optim.Adam(trained, 0.0, fused=tuned or None)
    turns = itertools.cycle([for_peer(*batch, cfg.MODEL.MASK_ON) for batch in batches])

    def step() -> None:
        optimizer.zero_grad()
        with cudnn_search(tuned and not full_mask_head):
            with autocast(device, dtype):
                losses = model(*next(turns))
            sum(losses.values()).backward()
        optimizer.step()

    return step
