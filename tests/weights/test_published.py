"""`maskrcnn models`, and its records against the sources that need no network."""

import json
import re

import pytest
from commands import CHECKOUT, python

from maskrcnn_benchmark.config.paths_catalog import ModelCatalog
from maskrcnn_benchmark.weights.importers import torchvision
from maskrcnn_benchmark.weights.published import MODELS

NAMES = [model.name for model in MODELS]


def listed(prefix):
    return {m.name.removeprefix(prefix): m for m in MODELS if m.name.startswith(prefix)}


def test_no_name_is_listed_twice():
    assert len(set(NAMES)) == len(NAMES)


@pytest.mark.slow
def test_torchvisions_models_have_the_scores_of_its_metadata():
    models = listed("torchvision://")
    assert set(models) == set(torchvision.NAMES)
    for name, model in models.items():
        scores = torchvision.published(name).meta["_metrics"]["COCO-val2017"]
        expected = [scores.get(key) for key in ("box_map", "mask_map", "kp_map")]
        assert [model.box_ap, model.mask_ap, model.keypoint_ap] == expected


def test_timms_backbones_have_the_licences_that_it_states():
    timm = pytest.importorskip("timm")
    licences = {name: model.licence.lower() for name, model in listed("hf://timm/").items()}
    assert licences
    assert licences == {name: timm.get_pretrained_cfg(name).license for name in licences}


def test_the_whole_catalog_is_listed():
    assert set(listed("catalog://")) == {
        *(f"ImageNetPretrained/{name}" for name in ModelCatalog.C2_IMAGENET_MODELS),
        *(f"Caffe2Detectron/COCO/{name}" for name in ModelCatalog.C2_DETECTRON_MODELS),
    }


def test_every_name_in_a_shipped_config_is_listed():
    text = "\n".join(file.read_text() for file in (CHECKOUT / "configs").rglob("*.yaml"))
    named = set(re.findall(r"WEIGHT: \"?((?!http)\w+://[^\s\"]+)", text))
    assert "hf://timm/resnet18.a1_in1k" in named
    assert named <= set(NAMES)


def test_a_narrow_terminal_gets_whole_names_in_aligned_columns(maskrcnn, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    code, text = maskrcnn("models")
    header, *lines = text.splitlines()
    assert code == 0
    assert [line.split()[0] for line in lines] == NAMES
    assert [line[header.index("licence") :] for line in lines] == [m.licence for m in MODELS]


def test_a_score_stands_under_its_heading_and_an_unknown_one_is_blank(maskrcnn):
    assert maskrcnn("models", "seg-medium")[1].splitlines() == [
        "name                              task   box AP  mask AP  keypoint AP  licence",
        "hf://Roboflow/rf-detr-seg-medium  masks             45.3               Apache-2.0",
    ]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("D-FINE-nano", ["hf://ustc-community/dfine-nano-coco"]),
        ("RT-DETRv2-r18", ["hf://PekingU/rtdetr_v2_r18vd"]),
        ("person", [name for name in NAMES if "keypoint" in name]),
        ("non-commercial", [name for name in NAMES if "DEIMv2" in name]),
    ],
)
def test_a_word_finds_names_tasks_and_licences(maskrcnn, word, expected):
    models = json.loads(maskrcnn("models", word, "--json")[1])
    assert [model["name"] for model in models] == expected


def test_json_has_numbers_and_nulls(maskrcnn):
    assert json.loads(maskrcnn("models", "--json", "maskrcnn_resnet50_fpn_v2")[1]) == [
        {
            "name": "torchvision://maskrcnn_resnet50_fpn_v2",
            "task": "masks",
            "licence": "BSD-3-Clause",
            "box_ap": 47.4,
            "mask_ap": 41.8,
            "keypoint_ap": None,
        }
    ]


def test_a_word_that_finds_nothing_is_an_error(maskrcnn):
    code, text = maskrcnn("models", "yolo")
    assert code == 2
    assert text.startswith("error: No known model has 'yolo'")


@pytest.mark.slow
def test_the_command_imports_nothing_heavy():
    script = (
        "import sys; from maskrcnn_benchmark.cli import main; main(['models']); "
        "print({'torch', 'numpy', 'transformers', 'huggingface_hub'} & set(sys.modules))"
    )
    assert python("-c", script).splitlines()[-1] == "set()"
