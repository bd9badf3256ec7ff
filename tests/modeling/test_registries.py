"""Built-in components, made from the default config and called as users' code calls them."""

import pytest
import torch

from maskrcnn_benchmark.config import default_config
from maskrcnn_benchmark.modeling import registry
from maskrcnn_benchmark.structures.bounding_box import BoxList


def entries(*tables):
    pairs = [(table, name) for table in tables for name in getattr(registry, table)]
    params = [pytest.param(n, getattr(registry, t)[n], id=f"{t}-{n}") for t, n in pairs]
    return pytest.mark.parametrize("name, build", params)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@entries("BACKBONES")
def test_backbones(name, build):
    backbone = build(default_config())
    maps = backbone(torch.rand(2, 3, 224, 256))
    assert {level.shape[:2] for level in maps} == {(2, backbone.out_channels)}


@entries("RPN_HEADS")
def test_rpn_heads(name, build):
    logits, codes = build(default_config(), 64, 10)([torch.rand(2, 64, 24, 32)] * 3)
    assert [level.shape for level in logits] == [(2, 10, 24, 32)] * 3
    assert [level.shape for level in codes] == [(2, 40, 24, 32)] * 3


@entries(*(f"ROI_{head}_FEATURE_EXTRACTORS" for head in ("BOX", "MASK", "KEYPOINT")))
def test_feature_extractors(name, build):
    channels = 1024 if name == "ResNet50Conv5ROIFeatureExtractor" else 64
    extractor = build(default_config(), channels)
    boxes = BoxList([[1, 1, 10, 10], [5, 5, 8, 8], [2, 2, 3, 4]], (384, 512))
    output = extractor([torch.rand(2, channels, 32, 32)], [boxes, boxes])
    assert output.shape[:2] == (6, extractor.out_channels)


@entries("ROI_BOX_PREDICTOR")
def test_box_predictors(name, build):
    side = 1 if name == "FPNPredictor" else 8
    logits, codes = build(default_config(), 64)(torch.rand(2, 64, side, side))
    assert (logits.shape, codes.shape) == ((2, 81), (2, 324))


@entries("ROI_MASK_PREDICTOR", "ROI_KEYPOINT_PREDICTOR")
def test_mask_and_keypoint_predictors(name, build):
    classes, factor = {
        "MaskRCNNC4Predictor": (81, 2),
        "MaskRCNNConvsPredictor": (81, 2),
        "MaskRCNNConv1x1Predictor": (81, 1),
        "KeypointRCNNPredictor": (17, 4),
    }[name]
    logits = build(default_config(), 64)(torch.rand(2, 64, 8, 6))
    assert logits.shape == (2, classes, 8 * factor, 6 * factor)
