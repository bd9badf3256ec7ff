"""The keypoints of one image's N instances, K an instance."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from maskrcnn_benchmark.structures.bounding_box import (
    FLIP_LEFT_RIGHT,
    FLIP_TOP_BOTTOM,
    CropBox,
    ImageSize,
    Pixels,
    RowIndex,
    flipped_axis,
    selected_rows,
)

__all__ = ["FLIP_LEFT_RIGHT", "FLIP_TOP_BOTTOM", "Keypoints", "PersonKeypoints"]


class Keypoints:
    """The keypoints of N instances on an image of `size` (width, height).

    `keypoints` [N, K, 3] holds x, y and visibility (0: not labelled); [N, 3K] is taken too.
    """

    FLIP_INDS: Tensor | None = None
    """For each keypoint, the one that it becomes in a mirror: [K], or [N, K] where the instances
    differ in this. With None, each stays itself."""

    def __init__(
        self, keypoints: Tensor | ArrayLike, size: ImageSize, mode: str | None = None
    ) -> None:
        """Hold keypoints as float32 [N, K, 3], on an image whose size is (width, height)."""
        points = torch.as_tensor(keypoints, dtype=torch.float32)
        if points.ndim == 1 and len(points) == 0:
            points = points.reshape(0, 0 if self.FLIP_INDS is None else len(self.FLIP_INDS), 3)
        self.keypoints = points.reshape(points.shape[0], points.shape[1:].numel() // 3, 3)
        self.size = size
        self.mode = mode
        self.extra_fields: dict[str, Any] = {}

    def with_flips(self, indices: Sequence[int] | Sequence[Sequence[int]]) -> Self:
        """The same keypoints, of which number `k` becomes number `indices[k]` in a mirror."""
        swaps = torch.as_tensor(indices, dtype=torch.int64)
        if (swaps.sort().values != torch.arange(swaps.shape[-1])).any():
            raise ValueError(f"A mirror order names each keypoint once, unlike {list(indices)}.")
        result = self._like(self.keypoints, self.size)
        result.FLIP_INDS = swaps
        return result

    def add_field(self, field: str, field_data: object) -> None:
        self.extra_fields[field] = field_data

    def get_field(self, field: str) -> Any:
        return self.extra_fields[field]

    def crop(self, box: CropBox) -> Self:
        """The keypoints on the part (left, top, right, bottom). Those outside become unlabelled."""
        left, top, right, bottom = box
        size = (right - left, bottom - top)
        points = self.keypoints - self.keypoints.new_tensor([left, top, 0])
        inside = ((points[..., :2] >= 0) & (points[..., :2] <= points.new_tensor(size))).all(2)
        points[~inside | (points[..., 2] == 0)] = 0
        return self._like(points, size)

    def resize(self, size: ImageSize, *args: object, **kwargs: object) -> Self:
        """The keypoints on the image resized to `size` (width, height)."""
        ratios = [float(new) / float(old) for new, old in zip(size, self.size, strict=True)]
        return self._like(self.keypoints * self.keypoints.new_tensor([*ratios, 1]), size)

    def transpose(self, method: int) -> Self:
        """The keypoints on the image mirrored by `FLIP_LEFT_RIGHT` or `FLIP_TOP_BOTTOM`."""
        return self.mirror(method, Pixels.INCLUSIVE)

    def mirror(self, method: int, pixels: Pixels) -> Self:
        """`transpose` under a pixel convention. Either mirroring swaps left and right."""
        axis = flipped_axis(method)
        points = self.keypoints.clone()
        if self.FLIP_INDS is not None and len(points):
            if self.FLIP_INDS.shape[-1] != points.shape[1]:
                raise ValueError(
                    f"The mirror order is for {self.FLIP_INDS.shape[-1]} keypoints, but there are "
                    f"{points.shape[1]}. Give the right one to `with_flips`."
                )
            points = points[torch.arange(len(points))[:, None], self.FLIP_INDS]
        points[..., axis] = self.size[axis] - points[..., axis] - pixels.extent
        points[points[..., 2] == 0] = 0
        return self._like(points, self.size)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        result = self._like(self.keypoints.to(*args, **kwargs), self.size)
        for name, value in self.extra_fields.items():
            if hasattr(value, "to"):
                result.add_field(name, value.to(*args, **kwargs))
        return result

    def __getitem__(self, item: RowIndex) -> Self:
        """The keypoints and extra fields of the selected instances."""
        rows = selected_rows(item, len(self))
        result = self._like(self.keypoints[rows], self.size)
        result.extra_fields = {name: value[rows] for name, value in self.extra_fields.items()}
        if self.FLIP_INDS is not None and self.FLIP_INDS.ndim == 2:
            result.FLIP_INDS = self.FLIP_INDS.to(self.keypoints.device)[rows]
        return result

    def __len__(self) -> int:
        """The number of instances."""
        return len(self.keypoints)

    def __repr__(self) -> str:
        width, height = self.size
        return (
            f"{type(self).__name__}(num_instances={len(self)}, image_width={width}, "
            f"image_height={height})"
        )

    def _like(self, points: Tensor, size: ImageSize) -> Self:
        """A copy that has these `points` and this `size`, and the same fields and mirror order."""
        result = copy.copy(self)
        result.keypoints = points
        result.size = size
        result.extra_fields = dict(self.extra_fields)
        return result


_PAIRED_PARTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")


class PersonKeypoints(Keypoints):
    """COCO's 17 keypoints of a person. `CONNECTIONS` are the pairs that a drawing joins."""

    NAMES: ClassVar[list[str]] = [
        "nose",
        *(f"{side}_{part}" for part in _PAIRED_PARTS for side in ("left", "right")),
    ]
    FLIP_MAP: ClassVar[dict[str, str]] = {f"left_{part}": f"right_{part}" for part in _PAIRED_PARTS}
    FLIP_INDS = torch.tensor([0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15])
    CONNECTIONS: ClassVar[list[list[int]]] = [
        [1, 2], [1, 0], [2, 0], [2, 4], [1, 3],  # head
        [6, 8], [8, 10], [5, 7], [7, 9],  # arms
        [12, 14], [14, 16], [11, 13], [13, 15],  # legs
        [6, 5], [12, 11],  # shoulders, hips
    ]  # fmt: skip


def predicted_keypoints(points: Tensor, logits: Tensor, size: ImageSize) -> Keypoints:
    """A model's `points` [N, K, 2], all visible, with `logits` [N, K] as a field."""
    kind = PersonKeypoints if points.shape[1] == len(PersonKeypoints.NAMES) else Keypoints
    keypoints = kind(torch.cat([points, torch.ones_like(points[..., :1])], dim=2), size)
    keypoints.add_field("logits", logits)
    return keypoints
