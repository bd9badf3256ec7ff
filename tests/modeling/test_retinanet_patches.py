import pytest
import torch

from maskrcnn_benchmark.modeling.rpn.anchors import by_anchor
from maskrcnn_benchmark.modeling.rpn.retinanet import RetinaNetHead


@pytest.mark.parametrize("depth", [0, 1, 4])
@pytest.mark.parametrize("count", [0, 12, 3000])
def test_wanted_codes_and_their_gradients_are_the_dense_ones(depth, count):
    torch.manual_seed(count)
    head = RetinaNetHead(6, 3, 2, depth, 0.01).double()
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    level = torch.randn(2, 6, 20, 23, dtype=torch.float64, requires_grad=True)
    wanted = torch.zeros(2, 20 * 23 * 3, dtype=torch.bool)
    wanted.view(-1)[torch.randint(wanted.numel(), (count,))] = True
    wanted[0, 0] = wanted[1, -1] = count > 0
    leaves = [level, *head.bbox_tower.parameters(), *head.bbox_pred.parameters()]
    found, expected = (
        (codes[wanted], torch.autograd.grad(codes[wanted].square().sum(), leaves))
        for codes in (head.wanted_codes(level, wanted), by_anchor(head.codes(level), 4))
    )
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
