"""Which runs get a cap on the gradient's norm without asking for one."""

import json

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file
from tiny import tiny_config

from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.solver.optimizers import gradient_limit, make_optimizer
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer

pytestmark = pytest.mark.slow


def resnet(file, least_variance):
    """Write the thin model's body as an ImageNet ResNet."""
    body = build_detection_model(tiny_config()).backbone.body.state_dict()
    state = {key.removeprefix("stem."): tensor.contiguous() for key, tensor in body.items()}
    state["bn1.running_var"][0] = least_variance
    save_file(state, file)
    return str(file)


def started(weights, folder="", **solver):
    """The cap of a run that starts from `weights` or resumes in `folder`, and its checkpointer."""
    cfg = tiny_config(settings={"MODEL.WEIGHT": weights, "SOLVER": solver})
    model = build_detection_model(cfg)
    checkpointer = DetectronCheckpointer(cfg, model, make_optimizer(cfg, model), save_dir=folder)
    checkpointer.load(weights)
    return gradient_limit(cfg, model), checkpointer


@pytest.mark.parametrize(
    ("variance", "given", "limit"), [(1e-44, -1, 5), (1e-44, 0, 0), (1e-44, 2, 2), (1e-16, -1, 0)]
)
def test_a_local_file_with_dead_channels_is_clipped(tmp_path, variance, given, limit):
    weights = resnet(tmp_path / "any.safetensors", variance)
    assert started(weights, CLIP_GRAD_NORM=given)[0] == limit


def test_timms_weights_are_clipped_whoever_publishes_them(tmp_path, monkeypatch):
    resnet(tmp_path / "model.safetensors", 1)
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": {}}))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file, **__: tmp_path / file)
    assert started("hf://mirror/resnet")[0] == 5


def test_a_run_keeps_its_cap_and_does_not_hand_it_on(tmp_path):
    started(resnet(tmp_path / "a.safetensors", 0), tmp_path)[1].save("model")
    assert started("moved.safetensors", tmp_path)[0] == 5
    assert started(str(tmp_path / "model.pth"))[0] == 0


@pytest.mark.parametrize(("name", "limit"), [("hf://timm/resnet18.a1_in1k", 5), ("copy.pth", 0)])
def test_a_checkpoint_that_does_not_say_resumes_as_it_was_trained(tmp_path, name, limit):
    started(resnet(tmp_path / "a.safetensors", 0), tmp_path)[1].save("model")
    checkpoint = torch.load(tmp_path / "model.pth")
    del checkpoint["needs_clipping"]
    checkpoint["format_version"] = 1
    checkpoint["config"]["MODEL.WEIGHT"] = name
    torch.save(checkpoint, tmp_path / "model.pth")
    assert started(name, tmp_path)[0] == limit
