import pytest
import torch
import torch.nn.functional as F

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers import FrozenBatchNorm2d
from maskrcnn_benchmark.layers.norm import Norm


@pytest.mark.parametrize("eps", [0.0, 0.1])
def test_frozen_norm_equals_batch_norm_at_inference(generator, eps):
    layer = Norm("FrozenBN", frozen_eps=eps)(4)
    state = {key: torch.rand(4, generator=generator) + 0.1 for key in layer.state_dict()}
    layer.load_state_dict(state)
    x = torch.randn(2, 4, 3, 3, generator=generator)
    torch.testing.assert_close(layer(x), F.batch_norm(x, **state, eps=eps or 1e-30))


def test_half_precision_input_leaves_the_buffers_alone():
    layer = FrozenBatchNorm2d(2)
    layer.weight.fill_(1.0001)
    assert layer(torch.ones(1, 2, 1, 1).half()).dtype == torch.float16
    assert torch.equal(layer.weight, torch.full((2,), 1.0001))


def test_groups_are_counted_or_sized():
    assert Norm("GN", groups=4)(24).num_groups == 4
    assert Norm("GN", channels_per_group=4)(24).num_groups == 6
    with pytest.raises(InputError, match="NUM_GROUPS is 32, but a layer has 24 channels"):
        Norm("GN")(24)
