"""Bring an image of any size to the size that the network is tested at, inside the graph."""

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.data.loading.views import Augmentation
from maskrcnn_benchmark.export import operators


def quotient(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    return torch.div(dividend, divisor, rounding_mode="trunc")


def sides_of(image: Tensor) -> Tensor:
    """The height and width [2] of `image` [H, W, 3], as the graph finds them when it runs."""
    return torch.stack(image.shape[:2])  # type: ignore[arg-type]


def _rounded(values: Tensor) -> Tensor:
    return (values + 0.5).floor()


class Resizer(nn.Module):
    """From bytes [H, W, 3] to whole numbers [h, w, 3] in float32."""

    def __init__(self, rule: Augmentation) -> None:
        super().__init__()
        self.rule = rule

    def forward(self, image: Tensor) -> Tensor:
        given = sides_of(image)
        wanted = self._wanted(given)
        maps = image.permute(2, 0, 1)[None].float()
        if self.rule.antialias:
            # Pillow, which does the shrinking, takes the width first and rounds in between.
            maps = operators.resize(maps, torch.cat([given[:1], wanted[1:]]), True)
            maps = torch.where((given - wanted).max() > 0, _rounded(maps), maps)
        return _rounded(operators.resize(maps, wanted, self.rule.antialias))[0].permute(1, 2, 0)

    def _wanted(self, given: Tensor) -> Tensor:
        """`data.sizes.resized_size` in whole numbers, without a branch on the image."""
        if self.rule.fixed_size:
            return torch.tensor(self.rule.fixed_size[::-1])
        short, long = given.min(), given.max()
        least, most = self.rule.min_sizes[0], self.rule.max_size
        fitting = ((most * short).double() / long.double()).round().long()
        side = torch.where(long * least > short * most, fitting, torch.tensor(least))
        sliver = torch.where(given == long, torch.tensor(most), torch.tensor(1))
        return torch.where(side > 0, quotient(side * given, short), sliver)
