"""The fused convolution and its relatives against plain torch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from maskrcnn_benchmark.layers import epilogue
from maskrcnn_benchmark.layers.convolution import ConvSequence, conv2d, conv_block, linear_of_maps
from maskrcnn_benchmark.layers.folding import can_fold
from maskrcnn_benchmark.layers.norm import FrozenBatchNorm2d

GEOMETRIES = {  # kernel, then stride, padding, dilation and groups
    "pointwise": ((1, 1), (1, 1), (0, 0), (1, 1), 1),
    "uneven": ((3, 2), (2, 1), (1, 0), (1, 2), 1),
    "grouped": ((3, 3), (1, 1), (2, 2), (2, 2), 2),
}
NORMS = {
    "none": lambda: None,
    "frozen": lambda: FrozenBatchNorm2d(8),
    "group": lambda: nn.GroupNorm(2, 8),
    "batch": lambda: nn.BatchNorm2d(8),
}


@pytest.fixture(autouse=True)
def exact_and_seeded(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)


def leaf(device, *shape):
    return torch.randn(shape, device=device, requires_grad=True)


def operands(device, name, count=2, bias=True, residual=True):
    kernel, *geometry = GEOMETRIES[name]
    x, weight = leaf(device, count, 4, 7, 6), leaf(device, 8, 4 // geometry[-1], *kernel)
    shape = F.conv2d(x, weight, None, *geometry).shape
    extras = leaf(device, 8) if bias else None, leaf(device, *shape) if residual else None
    return x, weight, *extras, geometry


def finish(y, residual, relu):
    y = y if residual is None else y + residual
    return y.relu() if relu else y


def assert_same(got, want, inputs):
    """In values, and in the gradients of those `inputs` that take one."""
    inputs = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    upstream = torch.randn_like(want)
    both = ((y, torch.autograd.grad(y, inputs, upstream)) for y in (got, want))
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_conv2d_equals_torch(device, name, bias, residual, relu):
    x, weight, bias, residual, geometry = operands(device, name, 2, bias, residual)
    got = conv2d(x, weight, bias, *geometry, residual=residual, relu=relu)
    assert got.is_contiguous(memory_format=torch.channels_last)
    want = finish(F.conv2d(x, weight, bias, *geometry), residual, relu)
    assert_same(got, want, [x, weight, bias, residual])


@pytest.mark.parametrize("name", GEOMETRIES)
def test_channels_last_weights_fold_in_one_kernel(device, name):
    x, weight, _, _, geometry = operands(device, name)
    weight = weight.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    norm = FrozenBatchNorm2d(8).to(device)
    for statistic in norm.buffers():
        statistic.uniform_(0.5, 2)
    assert can_fold(weight, torch.float32, norm)
    got = conv2d(x, weight, None, *geometry, norm=norm)
    assert_same(got, norm(F.conv2d(x, weight, None, *geometry)), [x, weight])


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("trained", [0, 1, -1])
def test_conv2d_differentiates_one_operand_alone(device, trained, bias):
    *tensors, geometry = operands(device, "uneven", bias=bias)
    for tensor in tensors:
        if tensor is not None and tensor is not tensors[trained]:
            tensor.requires_grad_(False)
    *main, residual = tensors
    got = conv2d(*main, *geometry, residual=residual, relu=True)
    assert_same(got, finish(F.conv2d(*main, *geometry), residual, True), tensors)


@pytest.mark.parametrize("count", [0, 1, 3])
def test_conv2d_takes_empty_and_strided_input(device, strided, count):
    *tensors, geometry = operands(device, "uneven", count)
    *main, residual = map(strided, tensors)
    got = conv2d(*main, *geometry, residual=residual, relu=True)
    assert_same(got, finish(F.conv2d(*tensors[:3], *geometry), tensors[3], True), tensors)


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_conv2d_follows_autocast(device, name, dtype, count):
    *main, residual, geometry = operands(device, name, count)
    with torch.autocast(device.type, dtype):
        got = conv2d(*main, *geometry, residual=residual, relu=True)
    *rounded, shortcut = (tensor.to(dtype).float() for tensor in (*main, residual))
    want, eps = finish(F.conv2d(*rounded, *geometry), shortcut, True), torch.finfo(dtype).eps
    torch.testing.assert_close(got, want.to(dtype), rtol=2 * eps, atol=4 * eps)
    assert all(g.isfinite().all() for g in torch.autograd.grad(got.sum(), [*main, residual]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 4, 1, 1), (1, 1, 3, 3), (2, 1, 1, 1)], ids=str)
def test_conv2d_takes_shapes_whose_layout_is_ambiguous(device, shape, dtype):
    shapes = shape, (shape[1], shape[1], 1, 1), shape[1:2], shape
    *main, residual = (torch.randint(-4, 5, s).to(device, dtype) for s in shapes)
    got = conv2d(*main, residual=residual, relu=True)
    assert torch.equal(got, finish(F.conv2d(*main), residual, True))


@pytest.mark.slow
def test_conv2d_passes_gradcheck(device):
    *tensors, geometry = operands(device, "uneven", 1)

    def function(x, weight, bias, residual):
        return conv2d(x, weight, bias, *geometry, residual=residual, relu=True)

    doubles = [tensor.double() for tensor in tensors]
    assert torch.autograd.gradcheck(function, doubles, fast_mode=True, nondet_tol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("extras", [False, True])
def test_opcheck(device, extras):
    *tensors, geometry = operands(device, "uneven", 2, extras, extras)
    torch.library.opcheck(torch.ops.maskrcnn.fused_conv2d, (*tensors, extras, *geometry))


def make_norm(name, device):
    norm = NORMS[name]()
    for values in norm.to(device).state_dict().values() if norm else ():
        if values.is_floating_point():
            values.uniform_(0.5, 2)
    return norm


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    "options",
    [
        {"padding": 1, "bias": False},
        {"padding": 1},
        {"padding": "same"},
        {"padding": 1, "padding_mode": "reflect"},
    ],
    ids=str,
)
def test_conv_block_equals_its_modules(device, options, norm, count):
    conv, norm = nn.Conv2d(4, 8, 3, **options).to(device), make_norm(norm, device)
    x, residual = leaf(device, count, 4, 5, 6), leaf(device, count, 8, 5, 6)
    plain = nn.Sequential(conv, norm or nn.Identity())
    got = conv_block(x, conv, norm, residual=residual, relu=True)
    assert_same(got, finish(plain(x), residual, True), [x, residual, *plain.parameters()])


@pytest.mark.parametrize("hooked", range(3))
def test_a_sequence_calls_the_modules_that_have_hooks(device, hooked):
    layers = [nn.Conv2d(4, 8, 3), make_norm("frozen", device), nn.ReLU(), nn.Conv2d(8, 2, 1)]
    layers[hooked].register_forward_hook(lambda module, inputs, output: output + 1)
    fused, x = ConvSequence(*layers).to(device), leaf(device, 2, 4, 5, 6)
    assert_same(fused(x), nn.Sequential(*layers)(x), [x, *fused.parameters()])


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "strided"])
def test_linear_of_maps_equals_linear(device, strided, layout, count):
    x, weight, bias = leaf(device, count, 4, 3, 2), leaf(device, 5, 24), leaf(device, 5)
    last = x.contiguous(memory_format=torch.channels_last)
    given = {"contiguous": x, "channels_last": last, "strided": strided(x)}[layout]
    want = F.linear(x.flatten(1), weight, bias)
    assert_same(linear_of_maps(given, weight, bias), want, [x, weight, bias])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("norm", ["none", "frozen"])
def test_a_weights_gradient_arrives_in_its_own_layout(device, dtype, norm):
    conv, norm = nn.Conv2d(4, 8, 3, bias=False).to(device), NORMS[norm]()
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        y = conv_block(leaf(device, 2, 4, 6, 6), conv, norm and norm.to(device), relu=True)
    (gradient,) = torch.autograd.grad(y.sum(), conv.weight)
    assert (gradient.stride(), gradient.dtype) == (conv.weight.stride(), torch.float32)


def test_a_folded_convolution_has_a_second_derivative(device):
    conv, norm, x = (
        nn.Conv2d(4, 8, 3, bias=False).to(device),
        FrozenBatchNorm2d(8),
        leaf(device, 2, 4, 6, 6),
    )
    norm.to(device).weight.uniform_(1, 2)

    def penalty(y):
        slopes = torch.autograd.grad(y.square().sum(), [x, conv.weight], create_graph=True)
        return sum(slope.square().mean() for slope in slopes)

    assert_same(
        penalty(conv_block(x, conv, norm, relu=True)),
        penalty(norm(conv(x)).relu()),
        [x, conv.weight],
    )


@pytest.mark.parametrize("channels", [5, 16, 20])
def test_the_epilogue_takes_any_width_and_alignment(backend, misaligned, channels):
    y, residual = (torch.randn(3, 4, 5, channels).permute(0, 3, 1, 2) for _ in range(2))
    bias, residual = torch.randn(channels), misaligned(residual) if channels == 16 else residual
    y[0, 0, 0, 0] = torch.nan
    result = backend(epilogue.FORWARD, y, residual, bias, True)
    torch.testing.assert_close(result, (y + bias[:, None, None] + residual).relu(), equal_nan=True)
    found = backend(epilogue.BACKWARD, residual, result, True)
    torch.testing.assert_close(found, epilogue.twin_backward(residual, result, True))
