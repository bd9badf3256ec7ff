"""The original's helpers that only users' own components call."""

import pytest
import torch
import torchvision
from torch import nn

from maskrcnn_benchmark import _C
from maskrcnn_benchmark.config import cfg
from maskrcnn_benchmark.modeling import make_layers
from maskrcnn_benchmark.modeling.balanced_positive_negative_sampler import (
    BalancedPositiveNegativeSampler,
)
from maskrcnn_benchmark.modeling.matcher import Matcher


def test_matcher():
    quality = torch.tensor([[0.75, 0.5, 0.1, 0.0, 0.0], [0.0, 0.1, 0.2, 0.2, 0.0], [0.0] * 5])
    assert Matcher(0.75, 0.5)(quality).tolist() == [0, -2, -1, -1, -1]
    assert Matcher(0.75, 0.5, True)(quality).tolist() == [0, -2, 1, 1, -1]
    assert Matcher(0.75, 0.5, True)(quality[:0]).tolist() == [-1] * 5


@pytest.mark.parametrize(
    "counts, drawn", [((9, 9), (2, 6)), ((1, 9), (1, 7)), ((9, 1), (2, 1)), ((0, 0), (0, 0))]
)
def test_sampler(counts, drawn):
    labels = torch.tensor([3] * counts[0] + [-1] * counts[0] + [0] * counts[1])
    (positive,), (negative,) = BalancedPositiveNegativeSampler(8, 0.25)([labels])
    assert (labels[positive].tolist(), labels[negative].tolist()) == (
        [3] * drawn[0],
        [0] * drawn[1],
    )


def test_layers_follow_the_global_group_norm(monkeypatch):
    monkeypatch.setitem(cfg.MODEL.GROUP_NORM, "NUM_GROUPS", 4)
    conv, norm, relu = make_layers.make_conv3x3(3, 8, 2, use_gn=True, use_relu=True)
    assert (conv.bias, conv.padding, norm.num_groups, type(relu)) == (None, (2, 2), 4, nn.ReLU)
    assert make_layers.make_fc(3, 8, True)[1].num_groups == 4
    assert make_layers.conv_with_kaiming_uniform()(3, 8, 1, 2).stride == (2, 2)
    halved = make_layers.group_norm(16, False, 2)
    assert (halved.num_groups, halved.num_channels, halved.weight) == (2, 8, None)


def test_the_extension_agrees_with_torchvision():
    x, grad = torch.rand(2, 3, 9, 11, requires_grad=True), torch.rand(2, 3, 4, 5)
    rois = torch.tensor([[1, 2, 1, 17, 12.5], [0, 0, 3, 9, 9]])
    pooled = torchvision.ops.roi_align(x, rois, (4, 5), 0.5, 2)
    pooled.backward(grad)
    with torch.no_grad():
        torch.testing.assert_close(_C.roi_align_forward(x, rois, 0.5, 4, 5, 2), pooled)
        torch.testing.assert_close(
            _C.roi_align_backward(grad, rois, 0.5, 4, 5, *x.shape, 2), x.grad
        )
    assert _C.nms(rois[[0, 0, 1], 1:], torch.tensor([0.1, 0.9, 0.5]), 0.5).tolist() == [1, 2]
