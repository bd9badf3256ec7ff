import pytest
import torch

from maskrcnn_benchmark.layers.convolution import conv2d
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


@pytest.mark.parametrize("channels", [3, 8, 12])
def test_a_strided_projection_of_few_channels(channels):
    """Left to oneDNN, its backward pass corrupts the heap."""
    torch.manual_seed(0)
    x = torch.randint(-3, 4, (4, channels, 80, 79)).float().requires_grad_()
    weight = torch.ones(16, channels, 1, 1, requires_grad=True)
    gradients = torch.autograd.grad(conv2d(x, weight, None, (2, 2)).sum(), (x, weight))
    plain = torch.conv2d(x.double(), weight.double(), None, 2)
    assert all(map(torch.equal, gradients, torch.autograd.grad(plain.sum(), (x, weight))))
