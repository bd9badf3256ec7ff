"""Plain training loops of torchvision and transformers, which are the peers of `finetune.py`.

Each has bfloat16 where it is native, channels-last and a fused update. Both take their batches
from this project's loader, and are scored by its code.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
import workloads
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torchvision import models
from torchvision.models.detection.backbone_utils import _resnet_fpn_extractor
from torchvision.ops import FrozenBatchNorm2d
from torchvision.transforms.functional import to_tensor

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.build import evaluation_loaders, training_loader
from maskrcnn_benchmark.evaluation.scoring import evaluate
from maskrcnn_benchmark.runs.recipe import plan_for_data
from maskrcnn_benchmark.runs.train import start_run
from maskrcnn_benchmark.structures.bounding_box import Pixels, boxlist_type
from maskrcnn_benchmark.structures.image_list import to_image_list
from maskrcnn_benchmark.utils.devices import autocast, resolve_dtype

RESNET = "timm/resnet18.a1_in1k"
UNTIMED_STEPS = 3
_SHORT, _LONG = 320, 512
_TORCHVISION_SETTINGS = {
    "OUTPUT_DIR": "",
    "MODEL.WEIGHT": f"hf://{RESNET}",
    "MODEL.BOX_CONVENTION": "continuous",
    "INPUT.MIN_SIZE_TRAIN": _SHORT,
    "INPUT.MAX_SIZE_TRAIN": _LONG,
    "DATALOADER.NUM_WORKERS": 1,
    "SOLVER.IMS_PER_BATCH": 4,
}
_TRANSFORMERS_SETTINGS = {
    "OUTPUT_DIR": "",
    "INPUT.MIN_SIZE_TRAIN": (384,),
    "INPUT.MAX_SIZE_TRAIN": 640,
    "INPUT.MIN_SIZE_TEST": 384,
    "INPUT.MAX_SIZE_TEST": 640,
    "INPUT.SCALE_JITTER": (1, 1),
    "INPUT.CROP_SIZE": (),
    **dict.fromkeys(("INPUT.BRIGHTNESS", "INPUT.CONTRAST", "INPUT.SATURATION"), 0),
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.MAX_ITER": 10**6,
}
_EVERY_LAYER = {"MODEL.BACKBONE.FREEZE_CONV_BODY_AT": 0, "MODEL.HUB.OPTIONS": ()}


def _configure(data: Path, config_file: str | None, settings: dict[str, Any]) -> Config:
    words = [word for pair in settings.items() for word in pair]
    return plan_for_data(data, config_file, words).cfg


def _batches(cfg: Config) -> Iterator[tuple[Any, Any]]:
    for images, targets, _ in training_loader(cfg, False, 0, cfg.SEED):
        yield images.to(cfg.MODEL.DEVICE), targets.to(cfg.MODEL.DEVICE)


def run_torchvision(data: Path, steps: int, seed: int) -> tuple[float, float]:
    """Train torchvision's Mask R-CNN R-18-FPN. Returns its mask AP and the seconds of training."""
    settings = _TORCHVISION_SETTINGS | {"SEED": seed, "SOLVER.MAX_ITER": steps}
    cfg = _configure(data, "e2e_mask_rcnn_R_18_FPN_1x", settings)
    torch.manual_seed(seed)
    model = _build_torchvision(cfg)
    seconds = _train_torchvision(cfg, model)
    return _score_torchvision(cfg, model), seconds


def _build_torchvision(cfg: Config) -> Any:
    body = models.resnet18(norm_layer=FrozenBatchNorm2d)
    body.load_state_dict(load_file(hf_hub_download(RESNET, "model.safetensors")))
    classes = cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES
    model = models.detection.MaskRCNN(_resnet_fpn_extractor(body, 3), classes, _SHORT, _LONG)
    workloads.tune(model)
    return model.to(cfg.MODEL.DEVICE)


def _train_torchvision(cfg: Config, model: Any) -> float:
    """SGD at 0.01 with warm-up, cosine decay and the gradient clipped at 5. Returns the seconds."""
    device, steps = torch.device(cfg.MODEL.DEVICE), cfg.SOLVER.MAX_ITER
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(trained, 0.01, 0.9, weight_decay=1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.01, steps, pct_start=0.1, cycle_momentum=False
    )
    started = time.perf_counter()
    for images, targets in _batches(cfg):
        batch = workloads.for_peer(images, targets, True)
        optimizer.zero_grad()
        with autocast(device, resolve_dtype("auto", device)):
            sum(model(*batch).values()).backward()
        torch.nn.utils.clip_grad_norm_(trained, 5)
        optimizer.step()
        schedule.step()
    return time.perf_counter() - started


@torch.no_grad()
def _score_torchvision(cfg: Config, model: Any) -> float:
    dataset, predictions = evaluation_loaders(cfg, False)[0].dataset, []
    dataset.transforms = None
    for index in range(len(dataset)):
        image = dataset[index][0]
        (found,) = model.eval()([to_tensor(image).to(cfg.MODEL.DEVICE)])
        boxes = boxlist_type(Pixels.CONTINUOUS)(found["boxes"].cpu(), image.size)
        fields = {
            "scores": found["scores"],
            "labels": found["labels"],
            "mask": found["masks"] > 0.5,
        }
        boxes.extra_fields |= {name: value.cpu() for name, value in fields.items()}
        predictions.append(boxes)
    return evaluate(dataset, predictions, None, iou_types=("segm",))[0].results["segm"]["AP"]


