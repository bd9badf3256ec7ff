"""The table's rows on single operators, in float32, at the sizes of a training step."""

import torch
import torchvision
from timing import Rows, race, versus

from maskrcnn_benchmark.layers.nms import batched_nms
from maskrcnn_benchmark.modeling.poolers import Pooler
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import Rois
from maskrcnn_benchmark.utils.memory import keep_freed_pages

_WIDTH, _HEIGHT, _STRIDES = 1344, 800, (4, 8, 16, 32)


def _boxes(count: int, least: float, most: float) -> torch.Tensor:
    size = torch.tensor([_WIDTH, _HEIGHT])
    side = least * (most / least) ** torch.rand(count, 1) * (0.7 + 0.6 * torch.rand(count, 2))
    centre = torch.rand(count, 2) * size
    return torch.cat([(centre - side / 2).clamp(min=0), (centre + side / 2).minimum(size)], 1)


def roi_align() -> Rows:
    """Each side gets the layout that it is faster on."""
    keep_freed_pages()
    torch.manual_seed(0)
    plain = [torch.randn(2, 256, _HEIGHT // s, _WIDTH // s, requires_grad=True) for s in _STRIDES]
    last = [
        m.detach().contiguous(memory_format=torch.channels_last).requires_grad_() for m in plain
    ]
    boxes = [_boxes(512, 16, 600) for _ in range(2)]
    rois = Rois.of([BoxList(part, (_WIDTH, _HEIGHT)) for part in boxes])
    pooler = Pooler(7, [1 / stride for stride in _STRIDES], 2)
    peer = torchvision.ops.MultiScaleRoIAlign(list("0123"), 7, 2)

    def backward(pooled: torch.Tensor, maps: list[torch.Tensor]) -> None:
        torch.autograd.grad(pooled, maps, pooled.detach())

    def theirs() -> None:
        backward(peer(dict(zip("0123", plain)), boxes, [(_HEIGHT, _WIDTH)] * 2), plain)

    times = race({"ours": lambda: backward(pooler(last, rois), last), "torchvision": theirs}, 5)
    return [("Multi-level ROIAlign, forward and backward", versus(times, "torchvision"))]


def nms() -> Rows:
    """Two images of five levels, each with 2,000 boxes that cluster as proposals do."""
    torch.manual_seed(0)
    levels = []
    for side in (32, 64, 128, 256, 512) * 2:
        centres = _boxes(200, side / 1.4, side * 1.4)[torch.randint(200, (2000,))]
        levels.append(centres + torch.randn(2000, 4) * side / 12)
    boxes, scores = torch.stack(levels), torch.rand(10, 2000).sort(descending=True).values
    valid, level = torch.ones(10, 2000, dtype=torch.bool), torch.arange(10_000) // 2000

    def ours() -> int:
        return int(batched_nms(boxes, valid, None, 0.7, 0.0, 2000).sum())

    def theirs() -> int:
        images = zip(boxes.view(2, -1, 4), scores.view(2, -1))
        return sum(len(torchvision.ops.batched_nms(*image, level, 0.7)) for image in images)

    assert ours() == theirs()
    times = race({"ours": ours, "torchvision": theirs}, 5, 3)
    return [("Batched NMS at the RPN's sizes", versus(times, "torchvision"))]
