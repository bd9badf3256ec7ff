"""Cityscapes, on a small generated tree."""

import copy
import json
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import tiny_config

from maskrcnn_benchmark.data import make_data_loader
from maskrcnn_benchmark.data.catalog import build_datasets
from maskrcnn_benchmark.data.datasets import AbstractDataset, CityScapesDataset
from maskrcnn_benchmark.data.rle import compress
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.scoring import evaluate, score
from maskrcnn_benchmark.runs.recipe import plan_for_data

REGIONS = [
    ("sky", 23, (0, 0, 127, 63)),
    ("static", 4, (100, 0, 127, 20)),
    ("cargroup", 26, (60, 0, 90, 20)),
    ("person", 24000, (0, 0, 14, 29)),
    ("car", 26000, (20, 30, 59, 49)),
    ("car", 26001, (98, 44, 127, 63)),
    ("bicycle", 33000, (70, 50, 74, 54)),
]
"""Label, id and corners. The bicycle is too small to be scored."""


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "datasets/cityscapes"
    images, annotations = root / "leftImg8bit/val/ulm", root / "gtFine/val/ulm"
    images.mkdir(parents=True)
    annotations.mkdir(parents=True)
    ids, objects = np.zeros((64, 128), np.uint16), []
    for label, id, (x1, y1, x2, y2) in REGIONS:
        ids[y1 : y2 + 1, x1 : x2 + 1] = id
        objects.append({"label": label, "polygon": [[x1, y1], [x2, y1], [x2, y2], [x1, y2]]})
    for number in range(4):
        stem = f"ulm_{number:06d}_000019"
        Image.new("RGB", (128, 64)).save(images / f"{stem}_leftImg8bit.png")
        Image.fromarray(ids).save(annotations / f"{stem}_gtFine_instanceIds.png")
        content = {"imgWidth": 128, "imgHeight": 64, "objects": objects}
        (annotations / f"{stem}_gtFine_polygons.json").write_text(json.dumps(content))
    return root / "leftImg8bit", root / "gtFine", "val"


@pytest.fixture
def official():
    return pytest.importorskip("cityscapesscripts.evaluation.evalInstanceLevelSemanticLabeling")


def rectangles(corners):
    masks = np.zeros((len(corners), 64, 128), bool)
    for mask, (x1, y1, x2, y2) in zip(masks, corners, strict=True):
        mask[y1 : y2 + 1, x1 : x2 + 1] = True
    return masks


def detect(corners, labels, scores):
    corners = np.array(corners)
    boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2] + 1]).astype(float)
    masks = [compress(mask) for mask in rectangles(corners)]
    return Detections(boxes, np.array(scores, float), np.array(labels), masks)


@pytest.mark.parametrize("mode", ["mask", "poly"])
def test_instances(tree, mode):
    dataset = CityScapesDataset(*tree, mode)
    image, target, _ = dataset[0]
    corners = [list(box) for *_, box in REGIONS[3:]]
    assert isinstance(dataset, AbstractDataset) and len(dataset.CLASSES) == 11
    assert (len(dataset), image.size, target.bbox.tolist()) == (4, (128, 64), corners)
    labels = target.get_field("labels").tolist()
    assert [dataset.id_to_name[n] for n in labels] == ["person", "car", "car", "bicycle"]
    masks = target.get_field("masks")
    assert masks.mode == mode and not (masks.get_mask_tensor().numpy() > rectangles(corners)).any()
    if mode == "mask":
        assert (masks.get_mask_tensor().numpy() == rectangles(corners)).all()
    assert len(CityScapesDataset(*tree, mode, min_area=17).get_groundtruth(0)) == 3
    assert len(CityScapesDataset(*tree, mode, mini=2)) == 2


def test_catalog_names_give_batches(tree, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ("cityscapes_mask_instance_val", "cityscapes_poly_instance_minival")
    loader = make_data_loader(tiny_config(settings={"DATASETS.TRAIN": names}))
    assert len(loader.dataset) == 8 and [len(t) for t in next(iter(loader))[1]] == [4, 4]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["joined", "archives", "polygons"])
