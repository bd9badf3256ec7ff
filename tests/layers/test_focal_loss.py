import math

import pytest
import torch
import torch.nn.functional as F

from maskrcnn_benchmark.layers import SigmoidFocalLoss
from maskrcnn_benchmark.layers.focal_loss import focal_loss

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def by_formula(logits, labels, alpha, gamma):
    positive = F.one_hot(labels.clamp(min=0), logits.shape[2] + 1)[..., 1:].bool()
    as_positive = -alpha * (-logits).sigmoid() ** gamma * F.logsigmoid(logits)
    as_negative = -(1 - alpha) * logits.sigmoid() ** gamma * F.logsigmoid(-logits)
    return (torch.where(positive, as_positive, as_negative).sum(2) * (labels >= 0)).sum(1)


def loss_and_gradient(logits, labels, alpha=0.25, gamma=2.0, function=focal_loss):
    loss = function(logits.requires_grad_(), labels, alpha, gamma)
    weights = torch.arange(1, len(loss) + 1).to(loss)
    return loss.detach(), torch.autograd.grad(loss, logits, weights)[0]


def sample(generator, anchors, classes):
    labels = torch.randint(-1, classes + 1, (2, anchors), generator=generator)
    return 4 * torch.randn(2, anchors, classes, generator=generator), labels


def assert_follows_formula(found, logits, labels, *settings):
    loss, gradient = loss_and_gradient(logits.double(), labels, *settings, function=by_formula)
    torch.testing.assert_close(found, (loss.float(), gradient.to(logits.dtype)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("settings", [(0.25, 2.0), (0.6, 1.5), (0.5, 0.0)], ids=str)
def test_loss_and_gradient_follow_the_formula(backend, generator, dtype, settings):
    for anchors, classes in [(1, 1), (64, 3), (65, 80), (130, 17)]:
        logits, labels = sample(generator, anchors, classes)
        found = backend(loss_and_gradient, logits.to(dtype), labels, *settings)
        assert_follows_formula(found, logits.to(dtype), labels, *settings)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("anchors", "classes", "gamma"), [(9, 16, 2.0), (3, 5, 2.0), (1, 8, 1.5)])
def test_a_bias_is_added_to_the_logits(backend, generator, dtype, anchors, classes, gamma):
    logits, labels = sample(generator, 135, classes)
    logits = logits.to(dtype)
    bias = torch.randn(anchors, classes, generator=generator)

    def run(logits, labels, bias):
        leaves = logits.requires_grad_(), bias.requires_grad_()
        loss = focal_loss(logits, labels, 0.25, gamma, bias)
        return loss.detach(), *torch.autograd.grad(loss, leaves, torch.tensor([1, 2]).to(loss))

    loss, gradient, of_bias = backend(run, logits, labels, bias)
    biased = logits.double() + bias.repeat(135 // anchors, 1)
    expected = loss_and_gradient(biased, labels, 0.25, gamma, function=by_formula)
    torch.testing.assert_close((loss, gradient), (expected[0].float(), expected[1].to(dtype)))
    torch.testing.assert_close(of_bias, gradient.float().view(-1, anchors, classes).sum(0))


@pytest.mark.slow
@pytest.mark.parametrize("gamma", [2.0, 0.5])
def test_gradcheck(device, generator, gamma):
    logits, labels = (tensor.to(device) for tensor in sample(generator, 5, 3))
    assert torch.autograd.gradcheck(
        focal_loss, (logits.double().requires_grad_(), labels, 0.25, gamma)
    )


@pytest.mark.parametrize("gamma", [2.0, 1.5])
def test_large_logits_stay_finite(backend, gamma):
    logits = torch.tensor([-6e4, -200, -88, -20, 0, 20, 88, 200, 6e4]).repeat(2)[:, None, None]
    labels = torch.tensor([0, 1]).repeat_interleave(9)[:, None]
    found = backend(loss_and_gradient, logits, labels, 0.25, gamma)
    assert_follows_formula(found, logits, labels, 0.25, gamma)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_overflow_shows_unless_its_anchor_is_ignored(backend, value, dtype):
    logits = torch.full((2, 1, 8), value, dtype=dtype)
    loss, gradient = backend(loss_and_gradient, logits, torch.tensor([[0], [-1]]))
    assert not loss[0].isfinite() and not gradient[0].isfinite().any()
    assert loss[1] == 0 and (gradient[1] == 0).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_strided_and_misaligned_input(backend, generator, strided, misaligned, dtype):
    logits, labels = sample(generator, 70, 8)
    for layout in (strided, misaligned):
        found = backend(loss_and_gradient, layout(logits.to(dtype)), layout(labels.int()))
        assert_follows_formula(found, logits.to(dtype), labels)


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3), (2, 4, 0)])
def test_empty_input(backend, shape):
    loss, gradient = backend(loss_and_gradient, torch.ones(shape), torch.zeros(shape[:2]).long())
    assert loss.tolist() == [0] * shape[0] and gradient.shape == shape


def test_the_module_sums_over_anchors(generator):
    logits, labels = sample(generator, 9, 4)
    found = SigmoidFocalLoss(2.0, 0.25)(logits[0], labels[0].int())
    torch.testing.assert_close(found, by_formula(logits, labels, 0.25, 2.0)[0])


def test_mismatched_shapes_are_refused():
    with pytest.raises(ValueError, match="do not fit"):
        focal_loss(torch.ones(2, 3, 4), torch.ones(2, 4).long(), 0.25, 2.0)
