"""From a batch to the input that a network's weights were trained on."""

from typing import Any

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.structures.image_batch import ImageBatch, InputFormat, rescale, sizes_of
from maskrcnn_benchmark.structures.image_list import ImageList


class InputAdapter(nn.Module):
    """Callers normalise images as the config says; adopted weights may want another format."""

    scale: Tensor
    shift: Tensor

    def __init__(self, given: InputFormat) -> None:
        super().__init__()
        self.given = self.wanted = given
        for name, values in zip(("scale", "shift"), given.scale_and_shift(), strict=True):
            self.register_buffer(name, values, persistent=False)

    def adopt(self, conventions: dict[str, Any]) -> None:
        bgr255 = conventions.get("INPUT.TO_BGR255", self.wanted.bgr255)
        mean = tuple(conventions.get("INPUT.PIXEL_MEAN", self.wanted.mean))
        std = tuple(conventions.get("INPUT.PIXEL_STD", self.wanted.std))
        # Channels that the weights never saw keep the values that the config gives them.
        unit = 255.0 ** (bgr255 - self.given.bgr255)
        mean += tuple(unit * value for value in self.given.mean[len(mean) :])
        std += tuple(unit * value for value in self.given.std[len(std) :])
        self.wanted = InputFormat(bgr255, mean, std)
        self.scale, self.shift = (v.to(self.scale) for v in self.wanted.scale_and_shift())

    def forward(self, images: ImageList) -> Tensor:
        if isinstance(images, ImageBatch) and images.normalised is None:
            return rescale(images.pixels, images.sizes, self.scale, self.shift, self.wanted.bgr255)
        if self.given == self.wanted:
            return images.tensors
        scale, shift = (values.to(self.scale) for values in self.given.scale_and_shift())
        pixels = torch.div(images.tensors.permute(0, 2, 3, 1) - shift, scale)
        flip = self.given.bgr255 != self.wanted.bgr255
        return rescale(pixels, sizes_of(images), self.scale, self.shift, flip)
