"""Images are mirrored only where their labels stay right."""

import json

import numpy as np
import pytest
import torch
from layout_writers import HEIGHT, WIDTH, draw, find_splits, write
from PIL import Image
from tiny import THIN, tiny_config, words

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.catalog import build_datasets
from maskrcnn_benchmark.data.checks.overview import check_data
from maskrcnn_benchmark.data.formats.coco import read_coco
from maskrcnn_benchmark.data.formats.entries import read_entry
from maskrcnn_benchmark.data.loading.build import evaluation_loaders, training_loader
from maskrcnn_benchmark.data.transforms.transforms import TRANSFORMS
from maskrcnn_benchmark.engine.evaluator import build_evaluator
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import build_detection_model, name_classes
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.keypoint import PersonKeypoints
from maskrcnn_benchmark.structures.sides import sided_classes, swap_by_names

HORIZONTAL, VERTICAL = "INPUT.HORIZONTAL_FLIP_PROB_TRAIN", "INPUT.VERTICAL_FLIP_PROB_TRAIN"
BOX = [10, 5, 40, 40]
FACE = [(20, 15), (40, 15), (30, 25), (23, 35), (37, 35)]


@pytest.mark.parametrize(
    ("names", "swap"),
    [
        ("LEye REye Nose", (1, 0, 2)),
        ("eyeL nose eyeR", (2, 1, 0)),
        ("LEFT-EAR RIGHT-EAR", (1, 0)),
        ("lefteye righteye upper_lip", (1, 0, 2)),
        ("lsho rsho lelb relb", (1, 0, 3, 2)),
        ("tl tr br bl", (1, 0, 3, 2)),
        ("fl fr rl rr", (1, 0, 3, 2)),
        ("left_thumb1 left_thumb2 right_thumb1 right_thumb2", (2, 3, 0, 1)),
        ("left_eye_left_corner right_eye_right_corner", (1, 0)),
        ("ojo_izquierdo ojo_derecho", (1, 0)),
        ("linkes_Auge rechtes_Auge Nase", (1, 0, 2)),
        ("oreille_gauche oreille_droite", (1, 0)),
        ("левый_глаз правый_глаз", (1, 0)),
        ("左眼 鼻 右眼", (2, 1, 0)),
        ("head spine1 spine2 tail_base", (0, 1, 2, 3)),
        ("1 2", ()),
        ("1", ()),
        ("kp0 kp1", ()),
        ("vasen_silmä oikea_silmä", ()),
        ("nose left_eye", ()),
        ("left_eye right_eye left_ear", ()),
        ("left_eye right_eye ear_a ear_b", ()),
        ("left_eye right_eye jaw_1 jaw_2", ()),
        ("left_eye right_eye right_eye", ()),
    ],
)
def test_names_give_the_swap_or_nothing(names, swap):
    assert swap_by_names(tuple(names.split())) == swap


@pytest.mark.parametrize(
    ("names", "across", "upside_down"),
    [
        ("left_arrow right_arrow dot", 2, 2),
        ("TurnLeft stop", 1, 1),
        ("shoe_L shoe_R", 2, 2),
        ("links rechts", 2, 2),
        ("左转 直行", 1, 1),
        ("arrow_up arrow_down", 0, 2),
        ("lock rock copyright cleft upright traffic_light tank_top size_L", 0, 0),
    ],
)
def test_classes_that_name_a_side(names, across, upside_down):
    names = tuple(names.split())
    assert sided_classes(names) == names[:across]
    assert sided_classes(names, True) == names[:upside_down]


