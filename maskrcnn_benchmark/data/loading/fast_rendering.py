"""Draw training views for INPUT.FAST_TRAIN: OpenCV does all the work on pixels, without the GIL.

A view shows the same part of the image as under `View.render`, so its objects are placed alike.
"""

from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.loading.views import (
    BRIGHTNESS,
    CONTRAST,
    HUE,
    SATURATION,
    View,
    adjust_bands,
)
from maskrcnn_benchmark.data.media.images import Reduced
from maskrcnn_benchmark.data.media.photos import REDUCTIONS

_MOST_ENLARGED = 1.25
"""An image is halved as long as the view would then enlarge it by no more than this."""
_LEAST_BLUR = 0.07
"""The variance, in square pixels, below which a blur is not worth its pass."""
_MARGIN = 2
"""The pixels around a window that blurring and interpolation read."""
_GREY = np.array([0.299, 0.587, 0.114])


def reduction_for(view: View) -> int:
    """The factor by which the decoder may shrink the image of this view."""
    if not view.antialias:
        return 1
    most = _MOST_ENLARGED * min(whole / side for whole, side in zip(view.window[2:], view.size))
    return max(factor for factor in REDUCTIONS if factor <= max(most, 1))


def render(view: View, image: Reduced, out: NDArray[np.uint8]) -> None:
    """Render a view into the top left corner of `out`.

    The image must have been decoded with the factor `reduction_for(view)`.
    """
    window = out[: view.size[1], : view.size[0]]
    resized = np.empty_like(window) if view.colours else window
    if view.antialias and isinstance(image.pixels, np.ndarray):
        _resample(view, image, resized)
    else:
        replace(view, colours=()).render(image.pixels, resized)
    if view.colours and out.shape[2] > 3:
        window[:] = adjust_bands(resized, view.colours)
    elif view.colours:
        _adjust_colours(resized, view.colours, window)


def _resample(view: View, image: Reduced, out: NDArray[np.uint8]) -> None:
    """Render a view's geometry: average over pixels, then crop, scale and mirror in one pass.

    `start` is the window's corner and `step` the side of a view's pixel, both as x and y in the
    current `pixels`, whose own corners are at whole numbers.
    """
    start = np.subtract(view.window[:2], image.origin) / image.factor
    step = np.divide(view.window[2:], view.size) / image.factor
    first = (start - _MARGIN * step.clip(1)).clip(0).astype(int)
    left, top = first
    right, bottom = np.ceil(start + step * view.size + _MARGIN * step.clip(1)).astype(int)
    pixels: cv2.typing.MatLike = image.pixels[top:bottom, left:right]
    start -= first
    while True:
        height, width = pixels.shape[:2]
        halved = (step * _MOST_ENLARGED >= 2) & (np.array([width, height]) > 1)
        if not halved.any():
            break
        scale = np.where(halved, 0.5, 1)
        pixels = cv2.resize(pixels, None, fx=scale[0], fy=scale[1], interpolation=cv2.INTER_AREA)
        start = start * scale
        step = step * scale
    # Pillow's triangle has a variance of step² / 6, of which interpolation brings 1 / 6.
    missing = ((step**2 - 1) / 6).clip(0)
    if missing.max() >= _LEAST_BLUR:
        # These give a kernel of three taps that variance.
        sigmas = np.sqrt(-0.5 / np.log((missing / (2 - 2 * missing)).clip(1e-6)))
        pixels = cv2.GaussianBlur(pixels, (3, 3), sigmaX=sigmas[0], sigmaY=sigmas[1])
    start = np.where(view.flips, start + step * view.size, start)
    step = np.where(view.flips, -step, step)
    matrix = np.column_stack([np.diag(step), start + step / 2 - 0.5])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    cv2.warpAffine(pixels, matrix, view.size, out, flags, cv2.BORDER_REPLICATE)


def _adjust_colours(
    image: NDArray[np.uint8], colours: tuple[tuple[int, float], ...], out: NDArray[np.uint8]
) -> None:
    """Apply a view's colour jitter to `image`, which may be overwritten, and write it to `out`.

    The hue turns first. Brightness, contrast and saturation commute, and make one affine map.
    """
    factors = dict(colours)
    if HUE in factors:
        hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
        hsv[..., 0] += round(factors[HUE] * 256) % 256
        cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL, image)
    brightness = factors.get(BRIGHTNESS, 1.0)
    contrast = factors.get(CONTRAST, 1.0)
    saturation = factors.get(SATURATION, 1.0)
    matrix = np.empty((3, 4))
    matrix[:, :3] = contrast * (saturation * np.eye(3) + (1 - saturation) * _GREY)
    matrix[:, 3] = (1 - contrast) * (_GREY @ cv2.mean(image)[:3])
    cv2.transform(image, brightness * matrix, out)
