"""The shortcuts of the training step give what the plain computation gives."""

import math

import pytest
import torch
from tiny import tiny_config
from torch import nn

from maskrcnn_benchmark.modeling import registry
from maskrcnn_benchmark.modeling.backbone import build_backbone
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.modeling.poolers import make_pooler
from maskrcnn_benchmark.modeling.roi_heads.mask_head.mask_head import MaskPredictor
from maskrcnn_benchmark.modeling.rpn.rpn import RPNHead
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.image_list import to_image_list
from maskrcnn_benchmark.structures.segmentation_mask import SegmentationMask

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]
SIZES = [(96, 64), (70, 90)]
FPN = "e2e_mask_rcnn_R_18_FPN_1x"
XCONV = {"MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR": "FPNXconv1fcFeatureExtractor"}


def head_norms(kind):
    return {f"MODEL.{part}.NORM": kind for part in ("FPN", "ROI_BOX_HEAD", "ROI_MASK_HEAD")}


MODELS = {
    "fpn": (FPN, {}),
    "c4": ("e2e_mask_rcnn_R_50_C4_1x", {"MODEL.RPN.POST_NMS_TOP_N_TEST": 10}),
    "gn": (FPN, head_norms("GN")),
    "bn": (FPN, head_norms("BN") | XCONV),
    "agnostic": (FPN, {"MODEL.CLS_AGNOSTIC_BBOX_REG": True, "MODEL.BOX_CONVENTION": "inclusive"}),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU)])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


def build(kind="fpn", settings=None):
    name, own = MODELS[kind]
    torch.manual_seed(0)
    return build_detection_model(tiny_config(name, own | (settings or {})))


