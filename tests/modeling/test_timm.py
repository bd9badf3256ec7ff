import pytest
import safetensors.torch
import timm
import torch
from commands import rows
from tiny import tiny_config

from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.backbone import build_backbone
from maskrcnn_benchmark.runs.train import start_run
from maskrcnn_benchmark.utils.files import resource_dir

MODELS = {
    "test_convnext": {},
    "test_efficientnet": {},
    "test_vit": {},
    "swin_tiny_patch4_window7_224": {"embed_dim": 12, "depths": (1, 1, 1, 1)},
}


def config(name, settings=None, base="e2e_mask_rcnn_R_18_FPN_1x"):
    options = [f"{key}={value}" for key, value in MODELS.get(name, {}).items()]
    own = {"MODEL.BACKBONE.CONV_BODY": f"timm/{name}", "MODEL.TIMM.OPTIONS": options}
    return tiny_config(base, own | {"OUTPUT_DIR": ""} | (settings or {}))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_timm_model_loads_its_weights_and_gives_a_pyramid(name, tmp_path):
    source = timm.create_model(name, **MODELS[name]).eval()
    safetensors.torch.save_file(source.state_dict(), tmp_path / "model.safetensors")
    parts = start_run(config(name, {"MODEL.WEIGHT": tmp_path / "model.safetensors"}))
    assert not [key for key in parts.checkpointer.report.fresh if ".body." in key]
    backbone = parts.model.backbone.eval()
    x = torch.randn(1, *source.pretrained_cfg["input_size"])
    wanted = source.forward_intermediates(x, 1, intermediates_only=True)[0]
    found = backbone.body(x)[2 if name == "test_vit" else 3]
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)

    levels = backbone.train()(torch.randn(2, 3, 64, 128))
    assert [level.shape[1:] for level in levels] == [(16, 16 >> n, 32 >> n) for n in range(5)]
    sum(level.sum() for level in levels).backward()
    assert all(p.grad is not None for p in backbone.parameters() if p.requires_grad)


@pytest.mark.slow
def test_retinanet_trains_on_a_timm_model_with_frozen_norms(shapes, tmp_path):
    settings = shapes | {"MODEL.TIMM.NORM": "FrozenBN", "OUTPUT_DIR": tmp_path}
    cfg = config("test_efficientnet", settings, "retinanet/retinanet_R-50-FPN_1x")
    model = train(cfg, 0, False)
    assert len(rows(tmp_path)) == 4
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules())


def test_bad_names_and_options_are_explained():
    with pytest.raises(InputError, match="no model 'convnext_tinny'.*convnext_tiny"):
        build_backbone(config("convnext_tinny"))
    with pytest.raises(InputError, match="no model 'resnet18.a1_in1'.*resnet18.a1_in1k"):
        build_backbone(config("resnet18.a1_in1"))
    with pytest.raises(InputError, match="colour.*MODEL.TIMM.OPTIONS"):
        build_backbone(config("test_convnext", {"MODEL.TIMM.OPTIONS": "colour=red"}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted(resource_dir("configs").glob("modern/*")), ids=lambda p: p.stem
)
def test_the_modern_recipes_take_steps(shapes, name):
    small = {
        "INPUT.CROP_SIZE": (64, 64),
        "SOLVER.MAX_ITER": 2,
        "DTYPE": "float32",
        "OUTPUT_DIR": "",
    }
    if "convnext" in name.stem:
        small["MODEL.BACKBONE.CONV_BODY"] = "timm/test_convnext"
    model = train(tiny_config(name, shapes | small), 0, False, True)
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


def test_without_a_pyramid_the_map_has_the_anchors_stride():
    backbone = build_backbone(config("test_convnext", base="e2e_faster_rcnn_R_50_C4_1x"))
    assert [level.shape[2:] for level in backbone(torch.zeros(1, 3, 64, 96))] == [(4, 6)]


def test_a_model_of_one_size_names_it():
    backbone = build_backbone(config("levit_128s"))
    with pytest.raises(InputError, match=r"fails on 96x64.*INPUT.FIXED_SIZE \[224,224\]"):
        backbone(torch.zeros(2, 3, 64, 96))
