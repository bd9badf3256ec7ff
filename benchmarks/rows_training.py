"""The table's rows on the training step."""

import re
import resource

import torch
from step import OURS, STOCK, TRAINED, TUNED, contestants
from timing import COCO, CPU, Rows, in_new_process, race, seconds, versus

_ARITHMETIC = re.compile(r"convolution|winograd|fused_conv2d(_default)?$|::(add|b|badd)?b?mm$")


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
