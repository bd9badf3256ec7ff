"""Time the training step beside torchvision's. `KEY VALUE` pairs change this project's config.

The functions that return `Rows` are the rows of `table.py` on the training step.
"""

import argparse
import copy
import re
import resource
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import near_objects
import torch
import workloads
from timing import COCO, CPU, Rows, describe, in_new_process, race, seconds, versus

from maskrcnn_benchmark.utils.devices import dtype_name, resolve_dtype

OURS, TUNED, STOCK = "maskrcnn_benchmark", "tuned torchvision", "torchvision"
_GPU_BATCHES = {"small": 4, "maskrcnn": 12, "retinanet": 12, "mlperf-retinanet": 32}
_ARITHMETIC = re.compile(r"convolution|winograd|fused_conv2d(_default)?$|::(add|b|badd)?b?mm$")


def contestants(
    name: str,
    coco: Path,
    device: torch.device,
    sides: Sequence[str],
    overrides: Sequence[Any] = (),
    full_mask_head: bool = False,
) -> tuple[Any, dict[str, Any]]:
    """The config, and for each side a function that takes one step.

    With `full_mask_head`, every side gets proposals near the objects, as from a trained RPN.
    """
    on_gpu = device.type == "cuda"
    batch = ["SOLVER.IMS_PER_BATCH", _GPU_BATCHES[name] if on_gpu or name == "small" else 2]
    cfg = workloads.configure(name, coco, device, [*batch, *overrides])
    peer, batches = workloads.peer(cfg), workloads.wide_batches(cfg, 2 if on_gpu else 1)
    steps = {}
    for side in sides:
        if side == OURS:
            model = workloads.ours(cfg, peer)
            if full_mask_head:
                near_objects.add_to_ours(model)
            steps[side] = workloads.our_step(cfg, model, batches)
        else:
            dtype = resolve_dtype("auto", device) if side == TUNED else torch.float32
            model = copy.deepcopy(peer)
            steps[side] = workloads.peer_step(
                cfg, model, batches, dtype, tuned=side == TUNED, full_mask_head=full_mask_head
            )
    return cfg, steps


def mask_rcnn() -> Rows:
    times = race(contestants("maskrcnn", COCO, CPU, [OURS, TUNED, STOCK])[1], 2)
    return [
        ("Mask R-CNN training step", versus(times, TUNED)),
        ("The same step, against torchvision's defaults", versus(times, STOCK)),
    ]


def trained_mask_rcnn() -> Rows:
    rows = []
    for name, work in (("maskrcnn", "The same step"), ("small", "The small recipe's step")):
        cfg, steps = contestants(name, COCO, CPU, [OURS, TUNED], full_mask_head=True)
        rois = cfg.SOLVER.IMS_PER_BATCH * cfg.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE // 4
        times = race(steps, 2 if name == "maskrcnn" else 7)
        rows.append((f"{work}, with a trained model's {rois} mask RoIs", versus(times, TUNED)))
    return rows


def retinanet() -> Rows:
    times = race(contestants("retinanet", COCO, CPU, [OURS, TUNED])[1], 2)
    return [("RetinaNet training step, 264 classes", versus(times, TUNED))]


def _peak_gigabytes(side: str) -> float:
    seconds(contestants("maskrcnn", COCO, CPU, [side])[1][side], 3)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def peak_memory() -> Rows:
    ours, peer = (in_new_process(_peak_gigabytes, side) for side in (OURS, TUNED))
    found = f"{ours / peer:.2f} of {TUNED}'s ({ours:.2f} GiB against {peer:.2f} GiB)"
    return [("The large step's peak memory, the whole process", found)]


def profile() -> Rows:
    seconds(step := contestants("maskrcnn", COCO, CPU, [OURS])[1][OURS], 2)
    with torch.profiler.profile() as profiler:
        whole = seconds(step)
    own = {event.key: event.self_cpu_time_total / 1e6 for event in profiler.key_averages()}
    inside = sum(time for name, time in own.items() if _ARITHMETIC.search(name))
    others = sorted((name for name in own if not _ARITHMETIC.search(name)), key=own.get)
    largest = ", ".join(f"`{name}` {own[name] / whole:.1%}" for name in others[:-4:-1])
    found = f"{1 - inside / whole:.1%}, led by {largest}"
    return [("The large step's time outside convolutions and matrix products", found)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=workloads.CONFIGS, default="maskrcnn")
    parser.add_argument("--coco", type=Path, default=COCO, help="a COCO folder")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--skip-stock", action="store_true", help="only the tuned peer")
    parser.add_argument("--trained", action="store_true", help="with a full mask head")
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE")
    arguments = parser.parse_args()
    if arguments.trained and "retinanet" in arguments.model:
        parser.error("--trained needs a model with a mask head")
    device = arguments.device
    sides = [OURS, TUNED] if arguments.skip_stock else [OURS, TUNED, STOCK]
    cfg, steps = contestants(
        arguments.model, arguments.coco, device, sides, arguments.opts, arguments.trained
    )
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
