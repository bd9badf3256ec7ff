"""An image's masks as bitmaps and back, for the augmentations that change their shapes."""

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from maskrcnn_benchmark.structures.segmentation_mask import SegmentationMask
from maskrcnn_benchmark.structures.targets import Objects, Outlines


def outlines_of(masks: list[NDArray[np.bool_]], size: tuple[int, int]) -> Outlines:
    """Bitmaps as run lengths. A blank one stands for an object without a mask."""
    # Run lengths go down the columns, and OpenCV transposes far faster than NumPy.
    columns = np.stack([cv2.transpose(mask.view(np.uint8)) for mask in masks])
    outlines = Outlines.from_masks(SegmentationMask(torch.from_numpy(columns).mT, size, "mask"))
    outlines.spans[~columns.any((1, 2))] = 0
    return outlines


def bitmaps_of(objects: Objects) -> NDArray[np.bool_]:
    """The objects' masks as bitmaps, [G, H, W]. An object without a mask gets a blank one."""
    width, height = objects.size
    shape = len(objects.labels), height, width
    if objects.outlines is None or not len(objects.labels):
        return np.zeros(shape, bool)
    return objects.outlines.to_masks(objects.size).get_mask_tensor().numpy().reshape(shape) > 0
