import json
import math

import numpy as np
import pycocotools.mask
import pytest
import torch
import torch.nn.functional as F

from maskrcnn_benchmark.layers.mask_targets import AT_CENTRES, mask_targets
from maskrcnn_benchmark.layers.native import random_boxes

HEIGHT, WIDTH = 48, 64
UNMOVED = [WIDTH, HEIGHT, 1, 0, 1, 0]
NOTHING = torch.zeros(0)


def polygon_inputs(objects, boxes, size=(HEIGHT, WIDTH)):
    """Each of `objects` is a list of polygons [V, 2], and has one box."""
    parts = [part for polygons in objects for part in polygons]
    ends = torch.tensor([0, *map(len, objects)]).cumsum(0)
    spans = F.pad(torch.stack([ends[:-1], ends[1:]], dim=1), (0, 2))
    starts = torch.tensor([0, *map(len, parts)]).cumsum(0)
    sizes, frames = torch.tensor(size).repeat(len(boxes), 1), torch.zeros(len(boxes), 7)
    return boxes, sizes, spans, frames, starts, torch.cat([torch.zeros(0, 2), *parts]), NOTHING


def bitmap_inputs(bitmap, boxes, frame, size=(HEIGHT, WIDTH)):
    pixels = F.pad(bitmap.T.flatten().int(), (1, 0))
    run_ends = F.pad(pixels.diff().nonzero()[:, 0], (0, 1), value=bitmap.numel())
    rows = [torch.tensor(row).repeat(len(boxes), 1) for row in (size, [0, 0, 0, len(run_ends)])]
    frames = torch.tensor(frame).repeat(len(boxes), 1)
    return boxes, *rows, frames, torch.zeros(1), torch.zeros(0, 2), run_ends


def by_pycocotools(polygons, box, side, size=(HEIGHT, WIDTH)):
    x1, y1, x2, y2 = box.numpy()
    corner = np.float32([np.clip(x1, 0, size[1] - 1), np.clip(y1, 0, size[0] - 1)])
    scale = np.float32([side / float(x2 - x1), side / float(y2 - y1)])
    outlines = [((part.numpy() - corner) * scale).ravel().tolist() for part in polygons]
    parts = pycocotools.mask.decode(pycocotools.mask.frPyObjects(outlines, side, side))
    return torch.from_numpy(parts.any(2)).float()


def resized_crop(bitmap, box, side):
    x1, y1, x2, y2 = (max(round(value), 0) for value in box.tolist())
    x1, y1 = min(x1, bitmap.shape[1] - 1), min(y1, bitmap.shape[0] - 1)
    crop = bitmap[y1 : max(y2, y1 + 1), x1 : max(x2, x1 + 1)]
    return F.interpolate(crop[None, None].double(), (side, side), mode="bilinear")[0, 0]


def random_objects(generator, count):
    """Of one to three polygons, which cross themselves and leave the image."""
    return [
        [torch.rand(3 + n % 9, 2, generator=generator) * 80 - 8 for _ in range(1 + n % 3)]
        for n in range(count)
    ]


def blobs(generator):
    noise = torch.rand(1, 1, 9, 9, generator=generator)
    return F.interpolate(noise, (HEIGHT, WIDTH), mode="bilinear")[0, 0] > 0.5


@pytest.mark.parametrize("side", [1, 14, 28, 65, 130])
@pytest.mark.parametrize("on_grid", [False, True])
def test_polygons_equal_pycocotools(backend, generator, side, on_grid):
    objects, boxes = random_objects(generator, 40), random_boxes(generator, 40, span=60)
    if on_grid:  # Upright and level edges, repeated vertices, and ties in rounding.
        objects = [[(part / 8).round() * 8 for part in polygons] for polygons in objects]
        boxes = boxes.round()
    found = backend(mask_targets, *polygon_inputs(objects, boxes), side)
    expected = [by_pycocotools(*pair, side) for pair in zip(objects, boxes)]
    assert torch.equal(found, torch.stack(expected))


@pytest.mark.slow
def test_real_polygons_equal_pycocotools(backend, generator, shared):
    content = json.loads(shared("data/coco/annotations/instances_val2017.json").read_bytes())
    items = [item for item in content["annotations"] if not item["iscrowd"]][:200]
    objects = [[torch.tensor(p).float().view(-1, 2) for p in i["segmentation"]] for i in items]
    corners, sides = torch.tensor([item["bbox"] for item in items]).split(2, dim=1)
    jitter = (torch.rand(len(items), 4, generator=generator) - 0.5) * 0.4 * sides.repeat(1, 2)
    boxes = torch.cat([corners, corners + sides], dim=1) + jitter
    found = backend(mask_targets, *polygon_inputs(objects, boxes, (640, 640)), 28)
    expected = [by_pycocotools(*pair, 28, (640, 640)) for pair in zip(objects, boxes)]
    assert torch.equal(found, torch.stack(expected))


