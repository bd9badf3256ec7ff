import pytest
import torch

from maskrcnn_benchmark.modeling.backbone.fpn import LastLevelP6P7


@pytest.mark.parametrize("height", [1, 2, 5])
def test_bfloat16_gradients_on_a_map_one_pixel_wide(height):
    torch.manual_seed(0)
    top, x = LastLevelP6P7(16, 16), torch.randint(-3, 4, (4, 16, height, 1)).float()
    (wanted,) = torch.autograd.grad(top(x, x)[0].sum(), top.p6.weight)
    with torch.autocast("cpu", torch.bfloat16):
        p6, _ = top(x, x)
    # Sums of small whole numbers are exact in both precisions.
    assert torch.equal(torch.autograd.grad(p6.sum(), top.p6.weight)[0], wanted)