def test_check_and_train_read_the_folder_alike(tree, maskrcnn, form):
    top = tree[0].parent
    for folder in tree[:2]:
        shutil.copytree(folder / "val", folder / "train", ignore=shutil.ignore_patterns("*3_0*"))
    for path in list(top.rglob("*Ids.png")) if form == "polygons" else ():
        path.unlink()
    for folder in tree[:2] if form == "archives" else ():
        (top / f"{folder.name}_trainvaltest").mkdir()
        folder.rename(top / f"{folder.name}_trainvaltest" / folder.name)
    code, text = maskrcnn("check", top, "--json")
    sets = json.loads(text)["sets"]
    counts = [(s["name"], s["contents"]["images"], s["contents"]["masks"]) for s in sets]
    assert (code, counts) == (0, [("train", 3, 12), ("val", 4, 16)])
    assert "not read" not in text and "not used" not in text
    cfg = plan_for_data(top, "e2e_mask_rcnn_R_18_FPN_1x").cfg
    (train,), (val,) = build_datasets(cfg, True), build_datasets(cfg, False)
    assert (len(train), len(val), cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES) == (3, 4, 11)
    assert isinstance(val, CityScapesDataset) == (form != "polygons")


def test_annotations_without_images_are_reported(tree, maskrcnn):
    next(tree[0].glob("val/ulm/ulm_000002*.png")).unlink()
    code, text = maskrcnn("check", tree[0].parent)
    assert code == 2 and "25% of the labels stay unread" in text and "ulm_000002" in text


def test_missing_files_are_named(tree):
    next(tree[1].glob("val/ulm/ulm_000002*.png")).unlink()
    with pytest.raises(InputError, match=r"ulm_000002_000019_gtFine_instanceIds\.png is missing"):
        CityScapesDataset(*tree)
    with pytest.raises(InputError, match=r"no CITY/.*train"):
        CityScapesDataset(*tree[:2], "train")


def test_perfect_predictions(tree, tmp_path, official):
    dataset = CityScapesDataset(*tree)
    found = dataset.get_groundtruth(0)
    found.add_field("scores", torch.ones(4))
    found.add_field("mask", found.get_field("masks").get_mask_tensor()[:, None])
    evaluate(dataset, [found] * 4, tmp_path, iou_types=("bbox", "segm"))
    for name in ("boxResult.json", "maskResult.json"):
        averages = json.loads((tmp_path / "evaluationResults" / name).read_text())["averages"]
        assert averages["allAp"] == 1 and averages["classes"]["bicycle"]["ap"] is None


def test_a_class_whose_detections_are_all_ignored_scores_zero(tree, official):
    on_the_group = detect([(62, 2, 80, 18)], [3], [0.9])
    metrics = score(CityScapesDataset(*tree), [on_the_group] * 4, ("bbox", "segm")).metrics
    assert metrics["bbox"]["AP/car"] == metrics["segm"]["AP/car"] == 0


def test_mask_ap_equals_the_official_script(tree, tmp_path, official, monkeypatch):
    dataset, rng = CityScapesDataset(*tree, "poly"), np.random.default_rng(0)
    labels = np.tile([3, 3, 1, 3, 3, 10], 2)
    detections, lists = [], []
    for index in range(len(dataset)):
        corners = np.tile([box for *_, box in REGIONS[1:]], (2, 1))
        corners = (corners + rng.integers(-2, 3, corners.shape)).clip(0, [127, 63, 127, 63])
        detections.append(detect(corners, labels, rng.random(len(labels))))
        lines = []
        for number, mask in enumerate(rectangles(corners)):
            Image.fromarray(mask).save(tmp_path / f"{index}_{number}.png")
            class_id, confidence = labels[number] + 23, detections[-1].scores[number]
            lines.append(f"{index}_{number}.png {class_id} {confidence}\n")
        lists.append(tmp_path / f"{index}.txt")
        lists[-1].write_text("".join(lines))
    ours = score(dataset, detections, ("segm",)).metrics["segm"]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(np, "in1d", np.isin, raising=False)
    monkeypatch.setattr(official, "writeDict2JSON", lambda *_: None)  # fails on NumPy's integers
    settings = copy.copy(official.args)
    settings.predictionPath, settings.gtInstancesFile = str(tmp_path), "truth.json"
    settings.JSONOutput, settings.quiet = False, True
    truths = sorted(map(str, tree[1].glob("val/*/*.png")))
    theirs = official.evaluateImgLists([*map(str, lists)], truths, settings)["averages"]
    assert 0.1 < ours["mAP"] < 0.9
    assert [ours["mAP"], ours["mAP50"]] == pytest.approx([theirs["allAp"], theirs["allAp50%"]])


def test_a_missing_extra_is_named(tree, monkeypatch):
    monkeypatch.setitem(sys.modules, "cityscapesscripts.evaluation", None)
    with pytest.raises(InputError, match=r'pip install "\.\[cityscapes\]"'):
        score(CityScapesDataset(*tree), [detect([(0, 0, 9, 9)], [1], [1])] * 4, ("bbox",))