def run_detr(
    side: str, name: str, data: Path, steps: int, minutes: float, seed: int
) -> tuple[list[float], float | None]:
    """Train a DETR on batches of two at 384/640, for at least `steps` timed steps and `minutes`.

    `side` is "peer" for transformers at DETR's published rates, "recipe" for this project's step,
    or "whole" for that step with every layer trained. Returns each step's seconds, and the box AP
    if the peer had `minutes`.
    """
    settings = _TRANSFORMERS_SETTINGS | {"SEED": seed, "MODEL.WEIGHT": f"hf://{name}"}
    if side == "whole":
        settings |= _EVERY_LAYER
    cfg = _configure(data, None, settings)
    torch.manual_seed(seed)
    if side == "peer":
        model, step = build_transformers(cfg, name)
    else:
        model, step = None, start_run(cfg).choose_step()
    times = []
    last = time.perf_counter()
    for batch in _batches(cfg):
        step(*batch)
        if cfg.MODEL.DEVICE.startswith("cuda"):
            torch.cuda.synchronize()
        times.append(time.perf_counter() - last)
        last += times[-1]
        if len(times) >= UNTIMED_STEPS + steps and sum(times) >= 60 * minutes:
            break
    return times, _score_transformers(cfg, model) if model and minutes else None


def time_hub_steps(side: str, weights: Path, data: Path, steps: int, dtype: str) -> list[float]:
    """The seconds of each of `steps` steps on batches of two, with every layer trained.

    `side` is "peer" or "ours". On one thread, they are the process's CPU time, which other work on
    the machine disturbs less.
    """
    settings = {"OUTPUT_DIR": "", "SEED": 0, "DTYPE": dtype, "MODEL.WEIGHT": str(weights)}
    settings |= {"MODEL.DEVICE": "cpu", "MODEL.MASK_ON": False, "INPUT.SCALE_JITTER": (1, 1)}
    settings |= {"SOLVER.IMS_PER_BATCH": 2, "DATALOADER.NUM_WORKERS": 0}
    cfg = _configure(data, None, settings | _EVERY_LAYER)
    batches = list(itertools.islice(_batches(cfg), UNTIMED_STEPS + steps))
    torch.manual_seed(0)
    if side == "peer":
        step = build_transformers(cfg, str(weights))[1]
    else:
        run = start_run(cfg)
        run.model.train()
        step = run.choose_step()
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    times = []
    for batch in batches:
        started = clock()
        step(*batch)
        times.append(clock() - started)
    return times[UNTIMED_STEPS:]


def build_transformers(cfg: Config, name: str) -> tuple[Any, Callable[[Any, Any], None]]:
    """transformers' model of this name or folder, and its training step on our loader's batches."""
    device = torch.device(cfg.MODEL.DEVICE)
    model = transformers.AutoModelForObjectDetection.from_pretrained(
        name,
        id2label={label: str(label) for label in range(cfg.MODEL.HUB.NUM_CLASSES - 1)},
        ignore_mismatched_sizes=True,
        use_kernels=False,
    ).to(device, memory_format=torch.channels_last)
    trained = {key: p for key, p in model.train().named_parameters() if p.requires_grad}
    groups = [
        {"params": [p for key, p in trained.items() if ("backbone" in key) == in_body], "lr": rate}
        for in_body, rate in ((False, 1e-4), (True, 1e-5))
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=1e-4, fused=True)

    def step(images: Any, targets: Any) -> None:
        labels = []
        for target in targets:
            corners = target.bbox / target.bbox.new_tensor(target.size * 2)
            boxes = torch.cat(
                [(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], 1
            )
            labels.append({"class_labels": target.get_field("labels") - 1, "boxes": boxes})
        optimizer.zero_grad()
        with autocast(device, resolve_dtype(cfg.DTYPE, device)):
            loss = model(*_pixels_and_mask(images), labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 0.1)
        optimizer.step()

    return model, step


def _pixels_and_mask(images: Any) -> tuple[torch.Tensor, torch.Tensor]:
    pixels = images.tensors.contiguous(memory_format=torch.channels_last)
    mask = to_image_list([pixels.new_ones(1, *size) for size in images.image_sizes])
    return pixels, mask.tensors[:, 0].long()


@torch.no_grad()
def _score_transformers(cfg: Config, model: Any) -> float:
    loader, found = evaluation_loaders(cfg, False)[0], {}
    for images, _, indices in loader:
        output = model.eval()(*_pixels_and_mask(images.to(cfg.MODEL.DEVICE)))
        results = transformers.DetrImageProcessor().post_process_object_detection(
            output, 0, list(images.image_sizes)
        )
        for index, size, one in zip(indices, images.image_sizes, results):
            found[index] = boxlist_type(Pixels.CONTINUOUS)(one["boxes"].cpu(), size[::-1])
            found[index].extra_fields = {
                "scores": one["scores"].cpu(),
                "labels": one["labels"].cpu() + 1,
            }
    predictions = [found[index] for index in sorted(found)]
    return evaluate(loader.dataset, predictions, None, iou_types=("bbox",))[0].results["bbox"]["AP"]