def posed(folder, classes, count=2, noise=0.0):
    """Every image has an object of each of the `classes`: name -> (keypoint names, places)."""
    rng, files = np.random.default_rng(0), [f"{folder.name}{n}.png" for n in range(count)]
    draw(folder, files)
    content = {"images": [], "annotations": [], "categories": []}
    for id, (name, (names, places)) in enumerate(classes.items(), 1):
        content["categories"].append({"id": id, "name": name, "keypoints": names.split()})
        for n in range(count):
            points = np.reshape(places, (-1, 2)) + rng.normal(0, noise, (len(places), 2))
            item = {"image_id": n, "category_id": id, "bbox": BOX, "area": 1600, "iscrowd": 0}
            item["keypoints"] = np.c_[points, [2] * len(points)].ravel().tolist()
            content["annotations"].append(item | {"id": len(content["annotations"]) + 1})
    for n, file in enumerate(files):
        content["images"].append({"id": n, "file_name": file, "width": WIDTH, "height": HEIGHT})
    write(folder / "labels.json", content)
    return folder / "labels.json"


def config(file, settings=None):
    count = read_coco(file).keypoints.shape[1]
    own = {"DATASETS.TRAIN": [str(file)], "DATASETS.TEST": [], "OUTPUT_DIR": "", HORIZONTAL: 1.0}
    own |= {
        "MODEL.MASK_ON": False,
        "MODEL.KEYPOINT_ON": count > 0,
        "INPUT.MIN_SIZE_TRAIN": [HEIGHT],
    }
    own |= {"MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES": count or 1, "MODEL.BOX_CONVENTION": "continuous"}
    return tiny_config(settings=own | (settings or {}))


@pytest.fixture(params=["table", "items"])
def first_target(request, monkeypatch):
    monkeypatch.setitem(TRANSFORMS, "nothing", lambda cfg: lambda image, target: (image, target))

    def load(cfg):
        cfg.INPUT.TRANSFORMS = ("nothing",) * (request.param == "items")
        _, targets, _ = next(iter(training_loader(cfg, False, 0, 0)))
        return targets[0]

    return load


def places_of(target):
    return target.get_field("keypoints").keypoints[..., :2].tolist()


@pytest.mark.parametrize("form", ["", "coco", "yolo"])
def test_each_class_is_mirrored_by_its_own_names(tmp_path, first_target, maskrcnn, form):
    classes = {
        "pair": ("left_end right_end", [(12, 10), (30, 20)]),
        "face": ("nose LEye REye", [(30, 25), (20, 15), (44, 16)]),
    }
    cfg = config(posed(tmp_path / "data", classes))
    if form:
        maskrcnn("convert", tmp_path / "data", "--format", form, "--output", tmp_path / form)
        cfg.DATASETS.TRAIN = (find_splits(tmp_path / form)["train"],)
    expected = [[[50, 20], [68, 10], [0, 0]], [[50, 25], [36, 16], [60, 15]]]
    np.testing.assert_allclose(places_of(first_target(cfg)), expected, atol=1e-3)


@pytest.mark.parametrize("names", ["", "vasen oikea"])
def test_an_unknown_swap_turns_mirroring_off(tmp_path, first_target, caplog, names):
    file = posed(tmp_path, {"bar": (names, FACE[:2])})
    assert places_of(first_target(config(file))) == [[[20, 15], [40, 15]]]
    (finding,) = check_data(config(file))["sets"][0]["findings"]
    assert "mirroring is off" in finding["what"] and finding["what"] in caplog.text
    forced = first_target(config(file, {"INPUT.SAFE_FLIPS": False}))
    assert places_of(forced) == [[[60, 15], [40, 15]]]
    boxes_only = first_target(config(file, {"MODEL.KEYPOINT_ON": False}))
    assert boxes_only.bbox.tolist() == [[30, 5, 70, 45]]


@pytest.mark.parametrize(
    ("flip_idx", "expected"), [("", [[20, 15], [40, 25]]), ("[1, 0]", [[40, 25], [60, 15]])]
)
def test_yolo_poses_are_mirrored_only_with_flip_idx(tmp_path, first_target, flip_idx, expected):
    cfg = config(posed(tmp_path / "coco", {"bar": ("", FACE[:2])}))
    draw(tmp_path / "yolo/images", ["a.png"])
    write(tmp_path / "yolo/labels/a.txt", "0 .4 .5 .5 .8 .25 .3 .5 .5")
    settings = f"train: images\nnames: [bar]\nkpt_shape: [2, 2]\nflip_idx: {flip_idx}"
    write(tmp_path / "yolo/data.yaml", settings)
    cfg.DATASETS.TRAIN = (f"{tmp_path}/yolo/data.yaml#train",)
    np.testing.assert_allclose(places_of(first_target(cfg)), [expected], atol=1e-3)


