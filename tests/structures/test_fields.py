import pytest
import torch

from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.fields import MASK, MaskEncoding, mask_encoding


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((28, 28), torch.float32, MaskEncoding.BOX_PROBABILITIES),
        ((28, 28), torch.float16, MaskEncoding.BOX_PROBABILITIES),
        ((30, 40), torch.float32, MaskEncoding.IMAGE_PROBABILITIES),
        ((30, 40), torch.bool, MaskEncoding.IMAGE_BITMAP),
        ((30, 40), torch.uint8, MaskEncoding.IMAGE_BITMAP),
        ((60, 80), torch.bool, MaskEncoding.IMAGE_BITMAP),
    ],
)
def test_a_masks_encoding_is_told_by_its_dtype_and_shape(count, shape, dtype, expected):
    detections = BoxList(torch.zeros(count, 4), (40, 30))
    detections.add_field(MASK, torch.zeros(count, 1, *shape, dtype=dtype))
    assert mask_encoding(detections) is expected
