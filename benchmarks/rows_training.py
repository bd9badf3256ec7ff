"""The table's rows on the training step."""

import math
import re
import resource

import torch
from step import OURS, STOCK, TRAINED, TUNED, contestants
from timing import COCO, CPU, Rows, in_new_process, race, seconds, versus
from torch.utils.flop_counter import FlopCounterMode

from maskrcnn_benchmark.layers.convolution import conv2d
from maskrcnn_benchmark.utils.devices import resolve_dtype

_ARITHMETIC = re.compile(r"convolution|::(add|b|badd)?b?mm$")


def mask_rcnn() -> Rows:
    times = race(contestants("maskrcnn", COCO, CPU, [OURS, TUNED, STOCK])[1], 2)
    return [
        ("Mask R-CNN training step", versus(times, TUNED)),
        ("The same step, against torchvision's defaults", versus(times, STOCK)),
    ]


def full_mask_head() -> Rows:
    rows = []
    for name, work in (("maskrcnn", "The same step"), ("small", "The small recipe's step")):
        cfg, steps = contestants(name, COCO, CPU, [OURS, TUNED], TRAINED)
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
    return [("Its peak memory, the whole process", found)]


def _fused_flops(x: torch.Size, weight: torch.Size, *_: object, out_shape: torch.Size) -> int:
    return 2 * math.prod(out_shape) * math.prod(weight[1:])


def profile() -> Rows:
    step = contestants("maskrcnn", COCO, CPU, [OURS])[1][OURS]
    fused = {torch.ops.maskrcnn.fused_conv2d: _fused_flops}
    with FlopCounterMode(display=False, custom_mapping=fused) as counter:
        step()
    dtype = resolve_dtype("auto", CPU)
    x, weight = torch.randn(2, 256, 100, 168), torch.randn(256, 256, 3, 3)
    x, weight = (tensor.to(dtype, memory_format=torch.channels_last) for tensor in (x, weight))
    times = race({"step": step, "peak": lambda: [conv2d(x, weight) for _ in range(10)]}, 2)
    rate = counter.get_total_flops() / times["step"] / 1e9
    peak = 10 * _fused_flops(x.shape, weight.shape, out_shape=conv2d(x, weight).shape)
    peak /= times["peak"] * 1e9

    with torch.profiler.profile() as profiler:
        whole = seconds(step)
    own = {event.key: event.self_cpu_time_total / 1e6 for event in profiler.key_averages()}
    inside = sum(time for name, time in own.items() if _ARITHMETIC.search(name))
    others = sorted((name for name in own if not _ARITHMETIC.search(name)), key=own.get)
    largest = ", ".join(f"`{name}` {own[name] / whole:.1%}" for name in others[:-4:-1])
    share = f"{rate / peak:.0%} of a plain 3x3 convolution's ({rate:.0f} of {peak:.0f} GFLOP/s)"
    return [
        (
            "Its time outside convolutions and matrix products",
            f"{1 - inside / whole:.1%}, led by {largest}",
        ),
        ("Its arithmetic rate", share),
    ]