@pytest.mark.parametrize(
    ("names", "expected"),
    [("left_eye right_eye", [[40, 35], [20, 35]]), ("tl tr", [[20, 15], [40, 15]])],
)
def test_corners_are_not_turned_upside_down(tmp_path, first_target, names, expected):
    cfg = config(posed(tmp_path, {"a": (names, FACE[:2])}), {HORIZONTAL: 0.0, VERTICAL: 1.0})
    assert places_of(first_target(cfg)) == [expected]


@pytest.mark.parametrize(
    ("names", "places", "count", "noise", "swap"),
    [
        ("", FACE, 30, 1, (1, 0, 2, 4, 3)),
        ("p1 p2 p3 p4 p5", FACE, 30, 1, (1, 0, 2, 4, 3)),
        ("", FACE, 5, 1, ()),
        ("", FACE, 30, 15, ()),
        ("", [*FACE[:4], (45, 42)], 30, 1, ()),
        ("", [(12, 25), (48, 25), (30, 10), (30, 40)], 30, 1, ()),  # a fish
        ("roof_front roof_rear aerial wheel_front wheel_rear", FACE, 30, 1, ()),
    ],
)
def test_a_swap_is_found_only_in_a_clearly_symmetric_shape(
    tmp_path, names, places, count, noise, swap
):
    file = posed(tmp_path, {"a": (names, places)}, count, noise)
    assert read_coco(file).swap_of(1) == swap
    (finding,) = check_data(config(file))["sets"][0]["findings"]
    assert finding["level"] == ("note" if swap else "warning")


@pytest.mark.slow
def test_seventeen_unnamed_points_are_cocos_only_if_they_look_it(shared, tmp_path):
    path = shared("data/coco/annotations/person_keypoints_val2017.json")
    content, coco = json.loads(path.read_text()), tuple(PersonKeypoints.FLIP_INDS.tolist())

    def swap(name):
        content["categories"] = [{"id": 1, "name": name}]
        write(tmp_path / "a.json", content)
        return read_coco(tmp_path / "a.json").swap_of(1)

    assert read_coco(path).swap_of(1) == swap("person") == coco
    assert swap("chair") == ()
    order = [0, 12, 14, 16, 11, 13, 15, 1, 2, 3, 4, 5, 7, 9, 6, 8, 10]  # limb by limb
    for item in content["annotations"]:
        item["keypoints"] = np.reshape(item["keypoints"], (17, 3))[order].ravel().tolist()
    assert swap("person") == ()


@pytest.mark.slow
def test_sided_classes_are_mirrored_neither_in_training_nor_in_testing(tmp_path, maskrcnn):
    posed(tmp_path / "data", {"left_arrow": ("", []), "right_arrow": ("", [])}, 3)
    assert "mirroring is off" in maskrcnn("check", tmp_path / "data")[1]
    views = {"TEST.BBOX_AUG.ENABLED": True, "TEST.BBOX_AUG.H_FLIP": True}
    settings = THIN | views | {VERTICAL: 0.5, "OUTPUT_DIR": tmp_path / "run", "SOLVER.MAX_ITER": 1}
    code, text = maskrcnn("train", "--data", tmp_path / "data", *words(settings))
    assert code == 0 and "mirroring is off" in text and "test views are off" in text, text
    saved = load_config(tmp_path / "run/config.yml")
    assert saved.INPUT.HORIZONTAL_FLIP_PROB_TRAIN == saved.INPUT.VERTICAL_FLIP_PROB_TRAIN == 0
    assert not saved.TEST.BBOX_AUG.H_FLIP
    for is_safe, expected in (True, [False]), (False, [False, True]):
        detector = Detector.load(tmp_path / "run", views | {"INPUT.SAFE_FLIPS": is_safe})
        (loader,) = evaluation_loaders(detector.cfg, False)
        for found in loader.views, detector._predictor.views:
            assert [mirrored for *_, mirrored in found.views] == expected


