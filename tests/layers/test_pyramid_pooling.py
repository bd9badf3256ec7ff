import math

import pytest
import torch
import torchvision

from maskrcnn_benchmark.layers import ROIAlign, ROIPool
from maskrcnn_benchmark.layers.native import random_boxes
from maskrcnn_benchmark.layers.pyramid_pooling import Pyramid, pool, pool_pyramid, share_gradients

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
SCALES = [0.5, 0.125]


def sample(generator, channels=8, rois=12, dtype=torch.float32, sides=((19, 35), (5, 9))):
    """Two levels of two images. The finer one spans several tiles of either backward kernel."""
    maps = [torch.randn(2, channels, *side, generator=generator).to(dtype) for side in sides]
    maps = [level.contiguous(memory_format=torch.channels_last) for level in maps]
    boxes = random_boxes(generator, rois, span=70) * torch.tensor([1, 0.6, 1, 0.6])
    # On a grid, positions suffer little from rounding, which float32 and float64 do differently.
    return maps, (boxes * 4).round() / 4, torch.randint(-1, 4, (rois,), generator=generator)


def by_torchvision(maps, boxes, planes, scales, size, ratio, aligned):
    """One RoI at a time."""
    rows = []
    for box, plane in zip(boxes.double(), planes.tolist()):
        level, image = divmod(max(plane, 0), len(maps[0]))
        pooled = torchvision.ops.roi_align(
            maps[level][image, None], [box[None]], size, scales[level], ratio, aligned
        )
        rows.append(pooled * (plane >= 0))
    return torch.cat(rows)


def there_and_back(maps, boxes, planes, size, ratio, aligned, function=pool_pyramid):
    """The pooled values, and the maps' gradients for weights that every precision can hold."""
    maps = [level.detach().requires_grad_() for level in maps]
    pooled = function(maps, boxes, planes, (SCALES * 5)[: len(maps)], size, ratio, aligned)
    weights = torch.randint(-8, 9, pooled.shape, generator=torch.Generator().manual_seed(1)) / 16
    gradients = torch.autograd.grad(pooled, maps, weights.to(pooled), materialize_grads=True)
    return [pooled.detach(), *gradients]


def assert_equals_torchvision(backend, maps, *rest):
    found = backend(there_and_back, maps, *rest)
    expected = there_and_back([level.double() for level in maps], *rest, function=by_torchvision)
    dtype = maps[0].dtype
    assert {tensor.dtype for tensor in found} == {dtype}
    # One rounding of the result, and float32's error in the samples' positions.
    torch.testing.assert_close(
        found, expected, rtol=torch.finfo(dtype).eps, atol=3e-5, check_dtype=False
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [0, 2])
def test_values_and_gradients_equal_torchvision(backend, generator, dtype, aligned, ratio):
    for channels, size in [(8, [7, 7]), (3, [2, 5])]:
        inputs = sample(generator, channels, dtype=dtype)
        assert_equals_torchvision(backend, *inputs, size, ratio, aligned)


@pytest.mark.parametrize(
    ("channels", "rois", "size"),
    [
        (1, 5, [1, 1]),
        (264, 6, [2, 2]),
        (259, 6, [2, 2]),
        (2, 700, [1, 2]),
        (2, 4, [64, 64]),
        (2, 4, [65, 3]),
    ],
    ids=str,
)
def test_sizes_beyond_one_block_of_work(backend, generator, channels, rois, size):
    inputs = sample(generator, channels, rois, sides=((5, 9), (1, 1)))
    assert_equals_torchvision(backend, *inputs, size, 2, False)


@pytest.mark.parametrize("levels", [8, 9])
def test_many_levels(backend, generator, levels):
    maps, boxes, _ = sample(generator, rois=2 * levels, sides=[(4, 8)] * levels)
    assert_equals_torchvision(backend, maps, boxes / 4, torch.arange(2 * levels), [2, 2], 2, True)


@pytest.mark.parametrize("aligned", [False, True])
def test_degenerate_and_outlying_boxes(backend, generator, aligned):
    odd = [[9, 9, 9, 9], [30, 20, 10, 4], [4, 20, 30, 4], [-90, -90, -50, -50], [0, 0, 0, 0]]
    odd += [[-300, -300, 400, 400], [68, 36, 70, 38], [-2, -2, 0, 0], [500, 0, 600, 9]]
    boxes, planes = torch.tensor(odd * 2).float(), torch.tensor([1, 2]).repeat_interleave(9)
    assert_equals_torchvision(backend, sample(generator)[0], boxes, planes, [4, 4], 2, aligned)


def test_an_inverted_box_gets_no_adaptive_samples(backend, generator):
    boxes, planes = torch.tensor([[30.0, 20, 10, 4], [4, 20, 30, 4]]), torch.tensor([0, 1])
    found = backend(there_and_back, sample(generator)[0], boxes, planes, [2, 2], 0, True)
    assert not any(tensor.any() for tensor in found)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [0, 2])