@pytest.mark.parametrize("threshold", [0.0, 0.49])
@pytest.mark.parametrize("side", [16, 32])  # With a power of two, blending is exact.
def test_bitmaps_are_cropped_and_resized(backend, generator, threshold, side):
    bitmap, boxes = blobs(generator), (random_boxes(generator, 40, span=64) * 2).round() / 2
    boxes[:3] = torch.tensor([[9.0, 9, 9, 9], [30, 30, 5, 5], [900, 900, 950, 950]])
    found = backend(mask_targets, *bitmap_inputs(bitmap, boxes, [*UNMOVED, threshold]), side)
    expected = [resized_crop(bitmap, box, side) > threshold for box in boxes]
    assert torch.equal(found, torch.stack(expected).float())


def test_bitmaps_follow_their_frame(backend, generator):
    bitmap, boxes = blobs(generator), random_boxes(generator, 30, span=110)
    # Doubled, mirrored, and moved down by ten rows.
    seen = F.pad(bitmap.repeat_interleave(2, 0).repeat_interleave(2, 1).flip(1), (0, 0, 10, 0))
    frame = [WIDTH, HEIGHT, -0.5, WIDTH, 0.5, -5, 0.49]
    found = backend(mask_targets, *bitmap_inputs(bitmap, boxes, frame, seen.shape), 16)
    expected = [resized_crop(seen, box, 16) > 0.49 for box in boxes]
    assert torch.equal(found, torch.stack(expected).float())


def test_a_box_without_area_samples_its_corner(backend):
    square = [torch.tensor([[4.0, 4], [6, 4], [6, 6], [4, 6]])]
    boxes = torch.tensor([[5.0, 5, 5, 5], [5, 5, 2, 2], [7, 7, 7, 7]])
    found = backend(mask_targets, *polygon_inputs([square] * 3, boxes), 4)
    assert found.mean((1, 2)).tolist() == [1, 1, 0]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_boxes_that_are_not_finite_give_zeros(backend, value):
    boxes = torch.tensor([2.0, 2, 20, 20]).repeat(4, 1).fill_diagonal_(value)
    everything = [torch.tensor([[-9.0, -9], [200, -9], [-9, 200]])]
    for inputs in (
        polygon_inputs([everything] * 4, boxes),
        bitmap_inputs(torch.ones(HEIGHT, WIDTH), boxes, [*UNMOVED, 0.0]),
    ):
        assert not backend(mask_targets, *inputs, 7).any()


@pytest.mark.parametrize("count", [0, 3])
def test_no_outlines(backend, generator, count):
    found = backend(mask_targets, *polygon_inputs([[]] * count, random_boxes(generator, count)), 7)
    assert torch.equal(found, torch.zeros(count, 7, 7))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_strided_input_of_any_precision(backend, generator, strided, dtype):
    boxes = random_boxes(generator, 9, span=50).to(dtype)
    _, *rest = polygon_inputs(random_objects(generator, 9), boxes)
    found = backend(mask_targets, *map(strided, (boxes, *rest)), 14)
    assert found.any() and torch.equal(found, backend(mask_targets, boxes.float(), *rest, 14))


def test_mismatched_input_is_refused():
    boxes, *rest = polygon_inputs([[], []], torch.ones(2, 4))
    with pytest.raises(ValueError, match="do not fit"):
        mask_targets(boxes[:1], *rest, 7)


@pytest.mark.parametrize("side", [7, 28])
def test_cells_can_take_the_pixels_under_their_centres(backend, generator, side):
    bitmap = torch.rand(HEIGHT, WIDTH, generator=generator) > 0.5
    boxes = random_boxes(generator, 30, span=60)
    found = backend(mask_targets, *bitmap_inputs(bitmap, boxes, [*UNMOVED, AT_CENTRES]), side)
    steps = (torch.arange(side) + 0.5) / side
    padded = F.pad(bitmap, [100] * 4)
    for target, (x1, y1, x2, y2) in zip(found, boxes.double()):
        x, y = ((low + steps * (high - low) + 100).long() for low, high in ((x1, x2), (y1, y2)))
        assert torch.equal(target.bool(), padded[y[:, None], x])
