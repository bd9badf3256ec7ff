"""Tell YOLO's pose lines from its polygons where no `data.yaml` says which they are.

Both are an even count of numbers. N is the number of lines, and V that of a line's x, y pairs.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.checks.limits import MAX_KEYPOINTS
from maskrcnn_benchmark.data.formats.drawings import Drawing
from maskrcnn_benchmark.errors import InputError

_MOSTLY = 0.9
_MARGIN = 0.1
"""A keypoint may leave its box, and a box its image, by this share of the box's side."""
_MANY_VERTICES = 8


def refuse_poses(labels: Sequence[str | None], drawings: Sequence[Drawing]) -> None:
    """Refuse polygons that read as well as a box and its keypoints. `labels` are their files.

    Such lines are all of one length, and nearly all have their points inside the leading box.
    """
    outlined = [
        (label, shape.points, (drawing.width, drawing.height))
        for label, drawing in zip(labels, drawings, strict=True)
        for shape in drawing.shapes
        if shape.is_outline
    ]
    if len({len(points) for _, points, _ in outlined}) != 1:
        return
    files, points, sizes = zip(*outlined, strict=True)
    polygons = np.array(points) / np.array(sizes)[:, None]
    lines = polygons.reshape(len(polygons), -1)
    for step in (3, 2):
        count, rest = divmod(lines.shape[1] - 4, step)
        if rest or count > MAX_KEYPOINTS:
            continue
        fits = _fit_boxes(lines, step)
        if fits.mean() >= _MOSTLY and not all(map(_is_outline, polygons[fits])):
            raise InputError(
                f"{files[fits.argmax()]} may hold poses or polygons: in it and its fellow label "
                f"files, lines have {lines.shape[1]} numbers after the class, which read as a box "
                "with keypoints inside it. Put a data.yaml with the class names beside the labels. "
                f"For poses, give it `kpt_shape: [{count}, {step}]`; for polygons, leave that out."
            )


def _fit_boxes(lines: NDArray[np.float64], step: int) -> NDArray[np.bool_]:
    """Which lines are a box in the image, then keypoints of `step` numbers in that box, [N]."""
    centres, sides = lines[:, None, :2], lines[:, None, 2:4]
    keypoints = lines[:, 4:].reshape(len(lines), -1, step)
    places, flags = keypoints[..., :2], keypoints[..., 2:]
    in_image = (sides > 0) & (np.abs(centres - 0.5) + (0.5 - _MARGIN) * sides <= 0.5)
    in_box = (np.abs(places - centres) <= (0.5 + _MARGIN) * sides).all(axis=2)
    unlabelled = (places <= 0).all(axis=2) | (flags == 0).any(axis=2)
    has_flags = (flags == flags.round()).all(axis=(1, 2))
    return in_image.all(axis=(1, 2)) & (in_box | unlabelled).all(axis=1) & has_flags


def _is_outline(ring: NDArray[np.float64]) -> bool:
    """Whether a ring [V, 2] is too regular for a pose.

    That is a rectangle at any angle, or a ring of many vertices that never crosses itself.
    """
    if len(ring) == 4:
        askew = np.abs(ring[0] + ring[2] - ring[1] - ring[3]).max()
        return bool(askew <= 0.05 * np.ptp(ring, axis=0).max())
    if len(ring) < _MANY_VERTICES:
        return False
    edges, offsets = np.roll(ring, -1, axis=0) - ring, ring - ring[:, None]
    sides = edges[:, :1] * offsets[..., 1] - edges[:, 1:] * offsets[..., 0]
    straddles = sides * np.roll(sides, -1, axis=1) < 0  # Edge j's ends lie either side of edge i.
    return not (straddles & straddles.T).any()
