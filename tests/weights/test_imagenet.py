import huggingface_hub
import pytest
import timm
import torch

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.structures.image_list import to_image_list
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer
from maskrcnn_benchmark.weights.sources import read_source

NAME = "resnet18.a1_in1k"


@pytest.fixture(scope="module")
def cfg():
    overrides = ["MODEL.DEVICE", "cpu", "MODEL.BACKBONE.CONV_BODY", "R-18-FPN"]
    cfg = load_config("e2e_faster_rcnn_R_50_FPN_1x", overrides)
    assert cfg.INPUT.TO_BGR255 and cfg.MODEL.RESNETS.STRIDE_IN_1X1
    return cfg


@pytest.fixture(scope="module")
def loaded(cfg):
    checkpointer = DetectronCheckpointer(cfg, build_detection_model(cfg))
    checkpointer.load(f"hf://timm/{NAME}")
    return checkpointer


@torch.no_grad()
def stages(model, cfg, rgb):
    """The ResNet's outputs, for an image prepared as the config says."""
    mean, std = (torch.tensor(cfg.INPUT[key]).view(3, 1, 1) for key in ("PIXEL_MEAN", "PIXEL_STD"))
    images = to_image_list([(rgb.flip(0) * 255 - mean) / std])
    return list(model.eval().backbone.body(model.input_adapter(images)))


@pytest.fixture
def rgb():
    return torch.rand(3, 64, 96, generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
def test_the_features_are_those_of_timm(cfg, loaded, rgb):
    theirs = timm.create_model(NAME, pretrained=True, features_only=True).eval()
    mean, std = (torch.tensor(theirs.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    with torch.no_grad():
        expected = theirs(((rgb - mean) / std)[None])[1:]
    torch.testing.assert_close(stages(loaded.model, cfg, rgb), expected, rtol=1e-4, atol=1e-4)
    assert loaded.report.skipped == ["fc.bias", "fc.weight"]


@pytest.mark.slow
def test_a_checkpoint_passes_the_conventions_on(cfg, loaded, rgb, tmp_path):
    DetectronCheckpointer(cfg, loaded.model, save_dir=tmp_path).save("model")
    model = build_detection_model(cfg)
    DetectronCheckpointer(cfg, model, save_dir=tmp_path).load()
    expected = stages(loaded.model, cfg, rgb)
    torch.testing.assert_close(stages(model, cfg, rgb), expected, rtol=0, atol=0)


def test_a_failed_download_names_cause_and_remedy(monkeypatch):
    def offline(*_):
        raise ConnectionError("The network is down.")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(InputError, match=rf"hf://timm/{NAME}: The network is down.*MODEL\.WEIGHT"):
        read_source(f"hf://timm/{NAME}", None)
