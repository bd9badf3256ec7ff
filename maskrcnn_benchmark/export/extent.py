"""Keep a static file's padding out of its detections.

Alone, an image's maps end where it ends, and convolutions read zeros beyond that. On a larger
canvas they would read what earlier layers made of the padding, and anchors there would compete.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskrcnn_benchmark.modeling.rpn.retinanet import DenseDetector
from maskrcnn_benchmark.modeling.rpn.rpn import RPN, HeadOutput
from maskrcnn_benchmark.structures.image_list import ImageBatch

_CONVOLUTIONS = (F.conv2d, torch.ops.maskrcnn.fused_conv2d.default)


class _Extent(TorchFunctionMode):
    """A mode in which the maps of a batch of one image end where they would without the canvas."""

    def __init__(self, images: ImageBatch, multiple: int) -> None:
        self.canvas = images.pixels.shape[1:3]
        self.sides = ((images.sizes[0] + multiple - 0.5) / multiple).floor() * multiple
        """The height and width that the image would be padded to by itself."""
        self.masks: dict[int, Tensor] = {}

    def _stride(self, x: Tensor) -> int:
        """The stride of `x` if it is a map of the whole canvas, and otherwise 0."""
        if x.dim() != 4 or x.shape[0] != 1:
            return 0
        for stride in (2**power for power in range(10)):
            if list(x.shape[2:]) == [math.ceil(side / stride) for side in self.canvas]:
                return stride
        return 0

    def _inside(self, x: Tensor) -> Tensor:
        """Mark the cells [H, W] of a map of the canvas that the image's own map would have."""
        stride = self._stride(x)
        if stride not in self.masks:
            rows = torch.arange(x.shape[2]) * stride < self.sides[0]
            columns = torch.arange(x.shape[3]) * stride < self.sides[1]
            self.masks[stride] = rows[:, None] & columns
        return self.masks[stride]

    def _with_edges_repeated(self, x: Tensor) -> Tensor:
        """The map with the image's last row and column repeated, as pooling would clamp to them."""
        if stride := self._stride(x):
            for axis, side in zip((2, 3), self.sides, strict=True):
                last = (side / stride).ceil().long() - 1
                x = x.index_select(axis, torch.arange(x.shape[axis]).minimum(last))
        return x

    def without_outer_anchors(self, head: nn.Module, _: object, output: HeadOutput) -> HeadOutput:
        """A dense head's forward hook, which gives the anchors beyond the image no score."""
        logits, codes = output
        return [
            level.masked_fill(~self._inside(level), -torch.inf) if self._stride(level) else level
            for level in logits
        ], codes

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        """Call the torch function, with what it would read beyond the image's edge put there."""
        given: list[object] = list(args)
        if func in _CONVOLUTIONS and args[1].shape[2:] != (1, 1) and self._stride(args[0]):
            given[0] = args[0] * self._inside(args[0]).to(args[0].dtype)
        elif func is torch.ops.maskrcnn.pool_pyramid.default:
            given[0] = [self._with_edges_repeated(level) for level in args[0]]
        return func(*given, **(kwargs or {}))


@contextmanager
def ignoring_padding(model: nn.Module, images: ImageBatch, multiple: int) -> Iterator[None]:
    """A block in which the model sees one image as if it were padded only to a `multiple`.

    Layers that look at a whole map, such as group norm and a ViT's attention, still see the canvas.
    """
    extent = _Extent(images, max(multiple, 1))
    with ExitStack() as hooks, extent:
        for module in model.modules():
            if isinstance(module, RPN | DenseDetector):
                hooks.enter_context(module.head.register_forward_hook(extent.without_outer_anchors))
        yield
