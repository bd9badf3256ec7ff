"""Users' models in every command: families, subclasses of the built-in ones, and plain modules."""

import ast
import itertools
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import CHECKOUT, branch, final
from noise_data import SMALL
from tiny import THIN, tiny_config, words
from torch import nn

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data import make_data_loader
from maskrcnn_benchmark.engine.evaluator import build_evaluator
from maskrcnn_benchmark.engine.inference import inference
from maskrcnn_benchmark.engine.tester import test as run_test
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.extend import BACKBONES, META_ARCHITECTURES
from maskrcnn_benchmark.modeling.backbone import build_backbone
from maskrcnn_benchmark.modeling.detector import build_detection_model, describe
from maskrcnn_benchmark.modeling.detector.generalized_rcnn import GeneralizedRCNN
from maskrcnn_benchmark.modeling.make_layers import make_conv3x3
from maskrcnn_benchmark.runs.recipe import plan_for_data
from maskrcnn_benchmark.runs.train import start_run
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.utils.checkpoint import DetectronCheckpointer
from maskrcnn_benchmark.utils.fast_path import has_fast_path
from maskrcnn_benchmark.utils.memory import keep_freed_pages

CPU = torch.device("cpu")
FCOS = CHECKOUT / "examples/fcos.yaml"
VIEWS = {"TEST.BBOX_AUG.ENABLED": True, "TEST.BBOX_AUG.H_FLIP": True, "TEST.BBOX_AUG.SCALES": (96,)}
IMAGE = np.random.default_rng(0).integers(256, size=(64, 80, 3), dtype=np.uint8)


def data_folder(shapes):
    return Path(shapes["DATASETS.TRAIN"][0]).parents[1]


@pytest.fixture
def own(monkeypatch):
    """Register a meta-architecture, and give a config that selects it."""

    def select(family, settings=None):
        monkeypatch.setitem(META_ARCHITECTURES, "Own", family)
        return tiny_config(settings={"MODEL.META_ARCHITECTURE": "Own"} | (settings or {}))

    return select


@pytest.mark.slow
def test_fcos_trains_resumes_reports_and_predicts_in_views(shapes, tmp_path, maskrcnn):
    settings = THIN | {"DTYPE": "float32", "SOLVER.CHECKPOINT_PERIOD": 2, "SOLVER.EVALUATIONS": 1}
    settings["MODEL.MASK_ON"] = False  # Without attached heads, views share their candidates.
    command = ["train", "--config-file", FCOS, "--data", data_folder(shapes), *words(settings)]
    code, text = maskrcnn(*command, "OUTPUT_DIR", tmp_path / "a")
    assert code == 0 and "MODEL.FCOS.NUM_CLASSES 5" in text and "Task: boxes\n" in text
    assert maskrcnn(*command, "OUTPUT_DIR", branch(tmp_path / "a", 2, tmp_path / "b"))[0] == 0
    whole, resumed = final(tmp_path / "a"), final(tmp_path / "b")
    torch.testing.assert_close(whole["model"], resumed["model"], rtol=0, atol=0)
    assert whole["model"]["classes.bias"].shape == (4,)
    assert maskrcnn("report", tmp_path / "a")[0] == 0
    assert "triangle" in (tmp_path / "a/report.html").read_text("utf-8")

    # Mirrored views of a mirrored image are the same views, so the detections are mirrored too.
    detector = Detector.load(tmp_path / "a", VIEWS | {"TEST.BBOX_AUG.SCALE_H_FLIP": True})
    found, mirrored = detector.predict([IMAGE, IMAGE[:, ::-1]], threshold=0)
    assert len(found) == 10 and detector.class_names == whole["class_names"]
    np.testing.assert_allclose(found.scores, mirrored.scores, atol=1e-4)
    np.testing.assert_allclose(found.boxes[0, 0::2], 80 - mirrored.boxes[0, 2::-2], atol=0.01)
    assert detector.predict(IMAGE, 0, features=True).features.shape == (10, 16)


