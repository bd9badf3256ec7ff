"""No limit cuts a result in silence: a crowded image is looked at again, or it is marked."""

import json

import numpy as np
import pytest
import torch
from layout_writers import draw, write
from tiny import THIN, tiny_config, words

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.config.settings import Request
from maskrcnn_benchmark.data.catalog import build_dataset
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.scoring import score, scoring_options
from maskrcnn_benchmark.export.checking import textured
from maskrcnn_benchmark.modeling import suppression
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.modeling.detector.limits import Limits
from maskrcnn_benchmark.predicting.crowds import RetryWithHigherLimits
from maskrcnn_benchmark.predicting.prediction import Prediction
from maskrcnn_benchmark.runs.recipe import plan_for_data
from maskrcnn_benchmark.structures.bounding_box import ContinuousBoxList
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.fields import cut_score_of
from maskrcnn_benchmark.structures.image_list import ImageBatch, InputFormat, to_image_list
from maskrcnn_benchmark.weights.migrations import implied_settings

ALL = ("candidates", "detections", "scoring")
RECIPE = "finetune/mask_rcnn_R_18_FPN_cpu"
DETECTIONS = "MODEL.ROI_HEADS.DETECTIONS_PER_IMG"


def counter(limits, looks, side=2.0, score=0.9):
    """A model that finds as many objects as its image's pixels say, if its limits let it."""

    def predict(images):
        looks.append(len(images.image_sizes))
        factors, results = suppression._factors, []
        for objects in images.pixels.flatten(1).sum(1).tolist():
            count = min(objects, limits.detections * factors.detections)
            count = min(count, limits.candidates * factors.candidates // 3)
            found = ContinuousBoxList(torch.tensor([0, 0, side, side]).repeat(count, 1), (99, 99))
            found.add_field("scores", torch.linspace(score, score - 0.2, count))
            found.add_field("labels", torch.ones(count, dtype=torch.long))
            results.append(found)
        return results

    return RetryWithHigherLimits(predict, limits)


def images_of(*counts):
    pixels = (torch.arange(4096) < torch.tensor(counts)[:, None]).byte().view(-1, 64, 64, 1)
    sizes = [(64, 64)] * len(counts)
    return ImageBatch(pixels, torch.tensor(sizes), sizes, InputFormat(False, (0,), (1,)))


def test_only_crowded_images_are_looked_at_again_until_nothing_is_cut():
    looks = []
    results = counter(Limits(100, 300, growing=ALL), looks)(images_of(20, 140, 1400, 0))
    assert list(map(len, results)) == [20, 140, 1400, 0]
    assert not any(map(cut_score_of, results)) and looks == [4, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("limits", "count", "cut_score"),
    [
        (Limits(100, 1000), 100, 0.7),
        (Limits(5000, 90, growing=("detections",)), 30, 1),
        (Limits(5000, 90, growing=("candidates",)), 256, 0),
        (Limits(50, 90, growing=("candidates",)), 50, 0.7),
        (Limits(260, 9000, queries=300), 256, 1),
        (Limits(2, 1000, growing=ALL), 128, 0.7),
    ],
)
def test_a_limit_that_cannot_grow_marks_the_result(limits, count, cut_score):
    (found,) = counter(limits, [])(images_of(256))
    assert len(found) == count and cut_score_of(found) == pytest.approx(cut_score)


def test_the_boxes_of_an_untrained_model_raise_no_limit():
    looks = []
    counter(Limits(100, 300, growing=ALL), looks, side=60, score=0.6)(images_of(4000))
    assert looks == [1]


def test_a_prediction_is_cut_only_at_thresholds_that_the_missing_objects_could_pass():
    (found,) = counter(Limits(100, 1000), [])(images_of(256))
    prediction = Prediction(np.zeros((99, 99, 3), np.uint8), found, Classes(("a",), (1,)))
    assert prediction.is_cut and prediction[:0].is_cut and prediction.filter(None, 0.5).is_cut
    assert not prediction.filter(None, 0.8).is_cut


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("e2e_mask_rcnn_R_18_FPN_1x", [f"MODEL.RPN.{n}_NMS_TOP_N_TEST" for n in ("PRE", "POST")]),
        ("retinanet/retinanet_R-50-FPN_1x", ["MODEL.RETINANET.PRE_NMS_TOP_N"]),
    ],
)
def test_raised_limits_give_what_higher_keys_give(name, keys):
    keys = [*keys, "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST", DETECTIONS, "TEST.DETECTIONS_PER_IMG"]
    models = []
    for limit in (6, 24):
        torch.manual_seed(0)
        settings = dict.fromkeys(keys, limit) | {"MODEL.RETINANET.INFERENCE_TH": 0.0}
        models.append(build_detection_model(tiny_config(name, settings)).eval())
    images = to_image_list([torch.randn(3, 64, 96)], 32)
    with torch.no_grad():
        (few,), (wanted,) = (model(images) for model in models)
        with suppression.raising_limits(4, 4):
            (found,) = models[0](images)
    assert len(few) < len(found) and torch.equal(found.bbox, wanted.bbox)


