"""The routes that spare a GPU passes over memory give what plain torch gives.

A CPU is made to take them, with each of its backends.
"""

import pytest
import torch
import torch.nn.functional as F
from tiny import tiny_config
from torch.utils._python_dispatch import TorchDispatchMode

from maskrcnn_benchmark.engine.steps.build import synthetic_batch
from maskrcnn_benchmark.layers import native, relu_bits
from maskrcnn_benchmark.layers.convolution import conv2d
from maskrcnn_benchmark.modeling.backbone.resnet import make_stage
from maskrcnn_benchmark.modeling.detector import build_detection_model

MODELS = {18: "e2e_mask_rcnn_R_18_FPN_1x", 50: "e2e_mask_rcnn_R_50_FPN_1x"}


@pytest.fixture(autouse=True)
def gpu_routes(monkeypatch):
    """A function that turns the routes on or off, on any device. They start on."""

    def turn(is_on):
        monkeypatch.setattr(native, "takes_gpu_routes", lambda _: is_on)

    turn(True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    return turn


class Calls(TorchDispatchMode):
    """Keeps the arguments of each call of the operator `name`."""

    def __init__(self, name):
        super().__init__()
        self.name = name
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ == self.name:
            self.found.append(args)
        return func(*args, **(kwargs or {}))


def maps(channels, dtype=torch.float32):
    """Whole numbers, whose sums are exact in every precision, in 35 pixels: over one chunk."""
    return torch.randint(-3, 4, (1, 5, 7, channels)).to(dtype).permute(0, 3, 1, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_aligned", [True, False])
@pytest.mark.parametrize("has_shortcut", [True, False])
def test_bits_gate_as_the_result_does(backend, misaligned, dtype, is_aligned, has_shortcut):
    y, residual, gradient, shortcut = (maps(24, dtype) for _ in range(4))
    bias = torch.randint(-2, 3, (24,)).to(dtype)
    y[0, 9, 4, 6] = torch.nan
    if not is_aligned:
        residual, gradient = misaligned(residual), misaligned(gradient)
    expected = (y + bias[:, None, None] + residual).relu()
    result, bits = backend(relu_bits.FORWARD, y, residual, bias)
    torch.testing.assert_close(result, expected, equal_nan=True, rtol=0, atol=0)
    gated = torch.where(expected <= 0, 0, gradient + shortcut if has_shortcut else gradient)
    found = backend(relu_bits.BACKWARD, gradient, shortcut if has_shortcut else None, bits, True)
    torch.testing.assert_close(found, [gated, gated.sum((0, 2, 3))], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("relu", [True, False])
@pytest.mark.parametrize("channels", [8, 3, 1])
def test_a_1x1_convolution_is_one_product(device, dtype, relu, channels, monkeypatch):
    name = "_addmm_activation" if relu else "addmm"
    calls, product = [], getattr(torch, name)
    monkeypatch.setattr(torch, name, lambda *a, **k: calls.append(product(*a, **k)))
    operands = (
        maps(16),
        torch.randint(-1, 2, (channels, 16, 1, 1)),
        torch.randint(-2, 3, (channels,)),
    )
    operands = [tensor.to(device, dtype).requires_grad_() for tensor in operands]
    upstream = maps(channels, dtype).to(device).sign()
    found = conv2d(*operands, relu=relu)
    expected = F.conv2d(*operands).relu() if relu else F.conv2d(*operands)
    assert len(calls) == 1 and found.is_contiguous(memory_format=torch.channels_last)
    both = ((y, torch.autograd.grad(y, operands, upstream)) for y in (found, expected))
    torch.testing.assert_close(*both, rtol=0, atol=0)
    found.add_(1)  # It is no view, which autograd would not let users change.


def stage_of(depth, device):
    stage, _ = make_stage(tiny_config(MODELS[depth]), 1, 8, stride=2)
    return stage.to(device), torch.randn(2, 8, 10, 12, device=device, requires_grad=True)


@pytest.mark.parametrize("depth", MODELS)
def test_a_stage_adds_its_shortcuts_gradients_in_the_gates(backend, gpu_routes, depth):
    stage, x = stage_of(depth, backend.device)
    leaves = [x, *stage.parameters()]
    gpu_routes(False)
    expected = torch.autograd.grad(stage(x).square().mean(), leaves)
    gpu_routes(True)
    loss = stage(x).square().mean()
    for _ in range(2):
        with Calls("gate_by_bits") as gates:
            found = torch.autograd.grad(loss, leaves, retain_graph=True)
        assert sum(arguments[1] is not None for arguments in gates.found) == len(stage) - 1
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


def test_a_stage_has_a_second_derivative(device, gpu_routes):
    stage, x = stage_of(18, device)
    results = []
    for is_on in (False, True):
        gpu_routes(is_on)
        (slope,) = torch.autograd.grad(stage(x).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().mean(), [x, *stage.parameters()]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("place", ["output", "input", "convolution", "backward", "everywhere"])
def test_a_hook_gets_the_whole_gradient_of_a_map_between_blocks(device, gpu_routes, place):
    stage, x = stage_of(18, device)
    seen = []

    def keep_output(module, _, output):
        if module is stage[0]:
            seen.append(output)

    register = {
        "output": lambda: stage[0].register_forward_hook(keep_output),
        "input": lambda: stage[1].register_forward_pre_hook(lambda _, a: seen.extend(a)),
        "convolution": lambda: stage[1].conv1.register_forward_pre_hook(
            lambda _, a: seen.extend(a)
        ),
        "backward": lambda: stage[0].register_full_backward_hook(lambda *a: seen.extend(a[2])),
        "everywhere": lambda: torch.nn.modules.module.register_module_forward_hook(keep_output),
    }
    results = []
    with register[place]():
        for is_on in (False, True):
            gpu_routes(is_on)
            loss = stage(x).square().mean()
            if place == "backward":
                loss.backward()
            results.append(
                seen.pop() if place == "backward" else torch.autograd.grad(loss, seen.pop())
            )
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("is_hooked", [False, True])
def test_retinanets_loss_adds_the_class_bias_unless_a_hook_reads_it(device, gpu_routes, is_hooked):
    settings = {"MODEL.BACKBONE.CONV_BODY": "R-18-FPN-RETINANET", "MODEL.ROI_HEADS.PADDING": "keep"}
    cfg = tiny_config("retinanet/retinanet_R-50-FPN_1x", settings)
    model = build_detection_model(cfg).to(device).train()
    last = model.rpn.head.cls_logits
    torch.nn.init.normal_(last.bias, -3)
    if is_hooked:
        last.register_forward_hook(lambda *_: None)
    batch = [part.to(device) for part in synthetic_batch(cfg, 2, (96, 64))]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    results = []
    for is_on in (False, True):
        gpu_routes(is_on)
        with Calls("focal_loss") as calls:
            losses = model(*batch)
        assert {len(arguments) == 5 for arguments in calls.found} == {is_on and not is_hooked}
        results.append((losses, torch.autograd.grad(sum(losses.values()), trained)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