def test_fcos_uses_public_names_alone():
    page = (CHECKOUT / "docs/api.md").read_text("utf-8")
    for node in ast.walk(ast.parse(FCOS.with_suffix(".py").read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("maskrcnn_benchmark."):
            (row,) = re.findall(rf"^\| `{node.module.partition('.')[2]}` \|.*", page, re.MULTILINE)
            assert [name.name for name in node.names if f"`{name.name}`" not in row] == []


@pytest.mark.slow
def test_a_familys_class_rows_are_kept_by_name(shapes, tmp_path):
    cfg = tiny_config(FCOS, shapes | {"MODEL.FCOS.NUM_CLASSES": 3})
    model = build_detection_model(cfg)
    model.class_names, model.class_ids = ["star", "moon"], [1, 2]
    model.classes.bias.data = torch.tensor([7.0, 8.0])
    DetectronCheckpointer(cfg, model, save_dir=tmp_path).save("start")
    more = {"MODEL.WEIGHT": tmp_path / "start.pth", "MODEL.FCOS.NUM_CLASSES": 5, "OUTPUT_DIR": ""}
    run = start_run(cfg := tiny_config(FCOS, shapes | more))
    run.feed(make_data_loader(cfg))
    assert run.model.classes.bias.tolist() == pytest.approx([math.log(1 / 99)] * 3 + [7.0])


@pytest.mark.slow
def test_a_second_round_is_of_the_same_family_or_refused(shapes, tmp_path, maskrcnn, monkeypatch):
    cfg = tiny_config(FCOS, shapes | {"MODEL.FCOS.NUM_CLASSES": 3})
    model = build_detection_model(cfg)
    model.class_names, model.class_ids = ["star", "moon"], [1, 2]
    DetectronCheckpointer(cfg, model, save_dir=tmp_path).save("start")
    start = ["MODEL.WEIGHT", tmp_path / "start.pth", "OUTPUT_DIR", tmp_path / "run"]
    as_rcnn = [*words(SMALL), *start, "MODEL.META_ARCHITECTURE", "GeneralizedRCNN"]

    def planned(*overrides):
        return plan_for_data(data_folder(shapes), None, overrides).cfg

    run = start_run(planned(*start, "IMPORTS", cfg.IMPORTS, "MODEL.MASK_ON", False))
    assert type(run.model) is type(model)
    assert run.checkpointer.report.fresh == ["classes.weight", "classes.bias"]

    code, said = maskrcnn(
        "train", "--data", data_folder(shapes), *as_rcnn, "MODEL.KEEP_CLASSES", True
    )
    assert code and "needs the whole detector" in said and "rpn.head" in said, said

    monkeypatch.delitem(META_ARCHITECTURES, "FCOS")
    with pytest.raises(InputError, match="family 'FCOS', which is not registered.*IMPORTS"):
        planned(*start)
    assert planned(*as_rcnn).MODEL.META_ARCHITECTURE == "GeneralizedRCNN"


class Plain(nn.Module):
    """Finds an object of the label 3 in the left half of any image."""

    def __init__(self, cfg):
        super().__init__()
        self.scores = nn.Parameter(torch.zeros(cfg.MODEL.RETINANET.NUM_CLASSES))

    def forward(self, images, targets=None):
        found = [BoxList([[0, 0, w / 2 - 1, h - 1]], (w, h)) for h, w in images.image_sizes]
        for boxes in found:
            boxes.add_field("scores", torch.tensor([0.9]))
            boxes.add_field("labels", torch.tensor([3]))
        return found


@pytest.mark.slow
def test_a_plain_module_keeps_its_labels_and_gets_views(own, tmp_path):
    cfg = own(Plain, {"MODEL.MASK_ON": False})
    DetectronCheckpointer(cfg, build_detection_model(cfg), save_dir=tmp_path).save("model")
    assert Detector.load(tmp_path).predict(IMAGE).class_names == ["class 3"]
    found = Detector.load(tmp_path, VIEWS).predict(IMAGE)
    np.testing.assert_allclose(sorted(found.boxes.tolist()), [[0, 0, 39, 63], [40, 0, 79, 63]])


@pytest.mark.slow
def test_data_sets_a_plain_modules_class_count(own, shapes):
    own(Plain)
    overrides = ["MODEL.META_ARCHITECTURE", "Own"]
    cfg = plan_for_data(data_folder(shapes), "e2e_faster_rcnn_R_50_FPN_1x", overrides).cfg
    assert len(build_detection_model(cfg).scores) == 5


@pytest.mark.slow
def test_a_subclass_keeps_the_fast_path_until_it_overrides(own):
    calls = []

    class Renamed(GeneralizedRCNN):
        def __init__(self, cfg):
            super().__init__(cfg)

        def helper(self):
            pass

    class Counting:
        def forward(self, images, targets=None):
            calls.append(images.tensors.shape[2])
            return super().forward(images, targets)

    class Mixed(Counting, Renamed):
        pass

    settings = VIEWS | {"MODEL.ROI_HEADS.PADDING": "keep"}
    assert build_detection_model(own(Renamed, settings)).has_fixed_shapes(CPU)
    model = build_detection_model(cfg := own(Mixed, settings))
    assert not model.has_fixed_shapes(CPU)
    found = Detector(cfg, model).predict(IMAGE, threshold=0)
    assert calls == [64, 64, 96] and found.masks.shape == (10, 64, 80)


@pytest.mark.slow
def test_a_checkpointers_own_save_is_called_and_an_empty_subclass_changes_nothing(shapes, tmp_path):
    saved = []

    class Empty(DetectronCheckpointer):
        pass

    class Noting(Empty):
        def save(self, name, **entries):
            saved.append((name, entries["iteration"]))

    for kind in Empty, Noting:
        settings = {"SOLVER.EVALUATIONS": 2, "SOLVER.CHECKPOINT_PERIOD": 2, "OUTPUT_DIR": ""}
        run = start_run(cfg := tiny_config(settings=shapes | settings))
        run.checkpointer = kind(cfg, run.model, save_dir=tmp_path / kind.__name__)
        (tmp_path / kind.__name__).mkdir()
        run.feed(make_data_loader(cfg))
        run.execute(build_evaluator(cfg, run.model, CPU, False))
    assert all((tmp_path / name / "model_best.pth").is_file() for name in ("Empty", "Noting"))
    assert saved == [("model_0000002", 2), ("model_0000004", 4), ("model_final", 4)]


@pytest.mark.slow
def test_layer_factories_follow_the_config_that_is_built(monkeypatch, tmp_path):
    def backbone(cfg):
        body = build_backbone(tiny_config(settings={"MODEL.GROUP_NORM.NUM_GROUPS": 2}))
        body.extra = make_conv3x3(64, 64, use_gn=True)
        return body

    monkeypatch.setitem(BACKBONES, "Own", backbone)
    cfg = tiny_config(settings={"MODEL.BACKBONE.CONV_BODY": "Own"})
    model = build_detection_model(cfg)
    DetectronCheckpointer(cfg, model, save_dir=tmp_path).save("model")
    assert model.backbone.extra[1].num_groups == 4
    assert Detector.load(tmp_path).model.backbone.extra[1].num_groups == 4
    assert make_conv3x3(64, 64, use_gn=True)[1].num_groups == 32


class Perfect(nn.Module):
    """Gives the truth of the images of `dataset`, in order."""

    def __init__(self, dataset):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))
        self.class_names, self.class_ids = dataset.classes.names, dataset.classes.ids
        self.truth = itertools.cycle([dataset.get_groundtruth(i) for i in range(len(dataset))])

    def forward(self, images):
        found = [next(self.truth).copy_with_fields("labels") for _ in images.image_sizes]
        for boxes in found:
            boxes.add_field("scores", torch.ones(len(boxes)))
        return found


