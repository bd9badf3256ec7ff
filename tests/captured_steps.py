"""Compare a captured step with the eager one, on batches with chosen numbers of objects.

Run as a script on several ranks, it does that for the Hub folders that it is given.
"""

import copy
import sys
from dataclasses import replace

import numpy as np
import stand_in
import torch
from small_hub import NAMES, SIDE

from maskrcnn_benchmark.engine.distributed import parallelise, process_group
from maskrcnn_benchmark.engine.steps.build import build_step, synthetic_batch
from maskrcnn_benchmark.engine.steps.plain import Step, StepOptions
from maskrcnn_benchmark.engine.steps.shapes import StaticBatch, static_shapes
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.solver import make_optimizer
from maskrcnn_benchmark.structures.targets import Objects, Outlines, Targets
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.weights.trained import Trained

CPU = torch.device("cpu")
SETTINGS = {
    "MODEL.ROI_HEADS.PADDING": "keep",
    "INPUT.FIXED_SIZE": (SIDE, SIDE),
    "DTYPE": "float32",
    "SOLVER.OPTIMIZER": "adamw",
    "SOLVER.BASE_LR": 1e-4,
    "SOLVER.WEIGHT_DECAY": 10.0,
    "SOLVER.CLIP_GRAD_NORM": 0.1,
}
ALL_HEADS = {
    "MODEL.MASK_ON": True,
    "MODEL.KEYPOINT_ON": True,
    "MODEL.ROTATED_ON": True,
    "MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES": 2,
    "MODEL.HEADS.ATTACH": True,
    "MODEL.HEADS.CHANNELS": 8,
    "MODEL.HEADS.ROIS_PER_IMAGE": 8,
}
REFINED_BY_MUON = {
    "MODEL.ROI_MASK_HEAD.REFINEMENT": 4,
    "MODEL.HEADS.CHANNELS": 32,
    "MODEL.HEADS.ROIS_PER_IMAGE": 5,
    "SOLVER.OPTIMIZER": "muon",
    "SOLVER.MUON_LAYERS": "added",
}
COUNTS = [(3, 0), (1, 15), (0, 0)]


def load(folder, settings=None):
    trained = Trained(folder)
    cfg = trained.cfg.replaced(SETTINGS | (settings or {}))
    torch.manual_seed(0)
    model = build_detection_model(cfg).train()
    model.network.load_state_dict(trained.build().network.state_dict())
    return cfg, model


def batch(cfg, counts, device=CPU):
    """Images of noise, with this many quadrilaterals that have two keypoints each."""
    rng = np.random.default_rng(counts)
    images, like = synthetic_batch(cfg, len(counts), (SIDE, SIDE))
    images.pixels = images.pixels.roll(sum(counts), 1)
    objects = []
    for count in counts:
        start = rng.uniform(0, SIDE / 2, (count, 2))
        boxes = np.hstack([start, start + rng.uniform(8, SIDE / 2, (count, 2))]).astype(np.float32)
        numbers = np.arange(count + 1, dtype=np.int32)
        spans = np.pad(np.stack([numbers[:-1], numbers[1:]], 1), ((0, 0), (0, 2)))
        corners = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 2)
        outlines = Outlines(spans, vertex_starts=4 * numbers, vertices=corners)
        points = np.pad((boxes + [3, 3, -3, -3]).reshape(-1, 2, 2), ((0, 0), (0, 0), (0, 1)))
        points[..., 2] = 2
        labels = rng.integers(1, len(NAMES) + 1, count)
        objects.append(Objects((SIDE, SIDE), boxes, labels, outlines, points.astype(np.float32)))
    return images.to(device), Targets.collate(objects, like.pixels).to(device)


def padded(images, targets, buckets, leftovers=None):
    """The targets in static buffers, which may hold `leftovers` of another batch."""
    static = StaticBatch(static_shapes(images, targets, buckets), images, targets)
    if leftovers:
        static.fill(*leftovers)
    static.fill(images, targets)
    return replace(static.targets, mean_count=None)


def assert_same_gradients(found, expected, tolerance):
    pairs = [(a.grad, b.grad) for a, b in zip(found.parameters(), expected.parameters())]
    largest = max(b.norm() for _, b in pairs if b is not None)
    for (name, _), (a, b) in zip(found.named_parameters(), pairs):
        a, b = (torch.zeros(()) if gradient is None else gradient.cpu() for gradient in (a, b))
        assert (a - b).norm() <= tolerance * (b.norm() + largest.cpu() / 100), name


def compare_steps(cfg, model, all_counts, device=CPU, several_sets=False):
    """Train a captured and an eager step alike, demand the same of both, and return the first.

    With `several_sets`, each image labels only some classes, and others in each batch.
    """
    models = [copy.deepcopy(model).to(device) for _ in range(2)]
    optimizers = [make_optimizer(cfg, one) for one in models]
    is_parallel = comm.get_world_size() > 1
    wrapped = [parallelise(one, device, True) if is_parallel else one for one in models]
    with stand_in.installed():
        captured = build_step(cfg, wrapped[0], optimizers[0], device, None)
        assert not captured.obstacle, captured.obstacle
        eager = Step(wrapped[1], optimizers[1], device, StepOptions.of(cfg, model, device))
        for number, counts in enumerate(all_counts):
            images, targets = batch(cfg, counts, device)
            if several_sets:
                places = torch.arange(len(counts) * len(NAMES), device=device) + number
                targets = replace(targets, labelled=places.view(len(counts), -1) % 3 > 0)
            torch.manual_seed(number)
            found = captured(images, targets)
            torch.manual_seed(number)
            expected = eager(images, padded(images, targets, captured.buckets))
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
            assert_same_gradients(*models, 1e-2 if device.type == "cuda" else 1e-3)
            for a, b in zip(*(one.parameters() for one in models)):
                assert (a.grad is None) == (b.grad is None)
                assert b.grad is not None or torch.equal(a, b)
            # Adam turns the rounding of a tiny gradient into a whole step.
            models[1].load_state_dict(models[0].state_dict())
    status = captured.graph_status()
    assert status.captured and status.update, status.reason
    return captured


if __name__ == "__main__":
    with process_group("cpu", 0):
        # Only one rank meets a new shape, and one step has no objects on either.
        own_counts = [[(3,), (1,), (0,)], [(0,), (20,), (0,)]][comm.get_rank()]
        for folder in sys.argv[1:]:
            compare_steps(*load(folder), own_counts)
            print("equal")