def test_padding_and_boxes_that_are_not_finite_pool_to_zero(backend, generator, ratio, aligned):
    boxes, planes = torch.tensor([2.0, 2, 20, 20]).repeat(15, 1), torch.zeros(15).long()
    for row, value in enumerate([math.nan, math.inf, -math.inf]):
        boxes[4 * row : 4 * row + 4].fill_diagonal_(value)
    planes[12:] = torch.tensor([-1, -7, 4])
    found = backend(there_and_back, sample(generator)[0], boxes, planes, [3, 3], ratio, aligned)
    assert not any(tensor.any() for tensor in found)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_overflow_reaches_the_loss_scaler(backend, dtype, value):
    level = backend.put(torch.full((1, 8, 6, 6), value, dtype=dtype)).requires_grad_()
    boxes, planes = backend.put((torch.tensor([[1.0, 1, 4, 4]]), torch.tensor([0])))
    pooled = pool_pyramid([level], boxes, planes, [1.0], [2, 2], 2, False)
    pooled.backward(torch.full_like(pooled, value))
    assert not pooled.isfinite().any() and not level.grad[..., 1:5, 1:5].isfinite().any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_as_torch_does(backend, dtype):
    """The mean of every finite value and its neighbour lies on a tie."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[values.isfinite() & (values.abs() < 1e38)]
    values = values[(values == 0) | (values.abs().float() > 1e-30)]
    level = torch.stack([values[:-1], values[1:]], dim=1)[None, :, None]
    box, plane = torch.tensor([[0.0, -0.5, 1, 0.5]]), torch.tensor([0])
    found = backend(pool_pyramid, [level], box, plane, [1.0], [1, 1], 1, False)
    assert torch.equal(found.flatten(), level.float().mean(3).to(dtype).flatten())


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_memory_layout(backend, generator, strided, misaligned, dtype):
    maps, boxes, planes = sample(generator, dtype=dtype, sides=((9, 11), (3, 4)))
    for layout in (strided, misaligned, torch.Tensor.contiguous):
        tensors = [layout(level) for level in maps], layout(boxes / 2), layout(planes.int())
        assert_equals_torchvision(backend, *tensors, [3, 3], 2, False)


@pytest.mark.parametrize(
    ("shape", "rois"), [((2, 8, 5, 5), 0), ((0, 8, 5, 5), 0), ((2, 0, 5, 5), 3), ((2, 8, 0, 5), 3)]
)
def test_empty_input(backend, shape, rois):
    tensors = [torch.ones(shape)], torch.ones(rois, 4), torch.zeros(rois).long()
    pooled, gradient = backend(there_and_back, *tensors, [3, 2], 2, False)
    assert torch.equal(pooled, torch.zeros(rois, shape[1], 3, 2))
    assert torch.equal(gradient, torch.zeros(shape))


@pytest.mark.slow
def test_gradcheck(device, generator):
    maps, boxes, planes = sample(generator, 1, 5, torch.float64, sides=((4, 5), (2, 3)))
    rest = boxes.to(device) / 5, planes.to(device), SCALES, [2, 2], 2, True
    maps = [level.to(device).requires_grad_() for level in maps]
    # Float64 takes torchvision's kernel, which adds up in no fixed order on a GPU.
    assert torch.autograd.gradcheck(lambda *x: pool_pyramid(list(x), *rest), maps, nondet_tol=1e-12)


def test_gradients_repeat_exactly(device, generator):
    maps, boxes, planes = sample(generator, 64, 300)
    inputs = [level.to(device) for level in maps], boxes.to(device), planes.to(device)
    first, second = (there_and_back(*inputs, [7, 7], 2, False) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_keeps_the_precision_of_the_maps(device, generator, dtype):
    maps, boxes, planes = sample(generator, dtype=dtype)
    inputs = [level.to(device) for level in maps], boxes.to(device) + 0.01, planes.to(device)
    with torch.autocast(device.type, torch.bfloat16):
        found = pool(*inputs, SCALES, [3, 3], 2, False)
    torch.testing.assert_close(found, pool(*inputs, SCALES, [3, 3], 2, False), rtol=0, atol=0)


@pytest.mark.parametrize(
    "used",
    [{"box"}, {"dense"}, {"fine"}, {"box", "fine"}, {"mask", "fine"}, {"box", "mask", "dense"}],
    ids=lambda used: "+".join(sorted(used)),
)
def test_shared_gradients_equal_those_of_autograd(backend, generator, used):
    maps, boxes, planes = backend.put(sample(generator, sides=((9, 11), (3, 4), (2, 2))))

    def gradients(share):
        leaves = [level.clone().requires_grad_() for level in maps]
        levels = share([2 * leaf for leaf in leaves])
        assert isinstance(levels, Pyramid) == (share is share_gradients)
        heads = {
            "box": pool(levels, boxes / 3, planes, SCALES, [3, 3], 2, False),
            "fine": pool(levels, boxes / 4, planes % 2, SCALES[:1], [2, 2], 0, True),
            "mask": pool(levels, boxes[:5] / 2, planes[:5], SCALES, [4, 4], 2, False),
            "dense": levels[0].sum() + levels[2].mean(),
        }
        loss = sum(heads[name].sin().sum() for name in sorted(used))
        for _ in range(2):  # The second pass must not find what the first left behind.
            loss.backward(retain_graph=True)
        return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]

    torch.testing.assert_close(gradients(share_gradients), gradients(list))


def test_maps_without_gradients_are_not_wrapped(generator):
    maps = sample(generator)[0]
    assert share_gradients(maps) is maps


def test_single_level_layers(device, generator):
    (level, _), boxes, planes = sample(generator)
    rois = torch.cat([planes[:, None] % 2, boxes], dim=1)
    for layer, expected in [
        (ROIAlign((3, 4), 0.5, 2), torchvision.ops.roi_align(level, rois, (3, 4), 0.5, 2)),
        (ROIPool(3, 0.5), torchvision.ops.roi_pool(level, rois, 3, 0.5)),
    ]:
        found = layer(level.to(device), rois.to(device))
        torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=3e-5)
        assert found.is_contiguous()


def test_mismatched_input_is_refused(generator):
    maps, boxes, planes = sample(generator)
    with pytest.raises(ValueError, match="one plane for each box"):
        pool_pyramid(maps, boxes, planes[1:], SCALES, [2, 2], 2, False)
    with pytest.raises(ValueError, match="must agree"):
        pool_pyramid([maps[0], maps[1][:, :3]], boxes, planes, SCALES, [2, 2], 2, False)
