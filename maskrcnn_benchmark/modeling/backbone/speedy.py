"""The small network of the CIFAR-10 speed run, after hlb-CIFAR10."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.layers.convolution import conv_block

_WHITENING_EPS = 0.01
_NORM_MOMENTUM = 0.4


class Whitening(nn.Module):
    """A frozen 2x2 convolution that decorrelates the pixels of each patch.

    Until it is fitted, it passes each patch on as it is.
    """

    weight: Tensor
    fitted: Tensor

    def __init__(self, channels: int) -> None:
        """Start with filters that copy each 2x2 patch, until they are fitted."""
        super().__init__()
        self.register_buffer("weight", torch.eye(4 * channels).view(-1, channels, 2, 2))
        self.register_buffer("fitted", torch.tensor(False))

    def fit(self, images: Tensor) -> None:
        """Set the filters so that they whiten the patches of `images` [N, C, H, W].

        Each filter is an eigenvector of the covariance of patches, over its deviation.
        """
        patches = F.unfold(images, 2).transpose(0, 1).flatten(1)
        variances, directions = torch.linalg.eigh(patches.cov().double())
        filters = directions.T / (variances[:, None] + _WHITENING_EPS).sqrt()
        self.weight.copy_(filters.flip(0).reshape(self.weight.shape))
        self.fitted.fill_(True)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight)


def _norm(channels: int) -> nn.Module:
    """A batch norm whose scale stays at 1."""
    norm = nn.BatchNorm2d(channels, momentum=_NORM_MOMENTUM)
    norm.weight.requires_grad_(False)
    return norm


class _Group(nn.Module):
    """One stage of `SpeedyNet`: a convolution that halves the map, then a residual one."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.bn1 = _norm(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = _norm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        """Convolve and halve the map, then add a residual convolution."""
        x = F.gelu(self.bn1(F.max_pool2d(conv_block(x, self.conv1), 2)))
        return x + F.gelu(conv_block(x, self.conv2, self.bn2))


class SpeedyNet(nn.Module):
    """A classifier's body: whitening, a projection to `widths[0]`, and a stage for each other
    width.
    """

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.whitening = Whitening(channels)
        self.projection = nn.Conv2d(4 * channels, widths[0], 1, bias=False)
        self.groups = nn.Sequential(
            *(_Group(inputs, outputs) for inputs, outputs in pairwise(widths))
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        """The last feature map, as a list of one."""
        return [self.groups(conv_block(self.whitening(x), self.projection))]
