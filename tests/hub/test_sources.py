"""Reading models in transformers' format, their classes, and what is refused."""

import json
import math
import re
import shutil
import sys

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from commands import CHECKOUT, final
from safetensors.torch import load_file, save_file
from small_hub import NAMES, SIDE, open_small

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.preparation.shapes import CLASS_NAMES, write_shapes
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.export.checking import textured
from maskrcnn_benchmark.modeling.hub import kinds
from maskrcnn_benchmark.solver import make_optimizer
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.weights.trained import Trained

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_shapes(folder := tmp_path_factory.mktemp("shapes"), 6, 4, SIDE)
    return folder


@pytest.fixture
def changed(small, tmp_path):
    """A copy of a small model, with other values in one of its JSON files."""

    def change(name, file="config.json", **values):
        path = shutil.copytree(small(name), tmp_path / "copy") / file
        path.write_text(json.dumps(json.loads(path.read_text()) | values))
        return path.parent

    return change


def test_real_detr_finds_what_transformers_finds(shared):
    from PIL import Image

    name, file = "facebook/detr-resnet-50", min(shared("data/coco/val2017").glob("*.jpg"))
    found = Detector.load(f"hf://{name}", {"INPUT.MIN_SIZE_TEST": 320}).predict(file, 0.9)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    image, size = Image.open(file), {"shortest_edge": 320, "longest_edge": 1333}
    model = transformers.DetrForObjectDetection.from_pretrained(name, use_kernels=False)
    with torch.no_grad():
        output = model(**processor(image, size=size, return_tensors="pt"))
    (wanted,) = processor.post_process_object_detection(output, 0.9, [image.size[::-1]])
    ours, theirs = found.boxes[:, 0].argsort(), wanted["boxes"][:, 0].argsort()
    assert [one["category_id"] for one in found.to_coco()] == (found.labels - 1).tolist() != []
    assert (found.labels[ours] - 1).tolist() == wanted["labels"][theirs].tolist()
    np.testing.assert_allclose(found.boxes[ours], wanted["boxes"][theirs].clip(0), atol=1)


@pytest.mark.parametrize("name", ["detr", "rt_detr", "d_fine", "rf_detr_seg"])
def test_rows_are_kept_by_name_and_new_ones_start_at_the_prior(
    maskrcnn, small, data, tmp_path, name
):
    words = ["MODEL.WEIGHT", small(name), "SOLVER.MAX_ITER", 1, "SOLVER.BASE_LR", 0]
    assert maskrcnn("train", "--data", data, "--skip-test", *words, "OUTPUT_DIR", tmp_path)[0] == 0
    old, new, checked = open_small(name, small(name))[0].state_dict(), final(tmp_path)["model"], 0
    for key, before in old.items():
        if not any(part in key for part in ("class_embed", "score_head", "classifier")):
            continue
        after, checked = new[f"network.{key}"], checked + 1
        for shared in ("circle", "square"):
            assert torch.equal(after[CLASS_NAMES.index(shared)], before[NAMES.index(shared)]), key
        if len(after) == 5:
            assert torch.equal(after[-1], before[-1])
        if key.endswith("bias"):
            odds = after[2:4] - (after[-1] if name == "detr" else 0)
            torch.testing.assert_close(odds, torch.full((2,), -math.log(99)))
    assert checked >= {"detr": 2, "rf_detr_seg": 6}.get(name, 9)


def test_a_shared_box_head_is_not_lost(small):
    folder = small("deimv2", share_bbox_head=True)
    saved = {
        key: v for key, v in load_file(folder / "model.safetensors").items() if "bbox_e" in key
    }
    for head in Trained(folder).build().network.model.decoder.bbox_embed:
        for key, tensor in saved.items():
            assert torch.equal(head.get_parameter(key[key.index("layers") :]), tensor)


def test_classes_are_matched_by_name(maskrcnn, small, data, tmp_path):
    folder = small("rt_detr", names=("Square", "N/A", "N/A", "circle"))
    code, said = maskrcnn(
        "test", folder, "--data", data, "--output", tmp_path, "MODEL.HUB.DETECTIONS_PER_IMG", 48
    )
    assert code == 0 and "classes (triangle; star) that are not among the model's" in said, said
    found = json.loads((tmp_path / "inference/val/bbox.json").read_text())
    assert {one["category_id"] for one in found} == {1, 2}
    model = Classes(("motorbike", "pottedplant", "Cat", "cat"), (0, 1, 2, 3))
    spelled = model.spelled_as(Classes(("cat", "potted plant", "motorcycle"), (1, 2, 3)))
    assert spelled.names == ("motorcycle", "potted plant", "Cat", "cat")


def test_the_rates_of_a_vit_fall_with_depth(small):
    model = Trained(small("rf_detr")).build()
    groups = make_optimizer(load_config("finetune/rf_detr"), model).param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    body = model.network.model.backbone.backbone
    parts = (
        body.embeddings,
        *body.encoder.layer,
        model.network.model.decoder,
        model.network.class_embed,
    )
    wanted = [5.88e-5 * 0.8**3, 5.88e-5 * 0.8**2, 5.88e-5 * 0.8, 7e-5, 1e-4]
    assert [rates[next(part.parameters())] for part in parts] == pytest.approx(wanted)


