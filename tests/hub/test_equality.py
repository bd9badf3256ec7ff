"""On the same weights and batch, a Hub detector computes what transformers does."""

import re
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from small_hub import MODELS, NAMES, SIDE, open_small

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.export.checking import textured
from maskrcnn_benchmark.modeling.hub.attention import _dot_product_attention
from maskrcnn_benchmark.structures.bounding_box import Pixels, boxlist_type
from maskrcnn_benchmark.structures.image_list import to_image_list
from maskrcnn_benchmark.structures.segmentation_mask import SegmentationMask
from maskrcnn_benchmark.weights.trained import Trained

pytestmark = pytest.mark.slow


def batch(counts, sizes, seed):
    """Images, our targets, and transformers' labels."""
    rng, images, targets, labels = np.random.default_rng(seed), [], [], []
    for count, (width, height) in zip(counts, sizes):
        images.append(torch.from_numpy(rng.normal(size=(3, height, width))).float())
        start = torch.from_numpy(rng.uniform(0, 0.5, (count, 2))).float()
        sides = torch.from_numpy(rng.uniform(0.1, 0.5, (count, 2))).float()
        corners = torch.cat([start, start + sides], 1) * torch.tensor([width, height] * 2)
        classes = torch.from_numpy(rng.integers(len(NAMES), size=count))
        masks = torch.zeros(count, height, width, dtype=torch.uint8)
        for mask, (x1, y1, x2, y2) in zip(masks, corners.long().tolist()):
            mask[y1:y2, x1:x2] = torch.ones(y2 - y1, x2 - x1).tril()
        targets.append(boxlist_type(Pixels.CONTINUOUS)(corners, (width, height)))
        targets[-1].add_field("labels", classes + 1)
        targets[-1].add_field("masks", SegmentationMask(masks, (width, height), "mask"))
        boxes = torch.cat([start + sides / 2, sides], 1)
        labels.append({"class_labels": classes, "boxes": boxes, "masks": masks.float()})
    return to_image_list(images), targets, labels


@contextmanager
def in_float64():
    """In float32, rounding alone moves a few activations across the kink of a ReLU."""
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def compare(name, folder, counts, seed=0):
    ours, theirs = (
        m.double().train() for m in (Trained(folder).build(), open_small(name, folder)[0])
    )
    sizes = [(128, 96), (96, 112)] if name.startswith("detr") else [(SIDE, SIDE)] * 2
    images, targets, labels = batch(counts, sizes, seed)
    mask = to_image_list([torch.ones(1, h, w) for w, h in sizes]).tensors[:, 0].long()
    images.tensors = images.tensors.double()
    labels = [one | {"boxes": one["boxes"].double()} for one in labels]
    with in_float64():
        torch.manual_seed(seed)
        loss = sum(ours(images, targets).values())
        torch.manual_seed(seed)
        with patch.object(torch.Tensor, "float", torch.Tensor.double):
            wanted = theirs(images.tensors, mask, labels=labels).loss
    torch.testing.assert_close(loss, wanted.to(loss), rtol=1e-5, atol=0)
    loss.backward()
    wanted.backward()
    own = dict(ours.network.named_parameters())
    assert own.keys() == dict(theirs.named_parameters()).keys()
    # D-FINE's bins are constants, but lose that mark in `from_pretrained`.
    theirs_own = [
        (k, p) for k, p in theirs.named_parameters() if not k.endswith((".up", "reg_scale"))
    ]
    trained = {k: p.grad for k, p in theirs_own if p.numel()}
    largest = max(g.abs().max() for g in trained.values() if g is not None)
    for key, gradient in trained.items():
        pair = [torch.zeros_like(own[key]) if g is None else g for g in (own[key].grad, gradient)]
        allowed = 1e-4 * pair[1].abs().max() + 1e-6 * largest
        assert (pair[0] - pair[1]).abs().max() <= allowed, key


@pytest.mark.parametrize("counts", [(3, 2), (0, 4), (15, 1), (15, 2)], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_losses_and_gradients(small, name, counts):
    compare(name, small(name), counts, sum(counts))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {"auxiliary_loss": False}) for name in ("rt_detr", "lw_detr", "rf_detr_seg")),
        ("d_fine", {"num_denoising": 0, "max_num_bins": 16, "reg_scale": 8.0}),
        ("d_fine", {"tie_word_embeddings": False}),
        ("deimv2", {"use_dense_one_to_one": False, "mal_alpha": 0.5}),
        ("rt_detr_v2", {"use_focal_loss": False, "weight_loss_bbox": 3.0}),
    ],
)
def test_other_configs(small, name, changes):
    compare(name, small(name, **changes), (2, 3))


@pytest.mark.parametrize("name", MODELS)
def test_a_batch_without_objects_teaches_the_background(small, name):
    if name != "rf_detr_seg":  # transformers' loss of this one is an empty tensor.
        compare(name, small(name), (0, 0))
    images, targets, _ = batch((0, 0), [(SIDE, SIDE)] * 2, 0)
    losses = Trained(small(name)).build().train()(images, targets)
    assert losses.pop("loss_class") > 0
    assert not any(loss for key, loss in losses.items() if key != "loss_distillation")