def make_batch(counts, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    images, targets = [], []
    for size, count in zip(SIZES, counts, strict=True):
        images.append(torch.randn(3, *size[::-1], generator=generator))
        start = 25 * torch.rand(count, 2, generator=generator)
        boxes = torch.cat([start, start + 20 + 15 * torch.rand(count, 2, generator=generator)], 1)
        triangles = boxes[:, None, [0, 1, 2, 1, 2, 3]].tolist()
        targets.append(BoxList(boxes, size))
        targets[-1].add_field("labels", torch.randint(1, 5, (count,), generator=generator))
        targets[-1].add_field("masks", SegmentationMask(triangles, size, "poly"))
    return to_image_list(images, 32).to(device), [target.to(device) for target in targets]


def step(model, counts=(3, 1), device="cpu", dtype=None):
    """The losses, and the gradient of each parameter that trains."""
    model.to(device).train().zero_grad()
    torch.manual_seed(1)
    with torch.autocast(device, dtype, enabled=dtype is not None):
        losses = model(*make_batch(counts, device))
    sum(losses.values()).backward()
    return losses, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def not_finite(*groups):
    return [k for group in groups for k, v in group.items() if v is None or not v.isfinite().all()]


def assert_same_step(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("counts", [(3, 1), (0, 2)])
@pytest.mark.parametrize("kind", MODELS)
def test_padding_changes_neither_losses_nor_gradients(kind, counts, device):
    few_proposals = {"MODEL.RPN.FPN_POST_NMS_TOP_N_TRAIN": 12, "MODEL.RPN.POST_NMS_TOP_N_TRAIN": 8}
    padded, compact = (
        build(kind, few_proposals | {"MODEL.ROI_HEADS.PADDING": way}) for way in ("keep", "drop")
    )
    assert padded.has_fixed_shapes(torch.device(device)) == (kind != "bn")
    assert not compact.has_fixed_shapes(torch.device(device))
    assert_same_step(step(padded, counts, device), step(compact, counts, device))
    assert_same_step(padded.state_dict(), compact.state_dict())


@pytest.mark.slow
def test_positives_without_a_mask_slot_are_counted():
    model = build(
        "fpn", {"MODEL.ROI_HEADS.PADDING": "keep", "MODEL.ROI_MASK_HEAD.SLOTS_PER_IMAGE": 1}
    )
    step(model, (4, 4))
    assert model.roi_heads.mask.dropped == 2 * (4 - 1)


@pytest.mark.parametrize(
    ("counts", "wanted"), [((4, 4), [2, 2]), ((4, 1), [3, 1]), ((0, 2), [0, 2])]
)
@pytest.mark.parametrize("padding", ["keep", "drop"])
def test_masks_are_learned_from_a_sample_that_the_batch_shares(padding, counts, wanted):
    settings = {"MODEL.ROI_HEADS.PADDING": padding, "MODEL.ROI_MASK_HEAD.BATCH_SIZE_PER_IMAGE": 2}
    model = build("fpn", settings | {"MODEL.ROI_HEADS.FG_IOU_THRESHOLD": 0.95})
    seen = []
    pooler = model.roi_heads.mask.feature_extractor.pooler
    pooler.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    step(model, counts)
    (rois,) = seen
    assert rois.images[rois.valid].bincount(minlength=2).tolist() == wanted
    assert len(rois.valid) <= 4 and model.roi_heads.mask.dropped == 0


@pytest.mark.slow
@pytest.mark.parametrize("padding", ["keep", "drop"])
@pytest.mark.parametrize("kind", MODELS)
def test_a_batch_without_objects_reaches_every_parameter(kind, padding, device):
    model = build(kind, {"MODEL.ROI_HEADS.PADDING": padding})
    losses, gradients = step(model, (0, 0), device)
    assert not_finite(losses, gradients, model.state_dict()) == []
    assert losses["loss_mask"] == losses["loss_box_reg"] == losses["loss_rpn_box_reg"] == 0
    assert losses["loss_classifier"] > 0 and losses["loss_objectness"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_images_without_detections_keep_their_fields(kind, device):
    model = build(kind, {"MODEL.ROI_HEADS.SCORE_THRESH": 1.0}).to(device).eval()
    found = model(make_batch((0, 0), device)[0])
    assert [(boxes.size, len(boxes)) for boxes in found] == [(size, 0) for size in SIZES]
    assert all({"scores", "labels", "mask"} <= set(boxes.fields()) for boxes in found)


class DenseHead(RPNHead):
    """A subclass is evaluated at every anchor."""


@pytest.mark.slow
@pytest.mark.parametrize("convs", [1, 2, 3])
@pytest.mark.parametrize("kind", ["fpn", "c4"])
def test_the_sparse_rpn_loss_equals_the_dense_one(kind, convs, device):
    settings = {"MODEL.RPN.NUM_CONVS": convs, "MODEL.RPN.STRADDLE_THRESH": -1}
    model = build(kind, settings | {"MODEL.RPN_ONLY": True, "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 256})
    for parameter in model.rpn.head.parameters():
        nn.init.normal_(parameter, std=0.1)
    sparse = step(model, device=device)
    model.rpn.head.__class__ = DenseHead
    assert_same_step(sparse, step(model, device=device))


@pytest.mark.parametrize("count", [0, 5])
@pytest.mark.parametrize("hidden", [None, 6])
def test_mask_logits_of_one_class_equal_those_of_all(hidden, count, device):
    torch.manual_seed(0)
    predictor = MaskPredictor(4, hidden, 3).to(device)
    for parameter in predictor.parameters():
        nn.init.normal_(parameter)
    x = torch.randn(count, 4, 3, 5, device=device, requires_grad=True)
    labels = torch.randint(3, (count,), device=device)
    got, want = predictor.of_classes(x, labels), predictor(x)[torch.arange(count), labels]
    inputs, upstream = [x, *predictor.parameters()], torch.randn_like(want)
    assert_same_step(*((y, torch.autograd.grad(y, inputs, upstream)) for y in (got, want)))


class OwnExtractor(nn.Module):
    def __init__(self, cfg, channels, section):
        super().__init__()
        self.pooler, self.out_channels, self.seen = make_pooler(cfg, section), channels, []

    def forward(self, x, proposals):
        self.seen.append(proposals)
        return self.pooler(x, proposals)


class OwnMaskPredictor(nn.Conv2d):
    def __init__(self, cfg, channels):
        super().__init__(channels, cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES, 1)
        self.side = cfg.MODEL.ROI_MASK_HEAD.RESOLUTION

    def forward(self, x):
        x = x.view(-1).view(x.shape)  # Code for the original relies on contiguous tensors.
        return nn.functional.interpolate(super().forward(x), self.side)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["box", "mask"])
def test_a_users_extractor_gets_boxlists_without_padding(head, monkeypatch):
    section = f"ROI_{head.upper()}_HEAD"
    extractors = getattr(registry, f"ROI_{head.upper()}_FEATURE_EXTRACTORS")
    monkeypatch.setitem(extractors, "Own", lambda *args: OwnExtractor(*args, section))
    model = build(
        "fpn", {f"MODEL.{section}.FEATURE_EXTRACTOR": "Own", "MODEL.ROI_HEADS.PADDING": "keep"}
    )
    assert not model.has_fixed_shapes(torch.device("cpu"))
    assert not_finite(*step(model, (2, 0))) == []
    model.eval()(make_batch((0, 0))[0])
    training, testing = model.roi_heads[head].feature_extractor.seen
    for proposals in (training, testing):
        assert type(proposals) is list and all(isinstance(p, BoxList) for p in proposals)
        assert [p.size for p in proposals] == SIZES
    labels = [p.get_field("labels") for p in training]
    assert labels[0].count_nonzero() >= 2 and not labels[1].any()
    assert head == "box" or torch.cat(labels).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fpn", "c4"])
def test_a_users_predictor_gets_contiguous_maps(kind, monkeypatch):
    monkeypatch.setitem(registry.ROI_MASK_PREDICTOR, "Own", OwnMaskPredictor)
    model = build(kind, {"MODEL.ROI_MASK_HEAD.PREDICTOR": "Own", "MODEL.ROI_HEADS.PADDING": "keep"})
    assert not_finite(*step(model)) == []
    found = model.eval()(make_batch((0, 0))[0])
    assert [len(boxes.get_field("mask")) == len(boxes) > 0 for boxes in found] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["fpn", "gn", "c4"])
def test_half_precision_keeps_losses_and_boxes_in_float32(kind, dtype, device):
    model = build(kind)
    exact, _ = step(model, device=device)
    losses, gradients = step(model, device=device, dtype=dtype)
    assert not_finite(losses, gradients) == []
    assert {loss.dtype for loss in losses.values()} == {torch.float32}
    for name in ("loss_objectness", "loss_rpn_box_reg"):  # the others' RoIs depend on rounding
        assert math.isclose(losses[name].item(), exact[name].item(), rel_tol=0.02)
    with torch.no_grad(), torch.autocast(device, dtype):
        for boxes in model.eval()(make_batch((0, 0), device)[0]):
            outputs = {"boxes": boxes.bbox} | {k: boxes.get_field(k) for k in ("scores", "mask")}
            assert len(boxes) and not_finite(outputs) == []
            assert {value.dtype for value in outputs.values()} == {torch.float32}


@pytest.mark.parametrize(
    ("kind", "strides"),
    [
        ("C4", [16]),
        ("C5", [32]),
        ("FPN", [4, 8, 16, 32, 64]),
        ("FPN-RETINANET", [8, 16, 32, 64, 128]),
    ],
)
@pytest.mark.parametrize("depth", [18, 34, 50, 101, 152])
def test_every_depth_builds_and_runs(depth, kind, strides):
    backbone = build_backbone(tiny_config(FPN, {"MODEL.BACKBONE.CONV_BODY": f"R-{depth}-{kind}"}))
    with torch.no_grad():
        shapes = [level.shape for level in backbone(torch.zeros(1, 3, 128, 128))]
    assert shapes == [(1, backbone.out_channels, 128 // s, 128 // s) for s in strides]
    if kind != "C4":
        names = [n for n, m in backbone.body.named_modules() if isinstance(m, nn.Conv2d)]
        assert sum("downsample" not in name for name in names) == depth - 1