@pytest.mark.slow
def test_a_classifier_of_sides_is_not_mirrored(tmp_path):
    names = ("left", "right")
    for name in names:
        draw(tmp_path / name, ["a.png", "b.png"])
    data = dict.fromkeys(("DATASETS.TRAIN", "DATASETS.TEST"), [str(tmp_path)])
    cfg = load_config("pretrain/cifar10_speedrun_cpu", ["MODEL.DEVICE", "cpu", "OUTPUT_DIR", ""])
    cfg.merge_from_other_cfg(data | {"SOLVER.IMS_PER_BATCH": 2, "TEST.FLIP_AVERAGE": True})
    assert training_loader(cfg, False, 0, 0).source.views.flip_chances == (0, 0)
    name_classes(model := build_detection_model(cfg), Classes(names, (0, 1)))
    build_evaluator(cfg, model, torch.device("cpu"), False)
    assert not model.flip_average


@pytest.mark.slow
def test_splits_follow_the_models_order_of_keypoints(tmp_path, maskrcnn):
    posed(tmp_path / "data/train", {"face": ("left_eye right_eye nose", FACE[:3])})
    val = posed(tmp_path / "data/val", {"face": ("Nose LEye REye", [FACE[2], *FACE[:2]])})
    assert "reordered by name" in maskrcnn("check", tmp_path / "data")[1]
    settings = THIN | {"OUTPUT_DIR": tmp_path / "run", "SOLVER.MAX_ITER": 1}
    assert maskrcnn("train", "--data", tmp_path / "data", *words(settings))[0] == 0
    assert load_config(tmp_path / "run/config.yml").INPUT.HORIZONTAL_FLIP_PROB_TRAIN == 0.5
    classes = Detector.load(tmp_path / "run").classes
    cfg = config(val, {"DATASETS.TEST": [str(val)]})
    (dataset,) = build_datasets(cfg, False, classes)
    np.testing.assert_equal(dataset.table.keypoints[0, :, :2], FACE[:3])
    assert dataset.table.swap_of(1) == (1, 0, 2)
    posed(val.parent, {"face": ("nose right_eye", [FACE[2], FACE[1]])})
    (dataset,) = build_datasets(cfg, False, classes)
    assert dataset.table.keypoints[0].tolist() == [[0, 0, 0], [40, 15, 2], [30, 25, 2]]
    posed(val.parent, {"face": ("nose left_ear right_ear", FACE[:3])})
    with pytest.raises(InputError, match="keypoints of face are nose, left_ear.*same list"):
        build_datasets(cfg, False, classes)


def test_unknown_names_beside_a_pair_may_be_a_pair_too():
    assert swap_by_names(("left_eye", "right_eye", "sternum")) == (1, 0, 2)
    assert swap_by_names(("left_eye", "right_eye", "port_wing", "starboard_wing")) == ()


def test_sides_are_found_in_names_without_breaks():
    names = ("turnleft", "lhand", "rhand", "copyright", "lock", "rock")
    assert sided_classes(names) == names[:3]


def test_a_flip_list_that_swaps_nothing_yields_to_the_names(tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("0 .5 .5 .8 .8 .3 .3 .7 .3")
    settings = "train: .\nnames: [face]\nkpt_shape: [2, 2]\nflip_idx: [0, 1]\n"
    (tmp_path / "data.yaml").write_text(settings + "kpt_names: {0: [left_eye, right_eye]}")
    assert read_entry(f"{tmp_path}/data.yaml#train").swap_of(1) == (1, 0)
