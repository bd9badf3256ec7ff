"""Winograd's convolution against torch's in float64."""

import pytest
import torch
import torch.nn.functional as F

from maskrcnn_benchmark.layers import winograd
from maskrcnn_benchmark.layers.convolution import channels_last, conv2d
from maskrcnn_benchmark.layers.prepared import PreparedWeights


def use(lanes, monkeypatch):
    if winograd.cpu_library().winograd_lanes() < lanes:
        pytest.skip("this processor has no such vectors")
    monkeypatch.setattr(winograd, "lanes_for", lambda dtype: lanes * (dtype.itemsize < 8))


@pytest.fixture(params=[8, 16])
def lanes(request, monkeypatch):
    use(request.param, monkeypatch)
    return request.param


def results(convolve, tensors, upstream):
    y = convolve(*(leaves := [tensor.detach().requires_grad_() for tensor in tensors]))
    return [y, *torch.autograd.grad(y, leaves, upstream.to(y))]


@pytest.mark.parametrize("seed", range(12))
def test_values_and_gradients_are_within_rounding(seed, lanes):
    torch.manual_seed(seed)
    inputs, outputs = (2 * lanes * torch.randint(2, 5, (2,))).tolist()
    count, height, width = 1 + seed % 3, *torch.randint(13, 20 + 4 * seed, (2,)).tolist()
    x, weight = torch.randn(count, inputs, height, width), torch.randn(outputs, inputs, 3, 3)
    weight = channels_last(weight) if seed % 2 else weight
    residual, upstream = torch.randn(2, count, outputs, height, width)
    tensors = [x, weight, torch.randn(outputs), residual]
    assert winograd.suits(x, weight, [1, 1], [1, 1], [1, 1], 1)

    def ours(x, weight, bias, residual):
        return conv2d(x, weight, bias, (1, 1), (1, 1), residual=residual, relu=True)

    found = results(ours, tensors, upstream)

    def plain(x, weight, bias, residual):  # A sum within rounding of zero may fall on either side.
        return (F.conv2d(x, weight, bias, padding=1) + residual) * (found[0] > 0)

    for got, want in zip(found, results(plain, [t.double() for t in tensors], upstream)):
        assert (got - want).norm() < 3e-6 * want.norm()
    assert found[2].stride() == weight.stride()


@pytest.mark.parametrize("side", [15, 46])
def test_bfloat16_maps_are_computed_in_float32_and_rounded_once(side, lanes):
    torch.manual_seed(side)
    x, residual, upstream = map(channels_last, torch.randn(3, 2, 32, side, side).bfloat16())
    tensors = [x, torch.randn(32, 32, 3, 3), torch.randn(32), residual]

    def convolve(x, weight, bias, residual):
        return conv2d(x, weight, bias, (1, 1), (1, 1), residual=residual, relu=True)

    found = results(convolve, tensors, upstream)
    wanted = results(convolve, [tensor.float() for tensor in tensors], upstream)
    assert [t.dtype for t in found] == [t.dtype for t in (x, *tensors)]
    wanted[3] = wanted[3].bfloat16()
    for got, want in zip(found, wanted, strict=True):
        torch.testing.assert_close(got, want.to(got), rtol=0, atol=0)
    x[0, 0, 0, 0] = torch.nan
    assert convolve(*tensors)[0, :, 0, 0].isnan().all()


@pytest.mark.parametrize("seed", range(6))
def test_in_training_only_gradients_round_their_points_and_without_bias(seed, monkeypatch):
    torch.manual_seed(seed)
    inputs, outputs = (32 * torch.randint(1, 5, (2,))).tolist()
    side = 4 * (5 + 2 * seed) - seed % 4  # an odd number of tiles, which leaves one unpaired
    x, upstream = (torch.randn(1, n, side, side).bfloat16() for n in (inputs, outputs))
    tensors, found = [x.relu(), torch.randn(outputs, inputs, 3, 3)], []
    for lanes in (32, 16):
        use(lanes, monkeypatch)
        found.append(results(lambda *both: conv2d(*both, padding=(1, 1)), tensors, upstream))
    assert torch.equal(found[0][0], found[1][0])
    for got, want in zip(found[0][1:], found[1][1:]):
        error, want = got.double() - want, want.double()
        assert 0 < error.norm() < 0.015 * want.norm()
        assert (error * want).sum().abs() < 1e-3 * want.square().sum()


@pytest.mark.parametrize("width", [8, 16, 32])
@pytest.mark.parametrize("side", [16, 70])
def test_the_number_of_threads_changes_nothing(side, width, monkeypatch):
    use(width, monkeypatch)
    x, weight = channels_last(torch.randn(2, 32, side, side)), torch.randn(32, 32, 3, 3)
    x = x.bfloat16() if width == 32 else x
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            y = winograd.FORWARD(x, weight, None, None, False, True)
            found.append([y, winograd.WEIGHT_GRADIENT(x, y, weight)])
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*found, rtol=0, atol=0)


_RECENT_TORCH = pytest.mark.skipif(torch.__version__ < "2.14", reason="Unchecked on older ones.")


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [True, pytest.param(False, marks=_RECENT_TORCH)])
def test_a_compiled_convolution_in_bfloat16_reads_its_weights_as_they_are(lanes, autocast):
    x, weight = torch.randn(2, 32, 16, 16).bfloat16(), torch.randn(32, 32, 3, 3)

    def convolve(x, weight):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return conv2d(x, weight, weight[:, 0, 0, 0], padding=(1, 1))

    both = convolve, torch.compile(convolve, backend="aot_eager", fullgraph=True)
    for want, got in zip(*(results(f, [x, weight], x) for f in both)):
        assert (got - want).float().norm() < 0.01 * want.float().norm()


def test_a_wide_layer_of_classes_is_padded_unseen(lanes):
    torch.manual_seed(0)
    tensors = [torch.randn(1, 32, 16, 16), torch.randn(261, 32, 3, 3), torch.randn(261)]
    assert winograd.missing_outputs(*tensors[:2], [1, 1], [1, 1], [1, 1], 1) == 27
    upstream = torch.randn(1, 261, 16, 16)
    found = results(lambda *given: conv2d(*given, padding=(1, 1)), tensors, upstream)
    wanted = results(lambda *given: F.conv2d(*given, padding=1), tensors, upstream)
    assert found[0].is_contiguous(memory_format=torch.channels_last)
    for got, want in zip(found, wanted, strict=True):
        assert (got - want).norm() < 3e-6 * want.norm()


@pytest.mark.parametrize(("inputs", "side"), [(32, 16), (160, 24), (64, 48)])
def test_prediction_rounds_without_bias_and_alike_with_kept_weights(inputs, side, monkeypatch):
    use(32, monkeypatch)
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(inputs, 64, 3, padding=1)
    x = torch.randn(1, inputs, side, side).bfloat16()
    weights = PreparedWeights(layer)
    with torch.no_grad():
        wanted = layer(x.float())
        found = []
        for _ in range(2):
            with weights.in_use():
                found.append(conv2d(x, layer.weight, layer.bias, padding=(1, 1)).float())
    assert torch.equal(*found)
    errors = found[0] - wanted
    assert errors.std() < 0.015 * wanted.std() and errors.mean().abs() < 0.001 * wanted.std()
