"""`mlperf/retinanet` against torchvision's RetinaNet, built as the benchmark's reference is."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision import models
from torchvision.models.detection.backbone_utils import _resnet_fpn_extractor
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.loading.views import augmentation
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.image_list import to_image_list
from maskrcnn_benchmark.weights.importers.torchvision import import_detector
from maskrcnn_benchmark.weights.matching import load_tensors

SIDE, CLASSES = 160, 264  # The strides are 8, 16, 32, 53 and 80.
BOXES = [[[8, 12, 70, 90], [3, 5, 157, 150], [100, 110, 109, 131]], [[30, 41, 150, 139]], []]
LABELS = [[0, 263, 17], [100], []]


@pytest.fixture(scope="module")
def cfg():
    return load_config("mlperf/retinanet", ["MODEL.DEVICE", "cpu"])


@pytest.fixture(scope="module")
def images():
    """Seed 0 gives two boxes an IoU within 1e-7 of the NMS threshold, which rounding decides."""
    coarse = torch.rand(len(BOXES), 3, 16, 16, generator=torch.Generator().manual_seed(1))
    return list(nn.functional.interpolate(coarse, (SIDE, SIDE)))


@pytest.fixture(scope="module")
@torch.no_grad()
def peer(images):
    """Random weights, with outputs scaled to a trained model's range."""
    torch.manual_seed(0)
    body = models.resnext50_32x4d(norm_layer=FrozenBatchNorm2d)
    for name, norm in body.named_modules():
        if isinstance(norm, FrozenBatchNorm2d):
            norm.weight.uniform_(0.2, 0.5 if name.endswith("bn3") else 1.5)
            norm.running_var.uniform_(0.5, 1.5)
            norm.bias.normal_(0, 0.1)
    backbone = _resnet_fpn_extractor(body, 3, [2, 3, 4], LastLevelP6P7(256, 256))
    model = models.detection.RetinaNet(backbone, CLASSES, fixed_size=(SIDE, SIDE)).eval()
    outputs = model.head(list(backbone(model.transform(images[:1])[0].tensors).values()))
    model.head.classification_head.cls_logits.weight *= 1 / outputs["cls_logits"].std()
    model.head.regression_head.bbox_reg.weight *= 0.3 / outputs["bbox_regression"].std()
    return model


@pytest.fixture(scope="module")
def model(cfg, peer):
    model = build_detection_model(cfg)
    report = load_tensors(model, import_detector(peer.state_dict())["model"], "The peer")
    assert not report.fresh + report.skipped
    return model


def batch(cfg, images):
    mean, std = (
        torch.tensor(v)[:, None, None] for v in (cfg.INPUT.PIXEL_MEAN, cfg.INPUT.PIXEL_STD)
    )
    return to_image_list([(i - mean) / std for i in images], cfg.DATALOADER.SIZE_DIVISIBILITY)


@pytest.mark.slow
def test_the_anchors_at_full_size(cfg, model, peer):
    pixels = batch(cfg, [torch.zeros(3, *cfg.INPUT.FIXED_SIZE)]).tensors
    assert pixels.shape[2:] == (800, 800)
    maps = [torch.empty(1, 1, cells, cells) for cells in (100, 50, 25, 13, 7)]
    (expected,) = peer.anchor_generator(ImageList(pixels, [(800, 800)]), maps)
    assert len(expected) == 120_087
    assert torch.equal(torch.cat(model.rpn.anchor_generator(maps, (800, 800))), expected)


@pytest.mark.slow
def test_losses_and_gradients(cfg, model, peer, images):
    truths, targets = [], []
    for boxes, labels in zip(BOXES, LABELS):
        boxes, labels = torch.tensor(boxes).float().view(-1, 4), torch.tensor(labels).long()
        truths.append({"boxes": boxes, "labels": labels})
        targets.append(BoxList(boxes, (SIDE, SIDE)))
        targets[-1].add_field("labels", labels + 1)
    expected, found = peer.train()(images, truths), model.train()(batch(cfg, images), targets)
    assert_close(found["loss_retina_cls"], expected["classification"], rtol=1e-4, atol=0)
    assert_close(found["loss_retina_reg"], expected["bbox_regression"], rtol=1e-4, atol=0)

    sum(expected.values()).backward()
    sum(found.values()).backward()
    wanted = {name: p.grad for name, p in peer.named_parameters() if p.requires_grad}
    wanted = import_detector(wanted)["model"]
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert gradients.keys() == wanted.keys()
    for name, gradient in gradients.items():
        assert (gradient - wanted[name]).norm() < 1e-3 * wanted[name].norm(), name


@pytest.mark.slow
@torch.no_grad()
def test_detections(cfg, model, peer, images):
    (expected,), (found,) = peer.eval()(images[:1]), model.eval()(batch(cfg, images[:1]))
    assert len(found) == len(expected["boxes"]) == 300
    # Scores may tie within rounding, so detections are paired by box and label.
    other_class = expected["labels"][:, None] + 1 != found.get_field("labels")
    order = (torch.cdist(expected["boxes"], found.bbox, p=1) + other_class).argmin(1)
    assert len(order.unique()) == len(found)
    found = found[order]
    assert_close(found.get_field("labels"), expected["labels"] + 1)
    assert_close(found.bbox, expected["boxes"], atol=0.01, rtol=0)
    assert_close(found.get_field("scores"), expected["scores"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [(1024, 683), (333, 500), (1600, 1600), (2448, 3264)])
@pytest.mark.parametrize("is_train", [False, True])
def test_images_are_stretched_as_in_the_reference(cfg, size, is_train):
    rng = np.random.default_rng(2)
    image = rng.integers(0, 256, (size[1], size[0], 3), np.uint8)
    view, found = augmentation(cfg, is_train).draw(size, rng), np.zeros((800, 800, 3), np.uint8)
    view.render(image, found)
    source = torch.from_numpy(image).permute(2, 0, 1)[None].float()
    source = source.flip(3) if view.flips[0] else source
    expected = nn.functional.interpolate(source, (800, 800), mode="bilinear", align_corners=False)
    assert (torch.from_numpy(found).permute(2, 0, 1) - expected[0]).abs().max() < 1
