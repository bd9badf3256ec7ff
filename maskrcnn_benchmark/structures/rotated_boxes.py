"""Rotated boxes, which are kept as their corners so that any geometry applies to them alike.

Shapes: R boxes. Coordinates are continuous, with y pointing down. So a positive angle turns a box
clockwise on the screen.
"""

from typing import Self

import torch
from torch import Tensor

from maskrcnn_benchmark.structures.bounding_box import (
    CropBox,
    ImageSize,
    RowIndex,
    flipped_axis,
    selected_rows,
)


def corners_of(centres: Tensor, sides: Tensor, angles: Tensor) -> Tensor:
    """The corners [R, 4, 2] of boxes, clockwise from the top left of each before it was turned.

    `centres` and `sides` (width, height) are [R, 2], and `angles` [R] are in radians.
    """
    cos, sin = angles.cos(), angles.sin()
    along = torch.stack([cos, sin], 1) * sides[:, :1] / 2
    across = torch.stack([-sin, cos], 1) * sides[:, 1:] / 2
    offsets = torch.stack([-along - across, along - across, along + across, across - along], 1)
    return centres[:, None] + offsets


def side_vectors(corners: Tensor) -> tuple[Tensor, Tensor]:
    """The two side vectors [R, 2] of boxes [R, 4, 2], each the mean of two opposite edges."""
    first, second, third, fourth = corners.unbind(1)
    return (second - first + third - fourth) / 2, (fourth - first + third - second) / 2


class RotatedBoxes:
    """One image's rotated boxes: `corners` [R, 4, 2], on an image of `size` (width, height).

    As a field of a BoxList, they follow its geometry. They are never clipped to the image.
    """

    def __init__(self, corners: Tensor, size: ImageSize) -> None:
        self.corners = corners
        self.size = size

    def parameters(self) -> Tensor:
        """[R, 5]: the centre's x and y, the width, the height, and the angle in degrees.

        The width is the longer side, and the angle its direction, from -90 to under 90.
        """
        first, second = side_vectors(self.corners)
        is_longer = first.norm(dim=1) >= second.norm(dim=1)
        long = torch.where(is_longer[:, None], first, second)
        width = long.norm(dim=1)
        # A stretched box is a parallelogram. This height keeps its area.
        area = (first[:, 0] * second[:, 1] - first[:, 1] * second[:, 0]).abs()
        height = area / width.clamp(min=1e-12)
        angle = (torch.atan2(long[:, 1], long[:, 0]).rad2deg() + 90) % 180 - 90
        return torch.cat([self.corners.mean(1), torch.stack([width, height, angle], 1)], 1)

    def resize(self, size: ImageSize, *args: object, **kwargs: object) -> Self:
        """The boxes on the image resized to `size` (width, height)."""
        ratios = [float(new) / float(old) for new, old in zip(size, self.size, strict=True)]
        return type(self)(self.corners * self.corners.new_tensor(ratios), size)

    def transpose(self, method: int) -> Self:
        """The boxes on the image mirrored by `FLIP_LEFT_RIGHT` or `FLIP_TOP_BOTTOM`."""
        axis = flipped_axis(method)
        corners = self.corners.flip(1)  # They stay clockwise.
        corners[..., axis] = self.size[axis] - corners[..., axis]
        return type(self)(corners, self.size)

    def crop(self, box: CropBox) -> Self:
        """The boxes on the part (left, top, right, bottom) of the image."""
        left, top, right, bottom = box
        corners = self.corners - self.corners.new_tensor([left, top])
        return type(self)(corners, (right - left, bottom - top))

    def to(self, device: torch.device | str) -> Self:
        return type(self)(self.corners.to(device), self.size)

    def __getitem__(self, item: RowIndex) -> Self:
        return type(self)(self.corners[selected_rows(item, len(self))], self.size)

    def __len__(self) -> int:
        return self.corners.shape[0]