def test_inference_follows_the_models_class_order(shapes, tmp_path):
    cfg = tiny_config(settings=shapes | {"MODEL.MASK_ON": False, "OUTPUT_DIR": ""})
    model = Perfect(make_data_loader(cfg, is_train=False)[0].dataset)
    content = json.loads(Path(shapes["DATASETS.TEST"][0]).read_text())
    content["categories"].reverse()
    (tmp_path / "val.json").write_text(json.dumps(content))
    (tmp_path / "val").symlink_to(data_folder(shapes) / "val")
    cfg.DATASETS.TEST = (str(tmp_path / "val.json"),)
    (loader,) = make_data_loader(cfg, is_train=False)
    assert loader.dataset.classes.names != model.class_names
    assert inference(model, loader, "val")[0].results["bbox"]["AP"] == pytest.approx(1)
    assert run_test(cfg, model, False)[0][0].results["bbox"]["AP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "tasks", "classes"),
    [
        ("e2e_mask_rcnn_R_50_FPN_1x", ("bbox", "segm"), 80),
        ("e2e_keypoint_rcnn_R_50_FPN_1x", ("bbox", "keypoints"), 1),
        ("retinanet/retinanet_R-50-FPN_1x", ("bbox",), 80),
        ("rpn_R_50_FPN_1x", ("box_proposal",), None),
        ("pretrain/cifar10_speedrun", ("classification",), 10),
    ],
)
def test_families_describe_themselves(name, tasks, classes):
    outputs = describe(cfg := load_config(name))
    assert (outputs.tasks, outputs.class_count(cfg)) == (tasks, classes)