def test_recipes_grow_but_not_other_projects_configs_or_what_the_user_set(tmp_path):
    def growing(*arguments):
        return load_config(*arguments).TEST.GROWING_LIMITS

    assert growing(RECIPE) == growing("quickstart") == ALL
    assert growing("e2e_mask_rcnn_R_50_FPN_1x") == ("scoring",)
    assert growing(RECIPE, [DETECTIONS, 500]) == ("candidates", "scoring")
    assert growing(RECIPE, ["TEST.MAX_DETECTIONS", 100]) == ("candidates", "detections")
    write(
        tmp_path / "mine.yaml", f"_BASE_: {RECIPE}\nMODEL: {{ROI_HEADS: {{DETECTIONS_PER_IMG: 9}}}}"
    )
    assert growing(tmp_path / "mine.yaml") == ("candidates", "scoring")
    write(tmp_path / "stored.yaml", load_config(RECIPE).dump())
    assert growing(tmp_path / "stored.yaml") == ALL


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"DATASETS.TRAIN": ["/data/cells/train"]}, ALL),
        ({"DATASETS.TRAIN": ["/data/cells/train"], DETECTIONS: 5}, ("scoring",)),
        ({"DATASETS.TRAIN": ["coco_2017_train"]}, ("scoring",)),
    ],
)
def test_stored_runs_on_own_data_grow_too(settings, wanted):
    stored = flatten(load_config(None)) | settings
    del stored["TEST.GROWING_LIMITS"]
    growing = implied_settings(stored)["TEST.GROWING_LIMITS"]
    assert growing == wanted


def test_a_stored_hub_run_marks_what_its_limit_cuts():
    stored = flatten(load_config("finetune/lw_detr"))
    stored |= {"DATASETS.TRAIN": ["/data/cells/train"], "MODEL.HUB.DETECTIONS_PER_IMG": 100}
    del stored["TEST.GROWING_LIMITS"]
    limits = Limits.of(Request(stored=stored | implied_settings(stored)).settings.cfg)
    (found,) = counter(Limits(100, 9000), []).predict(images := images_of(256))
    (marked,) = RetryWithHigherLimits(lambda _: [found], limits)(images)
    assert len(marked) == 100 and cut_score_of(marked) == pytest.approx(0.7)


def grid_of(count):
    return "".join(
        f"0 {(n % 15 + 0.5) / 15} {(n // 15 + 0.5) / 10} .05 .08\n" for n in range(count)
    )


@pytest.fixture
def crowded(tmp_path):
    """20 objects in each training image, and 150 in the one to validate on."""
    for split, count in (("train", 20), ("val", 150)):
        draw(tmp_path / f"data/{split}/images", [f"{split}.png"])
        write(tmp_path / f"data/{split}/labels/{split}.txt", grid_of(count))
    return tmp_path / "data"


@pytest.mark.slow
def test_limits_come_from_all_splits(crowded, tmp_path):
    cfg = plan_for_data(crowded, None, ["MODEL.WEIGHT", "", "OUTPUT_DIR", str(tmp_path / "a")]).cfg
    assert min(cfg.MODEL.ROI_HEADS.DETECTIONS_PER_IMG, cfg.TEST.MAX_DETECTIONS) >= 150
    assert cfg.TEST.GROWING_LIMITS == ALL


@pytest.mark.slow
def test_a_crowd_leaves_a_hub_detector_all_its_queries(crowded, tmp_path):
    pytest.importorskip("transformers")
    from small_hub import save_small

    weights = save_small("lw_detr", tmp_path / "start", num_queries=300)
    settings = ["MODEL.WEIGHT", str(weights), "OUTPUT_DIR", str(tmp_path / "a")]
    cfg = plan_for_data(crowded, None, [*settings, "INPUT.TILE_SCALE", 0]).cfg
    assert cfg.MODEL.HUB.DETECTIONS_PER_IMG == 0 and cfg.TEST.MAX_DETECTIONS >= 150


@pytest.mark.parametrize(("given", "recall"), [((), 1), (("TEST.MAX_DETECTIONS", 100), 100 / 150)])
def test_scoring_counts_what_the_truth_holds(crowded, given, recall):
    cfg = load_config(None, ["DATASETS.TEST", (str(crowded / "val"),), *given])
    dataset = build_dataset(cfg, cfg.DATASETS.TEST[0], False)
    found = Detections(dataset.table.boxes, np.linspace(1, 0.5, 150), np.ones(150, np.int64))
    metrics = score(dataset, [found], ["bbox"], **scoring_options(cfg)).metrics
    assert metrics["bbox"]["AP"] == pytest.approx(recall, abs=0.01)
    cfg.DATASETS.TEST = ("coco_2017_val",)
    assert not scoring_options(cfg)["may_count_all"]


@pytest.mark.slow
def test_cut_images_are_named_by_the_run_its_report_and_its_detector(crowded, tmp_path, maskrcnn):
    settings = {key: value for key, value in THIN.items() if "NUM_CLASSES" not in key}
    settings |= {"SOLVER.MAX_ITER": 1, DETECTIONS: 3, "OUTPUT_DIR": (run := tmp_path / "run")}
    code, said = maskrcnn("train", "--data", crowded, *words(settings))
    assert code == 0 and "1 of 1 images fill a limit" in said, said
    (name,) = json.loads((run / "inference/val/cut_images.json").read_text())
    assert name.endswith("val.png")
    assert f"may be too low: {name}" in (run / "report.html").read_text("utf-8")
    assert Detector.load(run).predict(textured(64, 64), 0).is_cut
    fixed = Detector.load(run, {"MODEL.RPN.POST_NMS_TOP_N_TEST": 7}).limits
    assert fixed.growing == ("scoring",) and fixed.candidates == 7
