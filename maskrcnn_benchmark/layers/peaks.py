"""The maxima of heat maps. Shapes: R boxes, K maps a box, M cells a side."""

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.library.custom_op("maskrcnn::enlarged_peaks", mutates_args=())
def enlarged_peaks(maps: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Resize each box's `maps` [R, K, M, M] bicubically to its height and width in `sizes` [R, 2].

    Returns the maxima [R, K] and their places [R, K], which count the pixels row by row.
    """
    heights, places = _empty_results(maps, sizes)
    for row, size in enumerate(sizes.tolist()):
        enlarged = F.interpolate(maps[row, None], size, mode="bicubic")
        heights[row], places[row] = enlarged[0].flatten(1).max(1)
    return heights, places


def _empty_results(maps: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    return maps.new_empty(maps.shape[:2]), sizes.new_empty(maps.shape[:2])


enlarged_peaks.register_fake(_empty_results)