@pytest.mark.slow
def test_loading_a_detector_leaves_the_allocator_alone(tmp_path):
    cfg = tiny_config()
    DetectronCheckpointer(cfg, build_detection_model(cfg), save_dir=tmp_path).save("model")
    keep_freed_pages.cache_clear()
    Detector.load(tmp_path).predict(IMAGE)
    assert keep_freed_pages.cache_info().misses == 0


def test_an_override_counts_whenever_it_is_made():
    class Own(DetectronCheckpointer):
        pass

    first, second = (Own(tiny_config(), nn.Module()) for _ in range(2))
    first.save = print
    assert (has_fast_path(first), has_fast_path(second)) == (False, True)
    Own.save = print
    assert not has_fast_path(second)


@pytest.mark.slow
@pytest.mark.parametrize("views", [{}, VIEWS])
def test_an_rcnns_own_candidates_are_used(own, views):
    class OneClass(GeneralizedRCNN):
        def candidates(self, images, features):
            found = super().candidates(images, features)
            return found.select(found.fields["labels"] == 3, None)[0]

    cfg = own(OneClass, views)
    assert set(Detector(cfg, build_detection_model(cfg)).predict(IMAGE, 0).labels) == {3}


@pytest.mark.slow
def test_views_follow_the_choice_of_antialiasing():
    spreads = []
    for smoothly in (True, False):
        settings = {"TEST.BBOX_AUG.ENABLED": True, "INPUT.ANTIALIAS": smoothly}
        model = build_detection_model(cfg := tiny_config(settings=settings))
        model.backbone.register_forward_pre_hook(lambda _, x: spreads.append(x[0].std()))
        Detector(cfg, model).predict(np.tile(IMAGE, (4, 4, 1)))
    assert spreads[1] > 1.5 * spreads[0]


@pytest.mark.parametrize("body", ["R-18-FPN", "R-18-FPN-RETINANET"])
def test_a_pyramid_states_its_strides(body):
    backbone = build_backbone(tiny_config(settings={"MODEL.BACKBONE.CONV_BODY": body}))
    assert (
        tuple(128 // x.shape[3] for x in backbone(torch.zeros(1, 3, 128, 128))) == backbone.strides
    )
