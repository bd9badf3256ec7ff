"""Fine-tune a Hub detector with a plain transformers loop, and with `maskrcnn train --data`.

The loop has bfloat16 where it is native, channels-last and fused AdamW, at DETR's published rates.
It takes batches of two at 384/640 with flips, from our loader, and is scored by the same code.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from timing import SHARED, describe

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.build import evaluation_loaders, training_loader
from maskrcnn_benchmark.evaluation.scoring import evaluate
from maskrcnn_benchmark.reporting.history import read_summary
from maskrcnn_benchmark.runs.recipe import plan_for_data
from maskrcnn_benchmark.runs.train import start_run
from maskrcnn_benchmark.structures.bounding_box import Pixels, boxlist_type
from maskrcnn_benchmark.structures.image_list import to_image_list
from maskrcnn_benchmark.utils.devices import autocast, resolve_dtype

PLAIN = {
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
UNTIMED = 3


def plain_config(arguments: argparse.Namespace) -> Config:
    words = [word for pair in PLAIN.items() for word in pair]
    return plan_for_data(arguments.data, None, [*start(arguments), *words]).cfg


def start(arguments: argparse.Namespace) -> list[Any]:
    return ["SEED", arguments.seed, "MODEL.WEIGHT", f"hf://{arguments.model}"]


def build_peer(cfg: Config, name: str) -> tuple[Any, Callable[[Any, Any], None]]:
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
        with autocast(device, resolve_dtype("auto", device)):
            loss = model(*inputs(images), labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 0.1)
        optimizer.step()

    return model, step


def inputs(images: Any) -> tuple[torch.Tensor, torch.Tensor]:
    pixels = images.tensors.contiguous(memory_format=torch.channels_last)
    mask = to_image_list([pixels.new_ones(1, *size) for size in images.image_sizes])
    return pixels, mask.tensors[:, 0].long()


def batches(cfg: Config) -> Iterator[tuple[Any, Any]]:
    for images, targets, _ in training_loader(cfg, False, 0, cfg.SEED):
        yield images.to(cfg.MODEL.DEVICE), targets.to(cfg.MODEL.DEVICE)


@torch.no_grad()
def score_peer(cfg: Config, model: Any) -> float:
    loader, found = evaluation_loaders(cfg, False)[0], {}
    for images, _, indices in loader:
        output = model.eval()(*inputs(images.to(cfg.MODEL.DEVICE)))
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


def steps_of(side: str, arguments: argparse.Namespace) -> dict[str, Any]:
    """Train on the plain loop's batches, for `--steps` if there are no `--minutes`."""
    cfg, model = plain_config(arguments), None
    torch.manual_seed(arguments.seed)
    if side == "whole":
        cfg.MODEL.BACKBONE.FREEZE_CONV_BODY_AT, cfg.MODEL.HUB.OPTIONS = 0, ()
    if side != "peer":
        step: Any = start_run(cfg).choose_step()
    else:
        model, step = build_peer(cfg, arguments.model)
    times, last = [], time.perf_counter()
    for batch in batches(cfg):
        step(*batch)
        if cfg.MODEL.DEVICE.startswith("cuda"):
            torch.cuda.synchronize()
        times.append(time.perf_counter() - last)
        last += times[-1]
        if len(times) >= UNTIMED + arguments.steps and sum(times) >= 60 * arguments.minutes:
            break
    return {"times": times, "AP": score_peer(cfg, model) if model and arguments.minutes else None}


def apart(side: str, minutes: float) -> dict[str, Any]:
    """In a process of its own, since our step changes how memory is allocated."""
    command = [sys.executable, *sys.argv, "--side", side, "--minutes", str(minutes)]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def fine_tune(arguments: argparse.Namespace) -> str:
    with tempfile.TemporaryDirectory() as folder:
        words = [*start(arguments), "OUTPUT_DIR", folder, "SOLVER.MAX_MINUTES", arguments.minutes]
        command = ["-m", "maskrcnn_benchmark", "train", "--data", arguments.data, *words]
        subprocess.run([sys.executable, *map(str, command)], check=True)
        summary = read_summary(folder)
    ap = next(iter(summary["results"].values()))["bbox"]["AP"]
    return f"our recipe: box AP {ap:.3f} after {summary['iteration']} steps"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=SHARED / "data/balloon")
    parser.add_argument("--model", default="facebook/detr-resnet-50", help="of the type DETR")
    parser.add_argument(
        "--minutes", type=float, default=10, help="of each side; 0 times steps only"
    )
    parser.add_argument("--steps", type=int, default=20, help="that are timed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        return print(json.dumps(steps_of(arguments.side, arguments)))

    lines = [describe(torch.device(plain_config(arguments).MODEL.DEVICE))]
    if arguments.minutes:
        lines.append(fine_tune(arguments))
        print(lines[-1], flush=True)
        peer = apart("peer", arguments.minutes)
        lines.append(f"plain loop: box AP {peer['AP']:.3f} after {len(peer['times'])} steps")
    times = {side: apart(side, 0)["times"] for side in ("recipe", "peer", "whole")}
    for side, title in (("recipe", "of the recipe"), ("whole", "with every layer trained")):
        pairs = list(zip(times["peer"], times[side]))[UNTIMED:]
        theirs, ours = map(median, zip(*pairs))
        lines.append(
            f"Our step {title} is {median(a / b for a, b in pairs):.2f} times as fast on the same "
            f"batches: {ours:.3f} s against {theirs:.3f} s"
        )
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