def test_padded_images_give_boxes_in_their_own_pixels(changed, small):
    padding = {"do_pad": True, "pad_size": {"height": SIDE, "width": SIDE}}
    size = {"max_height": SIDE, "max_width": SIDE}
    padded = Detector.load(changed("rt_detr", "preprocessor_config.json", size=size, **padding))
    image = textured(SIDE, SIDE) * (np.arange(SIDE) < 64)[:, None, None].astype(np.uint8)
    found, whole = padded.predict(image[:64], 0), Detector.load(small("rt_detr")).predict(image, 0)
    np.testing.assert_allclose(found.boxes, whole.boxes.clip(0, [SIDE, 64] * 2), atol=1e-3)


def test_a_padding_detr_exports(maskrcnn, changed, tmp_path):
    size, pad = {"max_height": 128, "max_width": 128}, {"height": 128, "width": 128}
    folder = changed("detr", "preprocessor_config.json", size=size, pad_size=pad)
    code, said = maskrcnn("export", folder, "--output", tmp_path / "model.onnx")
    assert code == 0, said


@pytest.mark.parametrize(
    "values", [{"do_resize": False}, {"size": {"max_height": 96, "max_width": 192}}]
)
def test_sizes_that_would_be_misread_are_refused(changed, values):
    with pytest.raises(InputError, match="sizes images in a way"):
        Trained(changed("detr", "preprocessor_config.json", **values))


def test_ids_that_coco_never_used_have_no_name(small):
    names = ["N/A", "person", *map(str, range(2, 68)), "window", *map(str, range(69, 91))]
    assert Detector.load(small("detr", names=tuple(names))).class_names[67:69] == ["67", "N/A 68"]


def test_no_code_or_kernel_is_fetched(changed, monkeypatch):
    code = {"auto_map": {"AutoModelForObjectDetection": "own.Model"}}
    folder = changed("rt_detr", **code, _attn_implementation="someone/kernel")
    (folder / "own.py").write_text("raise SystemExit")
    asked = []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, on, *rest: asked.append(on)
    )
    assert Trained(folder).build().config._attn_implementation == "sdpa"
    assert asked == [False]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "resnet", "architectures": ["ResNetModel"]}, "is no detector"),
        ({"architectures": ["DetrModel"]}, "is no detector"),
        ({"model_type": "yolos", "architectures": ["YolosForObjectDetection"]}, "type yolos"),
        ({"architectures": ["DetrForSegmentation"]}, "DetrForSegmentation of the type detr"),
        ({"decoder_layers": 4}, "do not fit its config.json"),
        ({"decoder_layers": 2}, "do not fit its config.json"),
        ({"num_queries": "many"}, "num_queries"),
    ],
)
def test_other_models_are_refused(maskrcnn, changed, data, tmp_path, values, message):
    code, said = maskrcnn(
        "predict", changed("detr", **values), data / "val", "--output", tmp_path / "o"
    )
    assert code == 2 and message in said, said


def test_missing_tensors_are_refused(changed):
    file = changed("d_fine") / "model.safetensors"
    save_file({key: v for key, v in load_file(file).items() if "class_embed" not in key}, file)
    with pytest.raises(InputError, match="do not fit"):
        Trained(file.parent)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["MODEL.KEYPOINT_ON", True], "There are no keypoints"),
        (["INPUT.FIXED_SIZE", (100, 96)], "multiples of 32"),
        (["INPUT.MIN_SIZE_TRAIN", (320,)], "Set that key in place of INPUT.MIN_SIZE_TRAIN"),
        (["MODEL.HUB.PAD_TO", (64,)], "a width and a height"),
        (["MODEL.HUB.OPTIONS", ("d_model=33",)], "cannot build"),
        (["MODEL.HUB.OPTIONS", ("num_query=5",)], "num_queries"),
        (["--config-file", "e2e_faster_rcnn_R_50_FPN_1x"], "brings its own architecture"),
    ],
)
def test_settings_that_cannot_apply_are_refused(maskrcnn, small, data, tmp_path, words, message):
    start = ["MODEL.WEIGHT", small("rt_detr"), "OUTPUT_DIR", tmp_path, "SOLVER.MAX_ITER", 1]
    code, said = maskrcnn("train", "--data", data, *words, *start)
    assert code == 2 and message in said, said


def test_more_objects_than_queries_are_mentioned(maskrcnn, small, data, tmp_path):
    words = ["MODEL.WEIGHT", small("rt_detr"), "MODEL.HUB.OPTIONS", ("num_queries=2",)]
    code, said = maskrcnn(
        "train", "--data", data, *words, "SOLVER.MAX_ITER", 2, "OUTPUT_DIR", tmp_path
    )
    assert code == 0 and "finds at most 2 in each" in said, said


def test_a_missing_or_old_extra_and_no_network(small, monkeypatch):
    folder = small("detr")
    monkeypatch.setattr(kinds, "version", lambda name: "5.21.0")
    bound = re.search(r'"transformers>=([\d.]+)', (CHECKOUT / "pyproject.toml").read_text())[1]
    with pytest.raises(InputError, match=rf"transformers {bound} or later, but 5.21.0"):
        Trained(folder)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"pip install .\.\[transformers\]"):
        Trained(folder)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="Check the name and the network"):
        Trained("hf://nobody/nothing")
