"""Names on the Hub, and folders that other releases of transformers wrote."""

import json
import shutil
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import errors
from small_hub import MODELS, save_small

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.export.checking import textured
from maskrcnn_benchmark.weights.storage import read_checkpoint, write_safetensors
from maskrcnn_benchmark.weights.trained import Trained


def edited(folder, place, file, **values):
    """A copy of a model's folder, with other values in one of its JSON files."""
    path = shutil.copytree(folder, place / "copy") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    return path.parent


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "revision"), [("", None), ("@v1", "v1"), ("@refs%2Fpr%2F3", "refs/pr/3")]
)
def test_every_file_is_of_the_revision_that_is_named(small, monkeypatch, suffix, revision):
    download = Mock(side_effect=lambda repository, file, **options: small("detr") / file)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    Trained(f"hf://me/model{suffix}").build()
    asked = [(call.args[0], call.kwargs.get("revision")) for call in download.call_args_list]
    assert asked == [("me/model", revision)] * 3


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "gated.*hf auth login"),
        (errors.RepositoryNotFoundError, "no such model, or it is private.*hf auth login"),
        (errors.RevisionNotFoundError, "no such revision"),
        (errors.HfHubHTTPError, "Client Error. The reason."),
    ],
)
def test_a_refusal_of_the_hub_keeps_its_cause(monkeypatch, kind, message):
    error = kind("401 Client Error.\n\nThe reason.", response=Mock(headers={}))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=error))
    with pytest.raises(InputError, match=message):
        Trained("hf://me/model@v1")


@pytest.mark.slow
def test_a_backbone_that_an_older_config_only_names_needs_no_network(small, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    older = {"backbone": "resnet18", "backbone_config": None, "use_timm_backbone": True}
    older |= {"use_pretrained_backbone": True, "backbone_kwargs": {"in_chans": 3}}
    older["backbone_kwargs"]["out_indices"] = [3]
    folders = small("detr_timm"), edited(small("detr_timm"), tmp_path, "config.json", **older)
    new, old = (Detector.load(folder).predict(textured(96, 96), 0) for folder in folders)
    assert old.to_coco() == new.to_coco() != []


@pytest.mark.slow
@pytest.mark.parametrize(
    "values",
    [
        {"image_mean": [0.5, 0.5]},
        {"image_mean": "grey"},
        {"image_mean": [0.5, float("nan"), 0.5]},
        {"image_std": [0, 0, 0]},
        {"rescale_factor": 0},
        {"rescale_factor": "small"},
        {"resample": "cubic"},
        {"size": {"height": -5, "width": 96}},
        {"size": {"shortest_edge": "wide", "longest_edge": 160}},
        {"size": {"sides": 96}},
        {"do_pad": True, "pad_size": {"shortest_edge": 96}},
    ],
    ids=str,
)
def test_an_odd_preprocessor_is_named(small, tmp_path, values):
    folder = edited(small("detr"), tmp_path, "preprocessor_config.json", **values)
    with pytest.raises(InputError, match="preprocessor_config.json of .* cannot be used"):
        Trained(folder)


@pytest.mark.slow
def test_layers_that_another_release_named_otherwise_name_that_release(small, tmp_path):
    file = Detector.load(small("detr")).export(tmp_path / "model.safetensors")
    checkpoint = read_checkpoint(file)
    assert checkpoint["releases"] == {"transformers": transformers.__version__}
    checkpoint["releases"] = {"transformers": "5.1.0"}
    write_safetensors(file, checkpoint)
    torch.testing.assert_close(Trained(file).build().state_dict(), checkpoint["model"])

    tensors = checkpoint["model"].items()
    checkpoint["model"] = {key.replace(".decoder.", ".reader."): value for key, value in tensors}
    write_safetensors(file, checkpoint)
    with pytest.raises(InputError, match=r"saved with transformers 5\.1\.0.*transformers==5\.1\.0"):
        Trained(file).build()


@pytest.mark.slow
def test_a_light_deimv2_accepts_only_sizes_that_it_can_run(tmp_path):
    light = {"encoder_type": "lite", "feat_strides": [16], "encoder_in_channels": [24]}
    light |= {"decoder_in_channels": [32, 32], "num_feature_levels": 2}
    light["backbone_config"] = MODELS["deimv2"][2]["backbone_config"] | {"out_indices": [3]}
    folder = save_small("deimv2", tmp_path, **light)
    with pytest.raises(InputError, match="multiples of 32"):
        Detector.load(folder, {"INPUT.FIXED_SIZE": (112, 112)})
    assert len(Detector.load(folder, {"INPUT.FIXED_SIZE": (128, 96)}).predict(textured(96, 96), 0))
