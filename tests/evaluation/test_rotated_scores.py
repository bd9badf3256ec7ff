"""Rotated boxes are learned with no flag, and scored as pycocotools would with OpenCV's overlap."""

import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.formats.builder import TableBuilder
from maskrcnn_benchmark.data.loading.build import _refuse_heads_without_labels
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.coco_format import collect_results, truth_document
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.results_file import read_results
from maskrcnn_benchmark.evaluation.scoring import score
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.reporting.resampling import Matches
from maskrcnn_benchmark.reporting.review import ResultFiles
from maskrcnn_benchmark.runs.recipe import plan_for_data

TASKS = ("bbox", "obb")


def corners_of(box):
    return cv2.boxPoints((box[:2], box[2:4], box[4])).astype(float)


def bounds_of(corners):
    return np.hstack([corners.min(-2), np.ptp(corners, axis=-2)])


@pytest.fixture(scope="module")
def scene():
    """Crowded images with crowds, repeats, tied scores, wrong classes, and some with nothing."""
    rng = np.random.default_rng(0)
    builder = TableBuilder(Path("ships.json"))
    for label, name in enumerate(["ship", "car", "unseen"], 1):
        builder.add_class(label, name)
    detections = []
    for image in range(12):
        builder.add_image(image, f"{image}.png", 200, 200)
        found, labels = [], []
        for _ in range(12 if image else 0):
            box = rng.uniform((60, 60, 30, 10, -90), (140, 140, 60, 30, 90))
            label = int(rng.integers(1, 3))
            corners = corners_of(box)
            shape = {"box": bounds_of(corners).tolist(), "mask": [corners.ravel().tolist()]}
            builder.add_object(image, label, crowd=rng.random() < 0.15, **shape)
            for _ in range(rng.integers(4) if image != 1 else 0):
                found.append(corners_of(box + rng.normal(0, (1, 1, 2, 1, 5))))
                labels.append(label if rng.random() < 0.8 else int(rng.integers(1, 4)))
        found = np.reshape(found, (-1, 4, 2))
        scores = rng.random(len(found)).round(1)
        labels = np.array(labels, np.int64)
        detections.append(Detections(bounds_of(found), scores, labels, corners=found))
    return TableDataset(replace(builder.assemble(), is_rotated=True)), detections


class ByOpenCV(COCOeval):
    def computeIoU(self, image, category):
        found = sorted(self._dts[image, category], key=lambda one: -one["score"])
        found = found[: self.params.maxDets[-1]]
        true = self._gts[image, category]
        overlaps = np.zeros((len(found), len(true)))
        for row, column in np.ndindex(overlaps.shape):
            a, b = (np.float32(one["obb"]).reshape(4, 2) for one in (found[row], true[column]))
            shared = cv2.intersectConvexConvex(a, b)[0]
            rest = 0 if true[column]["iscrowd"] else cv2.contourArea(b) - shared
            overlaps[row, column] = shared / (cv2.contourArea(a) + rest)
        return overlaps if overlaps.size else []


def reference(dataset, detections, limit):
    truth = COCO()
    truth.dataset = truth_document(dataset, "bbox")
    for index, annotation in enumerate(truth.dataset["annotations"]):
        annotation["obb"] = dataset.table.polygons(index)[0]
    truth.createIndex()
    records = [
        {"image_id": row + 1, "category_id": label, "bbox": list(box), "score": value, "obb": obb}
        for row, one in enumerate(detections)
        for label, box, value, obb in zip(one.labels, one.boxes, one.scores, one.corners)
    ]
    evaluator = ByOpenCV(truth, truth.loadRes(records), "bbox")
    evaluator.params.maxDets = [limit]
    evaluator.evaluate()
    evaluator.accumulate()
    precision = evaluator.eval["precision"][:, :, :2, 0, 0]
    return {
        "AP": precision.mean(),
        "AP50": precision[0].mean(),
        "AP75": precision[5].mean(),
        "AP/ship": precision[..., 0].mean(),
        "AP/car": precision[..., 1].mean(),
    }


@pytest.mark.parametrize("limit", [100, 4])
def test_scores_equal_an_independent_scorers(scene, limit):
    metrics = score(*scene, TASKS, max_detections=limit).metrics
    assert metrics["obb"] == pytest.approx(reference(*scene, limit), abs=1e-9)
    assert 0.05 < metrics["obb"]["AP"] < metrics["bbox"]["AP"]


def test_the_result_file_scores_and_resamples_the_same(scene, tmp_path):
    dataset, _ = scene
    metrics = score(*scene, TASKS, tmp_path).metrics
    _, detections, tasks = read_results(tmp_path / "obb.json", {"val": dataset})
    assert score(dataset, detections, tasks).metrics == metrics

    saved = list(map(ResultFiles(tmp_path, dataset, TASKS).whole, dataset.rows))
    matches = Matches(dataset, collect_results(dataset, saved, "obb"), 100)
    (whole,) = matches.average_precision(dataset.rows, np.ones((1, len(dataset))))
    assert whole == pytest.approx(metrics["obb"]["AP"])


def test_records_need_only_corners_in_order(scene, tmp_path):
    dataset, detections = scene
    records = collect_results(dataset, detections, "obb").for_file(dataset)
    file = tmp_path / "theirs.json"
    file.write_text(json.dumps(records))
    _, read, tasks = read_results(file, {"val": dataset})
    assert score(dataset, read, tasks).metrics == score(*scene, TASKS).metrics
    for corners, message in ([5, 5, 9, 4, 30], "5 numbers"), ([0, 0, 9, 9, 9, 0, 0, 9], "cross"):
        file.write_text(json.dumps([records[0] | {"obb": corners}]))
        with pytest.raises(InputError, match=f"detection 1.*{message}"):
            read_results(file, {"val": dataset})


def test_upright_labels_give_no_rotated_score(scene):
    dataset, detections = scene
    upright = TableDataset(replace(dataset.table, is_rotated=False))
    assert score(upright, detections, TASKS).metrics["obb"] == {"AP": -1, "AP50": -1, "AP75": -1}


@pytest.mark.parametrize("config", ["e2e_mask_rcnn_R_50_FPN_1x", "retinanet/retinanet_R-50-FPN_1x"])
def test_a_config_file_learns_the_rotated_boxes_of_its_data(scene, tmp_path, config):
    for folder in "images", "labels":
        (tmp_path / "data" / folder).mkdir(parents=True)
    Image.effect_noise((100, 100), 50).save(tmp_path / "data/images/a.png")
    (tmp_path / "data/labels/a.txt").write_text("0 0.3 0.1 0.5 0.2 0.4 0.4 0.2 0.3")
    (tmp_path / "data/data.yaml").write_text("train: images\nnames: [ship]")
    settings = ["MODEL.WEIGHT", "", "OUTPUT_DIR", str(tmp_path / "run")]
    cfg = plan_for_data(tmp_path / "data", config, settings).cfg
    assert describe(cfg).tasks == TASKS
    assert cfg.value(describe(cfg).nms_key) == 0.7
    upright = TableDataset(replace(scene[0].table, is_rotated=False))
    with pytest.raises(InputError, match="no rotated boxes.*ROTATED_ON False"):
        _refuse_heads_without_labels(cfg, [upright])
