import re

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision import models

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.modeling.roi_heads.mask_head.inference import Masker
from maskrcnn_benchmark.structures.image_list import to_image_list
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer
from maskrcnn_benchmark.weights.importers.torchvision import NAMES, import_detector

pytestmark = pytest.mark.slow

HEIGHT, WIDTH, PROPOSALS, DETECTIONS = 120, 150, 40, 8
SPREADS = {"cls_score": 2, "cls_logits": 1, "bbox_pred": 0.4, "bbox_reg": 0.3, "fcn_logits": 2}


def seeded(name, image):
    """torchvision's model with random weights, its outputs scaled to a trained model's range."""
    options = {"min_size": HEIGHT, "max_size": WIDTH, "weights": None, "weights_backbone": None}
    if "retinanet" not in name:
        options |= {"rpn_post_nms_top_n_test": PROPOSALS, "box_detections_per_img": DETECTIONS}
    model = models.get_model(name, **options).eval()

    def spread(layer, inputs, output):
        factor = wanted.pop(layer) / output.std() if layer in wanted else 1
        layer.weight *= factor
        layer.bias *= factor
        return output * factor

    wanted = {}
    for path, layer in model.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.uniform_(0.2, 0.5 if path.endswith("bn3") else 1.5)
            layer.running_var.uniform_(0.5, 1.5)
            layer.running_mean.normal_(0, 0.1)
            layer.bias.normal_(0, 0.1)
        elif isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            nn.init.kaiming_uniform_(layer.weight)
            if layer.bias is not None:
                layer.bias.normal_(0, 0.1)
            for end, value in SPREADS.items():
                if path.endswith(end):
                    wanted[layer] = value
                    layer.register_forward_hook(spread)
    model([image])
    return model


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_detections_are_those_of_torchvision(name, tmp_path):
    torch.manual_seed(0)
    image = nn.functional.interpolate(torch.rand(1, 3, 12, 15), (HEIGHT, WIDTH))[0]
    peer = seeded(name, image)
    (expected,) = peer([image])
    torch.save(peer.state_dict(), file := tmp_path / "peer.pth")

    cfg = load_config(f"torchvision/{name}")
    cfg.MODEL.RPN.FPN_POST_NMS_TOP_N_TEST = PROPOSALS
    cfg.MODEL.ROI_HEADS.DETECTIONS_PER_IMG = DETECTIONS
    model = build_detection_model(cfg).eval()
    loader = DetectronCheckpointer(cfg, model)
    loader.load(file)
    file.unlink()
    assert not loader.report.fresh + loader.report.skipped
    assert model.class_names[0] == "person"
    mean, std = (
        torch.tensor(v)[:, None, None] for v in (cfg.INPUT.PIXEL_MEAN, cfg.INPUT.PIXEL_STD)
    )
    (found,) = model(to_image_list([(image - mean) / std], cfg.DATALOADER.SIZE_DIVISIBILITY))

    assert len(found) == len(expected["boxes"]) >= DETECTIONS
    assert 0.1 < expected["scores"].median() < 0.999
    # Scores may tie within rounding, so detections are paired by box and label.
    distance = torch.cdist(expected["boxes"], found.bbox, p=1)
    order = (distance + (expected["labels"][:, None] != found.get_field("labels"))).argmin(1)
    assert len(order.unique()) == len(found)
    found = found[order]
    assert_close(found.get_field("labels"), expected["labels"])
    assert_close(found.bbox, expected["boxes"], atol=0.1, rtol=0)
    assert_close(found.get_field("scores"), expected["scores"], atol=1e-3, rtol=0)
    if cfg.MODEL.MASK_ON:
        (masks,) = Masker()([found.get_field("mask")], [found])
        sure = (expected["masks"] - 0.5).abs() > 1e-3
        assert masks.any()
        assert torch.equal(masks[sure], (expected["masks"] > 0.5)[sure])
    if cfg.MODEL.KEYPOINT_ON:
        points = found.get_field("keypoints")
        assert_close(points.keypoints, expected["keypoints"], atol=0.1, rtol=0)
        assert_close(points.get_field("logits"), expected["keypoints_scores"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith("_v2")])
def test_the_older_layout_of_the_published_files_gives_the_same_keys(name):
    with torch.device("meta"):
        peer = models.get_model(name, weights=None, weights_backbone=None)
    new, old = peer.state_dict(), {}
    for key, value in new.items():
        key = re.sub(r"(_blocks\.\d|_head\.conv\.\d)\.0", r"\1", key)
        key = re.sub(r"(?<=_head\.conv\.)\d", lambda m: str(2 * int(m[0])), key)
        key = re.sub(r"mask_head\.(\d)\.0", lambda m: f"mask_head.mask_fcn{int(m[1]) + 1}", key)
        old[key.replace("rpn.head.conv.0.0", "rpn.head.conv")] = value
    assert list(old) != list(new)
    assert not peer.load_state_dict(old).missing_keys
    assert list(import_detector(old, name)["model"]) == list(import_detector(new)["model"])
