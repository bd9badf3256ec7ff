"""Time the training step beside torchvision's. `KEY VALUE` pairs change this project's config."""

import argparse
import copy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import workloads
from timing import SHARED, describe, race

from maskrcnn_benchmark.utils.devices import dtype_name, resolve_dtype

OURS, TUNED, STOCK = "maskrcnn_benchmark", "tuned torchvision", "torchvision"
_GPU_BATCHES = {"small": 4, "maskrcnn": 12, "retinanet": 12, "mlperf-retinanet": 32}

TRAINED = ["MODEL.ROI_HEADS.NEAR_TRUTH", 256]
"""Proposals near the objects fill the mask head, as a trained RPN's do. The peer gets them too."""


def contestants(
    name: str, coco: Path, device: torch.device, sides: Sequence[str], overrides: Sequence[Any] = ()
) -> tuple[Any, dict[str, Any]]:
    """The config, and for each side a function that takes one step."""
    on_gpu = device.type == "cuda"
    batch = ["SOLVER.IMS_PER_BATCH", _GPU_BATCHES[name] if on_gpu or name == "small" else 2]
    cfg = workloads.configure(name, coco, device, [*batch, *overrides])
    peer, batches = workloads.peer(cfg), workloads.wide_batches(cfg, 2 if on_gpu else 1)
    steps = {}
    for side in sides:
        if side == OURS:
            steps[side] = workloads.our_step(cfg, workloads.ours(cfg, peer), batches)
        else:
            dtype = resolve_dtype("auto", device) if side == TUNED else torch.float32
            model = copy.deepcopy(peer)
            steps[side] = workloads.peer_step(cfg, model, batches, dtype, side == TUNED)
    return cfg, steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=workloads.CONFIGS, default="maskrcnn")
    parser.add_argument("--coco", type=Path, default=SHARED / "data/coco", help="a COCO folder")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--skip-stock", action="store_true", help="only the tuned peer")
    parser.add_argument("--trained", action="store_true", help="with a full mask head")
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE")
    arguments = parser.parse_args()
    device, sides = arguments.device, [OURS, TUNED, STOCK][: 3 - arguments.skip_stock]
    overrides = [*TRAINED * arguments.trained, *arguments.opts]
    cfg, steps = contestants(arguments.model, arguments.coco, device, sides, overrides)
    times = race(steps, arguments.rounds, 6 if device.type == "cuda" else 1)
    if device.type == "cuda":
        step = steps[OURS].args[0]
        graphs = step.graph_status()
        if cfg.SOLVER.CUDA_GRAPHS and not graphs.captured:
            sys.exit(f"The step was not captured, since {graphs.reason}.")
        if not all(loss.isfinite() for loss in steps[OURS]().values()):
            sys.exit("The losses are not finite.")
        if cfg.SOLVER.COMPILE and not getattr(step, "compiled", False):
            sys.exit("The step was not compiled.")
    batch, precision = cfg.SOLVER.IMS_PER_BATCH, dtype_name(resolve_dtype(cfg.DTYPE, device))
    print(f"{arguments.model}, batch {batch}, {precision}", *arguments.opts, "|", describe(device))
    for side, time in times.items():
        print(f"  {side:20}{time:9.4f} s{batch / time:9.2f} images/s{time / times[OURS]:7.2f}x")


if __name__ == "__main__":
    main()