@pytest.mark.parametrize("name", MODELS)
def test_detections(small, name):
    theirs, processor = open_small(name, small(name))
    image = textured(SIDE, 128 if name.startswith("detr") else SIDE)
    found = Detector.load(small(name)).predict(image, threshold=0, features=True)
    with torch.no_grad():
        output = theirs(**processor(image, return_tensors="pt"))
    (wanted,) = processor.post_process_object_detection(output, 0, [image.shape[:2]])
    order = wanted["scores"].argsort(descending=True, stable=True)
    np.testing.assert_allclose(found.scores, wanted["scores"][order], atol=1e-5)
    assert found.class_names == [NAMES[label] for label in wanted["labels"][order]]
    inside = wanted["boxes"][order].numpy().clip(0, image.shape[1::-1] * 2)
    np.testing.assert_allclose(found.boxes, inside, atol=1e-2)
    assert found.features.shape == (len(found), 32)
    if name == "rf_detr_seg":
        (wanted,) = processor.post_process_instance_segmentation(
            output, 0, target_sizes=[image.shape[:2]], return_binary_maps=True
        )
        masks = found.masks[found.masks.any((1, 2))]
        assert len(masks) and (masks != wanted["segmentation"].numpy()).mean() < 1e-4


@pytest.mark.parametrize("name", ["rt_detr", "d_fine", "deimv2", "lw_detr", "rf_detr"])
def test_bfloat16_does_not_move_the_anchors(small, name):
    model = Trained(small(name)).build().eval()
    owner = model.network.model
    method = "gen_encoder_output_proposals" if model.kind.is_square else "generate_anchors"
    grids, make = [], getattr(owner, method)
    setattr(owner, method, lambda *a, **k: grids.append(make(*a, **k)) or grids[-1])
    images = batch((0,), [(SIDE, SIDE)], 0)[0]
    with torch.no_grad():
        model(images)
        with torch.autocast("cpu", torch.bfloat16):
            model(images)
    exact, mixed = (grid[0 if method == "generate_anchors" else 1] for grid in grids)
    assert mixed.dtype == torch.float32 and torch.equal(mixed, exact)


@pytest.mark.parametrize("name", ["rt_detr", "d_fine", "rf_detr"])
def test_the_cpus_deformable_kernel_gives_transformers_gradients(small, name):
    """The comparisons above are in float64, which the kernel leaves to its twin."""
    models = Trained(small(name)).build().network, open_small(name, small(name))[0]
    pixels = batch((0, 0), [(SIDE, SIDE)] * 2, 0)[0].tensors
    results = []
    for model in models:
        torch.manual_seed(0)
        states = model.train()(pixels).last_hidden_state
        (offsets,) = (
            p for k, p in model.named_parameters() if re.search(r"\.2\..*offsets.bias", k)
        )
        results.append([states, *torch.autograd.grad(states[..., 0].sum(), offsets)])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("channels", [16, 32])
@pytest.mark.parametrize("has_mask", [False, True])
def test_a_cpus_attention_in_bfloat16_is_near_that_in_float32(channels, has_mask):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 2, 9, channels).bfloat16().requires_grad_() for _ in range(3)]
    options = {"attn_mask": torch.full((9, 9), -torch.inf).triu(1) if has_mask else None}
    options |= {"dropout_p": 0.0, "scale": 0.3, "is_causal": False}
    with torch.autocast("cpu", torch.bfloat16):
        found = _dot_product_attention(*inputs, **options)
    wanted = torch.nn.functional.scaled_dot_product_attention(
        *(x.float() for x in inputs), **options
    )
    results = [[y.float(), *torch.autograd.grad(y.square().sum(), inputs)] for y in (found, wanted)]
    for ours, theirs in zip(*results):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_d_fines_integral_is_exact_in_bfloat16(small):
    integral = Trained(small("d_fine")).build().network.model.decoder.integral
    logits, bins = torch.randn(2, 5, 4 * 33), torch.linspace(-4, 4, 33)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = integral(logits, bins)
    assert torch.equal(mixed, integral(logits, bins))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", ["detr", "lw_detr", "rf_detr", "rt_detr", "d_fine", "deimv2"])
def test_a_gpu_gives_the_losses_of_the_cpu(small, name):
    """Dropout and denoising are off, since the devices draw other random numbers."""
    denoises = name in ("rt_detr", "d_fine", "deimv2")
    options = ("dropout=0.0", "num_denoising=0") if denoises else ("dropout=0.0",)
    model = Trained(small(name), overrides=["MODEL.HUB.OPTIONS", options]).build().train()
    images, targets, _ = batch((3, 0), [(SIDE, SIDE)] * 2, 0)
    wanted = model(images, targets)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = model.cuda()(images.to("cuda"), [target.to("cuda") for target in targets])
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=0, check_device=False)
