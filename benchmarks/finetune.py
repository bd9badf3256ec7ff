"""Fine-tune tuned torchvision on a data set, then give `maskrcnn train --data` a third of its time.

Both start from timm's ImageNet ResNet-18, and are scored by the same code.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import workloads
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timing import SHARED, describe
from torchvision import models
from torchvision.models.detection.backbone_utils import _resnet_fpn_extractor
from torchvision.ops import FrozenBatchNorm2d
from torchvision.transforms.functional import to_tensor

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.build import evaluation_loaders, training_loader
from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.evaluation.scoring import evaluate
from maskrcnn_benchmark.reporting.history import read_summary
from maskrcnn_benchmark.runs.recipe import plan_for_data
from maskrcnn_benchmark.structures.bounding_box import Pixels, boxlist_type
from maskrcnn_benchmark.utils.devices import autocast, resolve_dtype

WEIGHTS = "timm/resnet18.a1_in1k"
SHORT, LONG = 320, 512


def build_peer(cfg: Config) -> Any:
    body = models.resnet18(norm_layer=FrozenBatchNorm2d)
    body.load_state_dict(load_file(hf_hub_download(WEIGHTS, "model.safetensors")))
    classes = cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES
    model = models.detection.MaskRCNN(_resnet_fpn_extractor(body, 3), classes, SHORT, LONG)
    workloads.tune(model)
    return model.to(cfg.MODEL.DEVICE)


def train_peer(cfg: Config, model: Any) -> float:
    """SGD at 0.01 with warm-up, cosine decay and the gradient clipped at 5. Returns the seconds."""
    device, steps = torch.device(cfg.MODEL.DEVICE), cfg.SOLVER.MAX_ITER
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(trained, 0.01, 0.9, weight_decay=1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.01, steps, pct_start=0.1, cycle_momentum=False
    )
    started = time.perf_counter()
    for images, targets, _ in training_loader(cfg, False, 0, cfg.SEED):
        batch = workloads.for_peer(images.to(device), targets.to(device), True)
        optimizer.zero_grad()
        with autocast(device, resolve_dtype("auto", device)):
            sum(model(*batch).values()).backward()
        torch.nn.utils.clip_grad_norm_(trained, 5)
        optimizer.step()
        schedule.step()
    return time.perf_counter() - started


@torch.no_grad()
def score_peer(cfg: Config, model: Any) -> float:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=SHARED / "data/balloon", help="with masks")
    parser.add_argument("--steps", type=int, default=300, help="of the peer")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    common = ["SEED", arguments.seed, "MODEL.WEIGHT", f"hf://{WEIGHTS}"]
    plain = {"OUTPUT_DIR": "", "SOLVER.MAX_ITER": arguments.steps, "SOLVER.IMS_PER_BATCH": 4}
    plain |= {"INPUT.MIN_SIZE_TRAIN": SHORT, "INPUT.MAX_SIZE_TRAIN": LONG}
    plain |= {"MODEL.BOX_CONVENTION": "continuous", "DATALOADER.NUM_WORKERS": 1}
    settings = [*common, *(word for pair in plain.items() for word in pair)]
    cfg = plan_for_data(arguments.data, "e2e_mask_rcnn_R_18_FPN_1x", settings).cfg
    torch.manual_seed(arguments.seed)
    peer = build_peer(cfg)
    seconds = train_peer(cfg, peer)
    print(describe(torch.device(cfg.MODEL.DEVICE)))
    lines = [f"tuned torchvision: mask AP {score_peer(cfg, peer):.3f} after {seconds:.0f} s"]
    print(lines[0], flush=True)

    with tempfile.TemporaryDirectory() as folder:
        budget = ["OUTPUT_DIR", folder, "SOLVER.MAX_MINUTES", seconds / 3 / 60]
        train(plan_for_data(arguments.data, None, [*common, *budget]).cfg, 0, False)
        summary = read_summary(folder)
    ap, own = (
        next(iter(summary["results"].values()))["segm"]["AP"],
        sum(summary["seconds"].values()),
    )
    lines.append(
        f"maskrcnn_benchmark: mask AP {ap:.3f} after {own:.0f} s, {own / seconds:.2f} of that"
    )
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
