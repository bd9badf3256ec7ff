import json
import logging
import pickle

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from maskrcnn_benchmark.data.datasets import AbstractDataset, COCODataset
from maskrcnn_benchmark.data.datasets.evaluation import evaluate
from maskrcnn_benchmark.evaluation.detections import Detections, to_detections
from maskrcnn_benchmark.evaluation.results import COCOResults, check_expected_results
from maskrcnn_benchmark.evaluation.scoring import score
from maskrcnn_benchmark.modeling.roi_heads.mask_head.inference import Masker
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.segmentation_mask import SegmentationMask

scorers = pytest.mark.parametrize("scorer", ["hotcoco", "pycocotools"])


def from_records(dataset, records):
    detections = []
    for id in dataset.ids:
        own = [record for record in records if record["image_id"] == id]
        labels = [dataset.json_category_id_to_contiguous_id[r["category_id"]] for r in own]
        detections.append(
            Detections(
                np.array([r.get("bbox", [0, 0, 1, 1]) for r in own], float).reshape(-1, 4),
                np.array([r["score"] for r in own], float),
                np.array(labels, np.int64),
                [r["segmentation"]["counts"] for r in own if "segmentation" in r],
                np.array([np.reshape(r.get("keypoints", []), (-1, 3)) for r in own], np.float32),
            )
        )
    return detections


def official(ann_file, result_file, task):
    truth = COCO(ann_file)
    evaluator = COCOeval(truth, truth.loadRes(str(result_file)), task)
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    results = COCOResults(task)
    results.update(evaluator)
    precision = evaluator.eval["precision"][..., 0, -1]
    per_class = {
        f"AP/{truth.cats[id]['name']}": precision[..., index].mean()
        for index, id in enumerate(evaluator.params.catIds)
        if precision[..., index].min() >= 0
    }
    return results.results[task] | per_class


def assert_close(metrics, expected):
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
@scorers
@pytest.mark.parametrize("task", ["bbox", "segm"])
def test_equal_to_pycocotools(shared, tmp_path, capfd, task, scorer):
    ann_file = shared("data/coco_scoring/instances_val2014_100.json")
    result_file = ann_file.with_name(f"instances_val2014_fake{task}100_results.json")
    dataset = COCODataset(ann_file, None, False)
    dataset.use_classes(Classes(dataset.classes.names[::-1], tuple(range(80))))
    detections = from_records(dataset, json.loads(result_file.read_text()))
    metrics = score(dataset, detections, [task], tmp_path, scorer).metrics[task]
    if scorer == "hotcoco":
        assert capfd.readouterr() == ("", "")
    assert metrics == pytest.approx(dict(official(ann_file, result_file, task)), abs=1e-6)
    assert_close(metrics, official(ann_file, tmp_path / f"{task}.json", task))
    assert_close(
        metrics, torch.load(tmp_path / "coco_results.pth", weights_only=False).results[task]
    )


@pytest.mark.slow
@scorers
def test_keypoints_equal_pycocotools(shared, tmp_path, scorer):
    ann_file = shared("data/coco/annotations/person_keypoints_val2017.json")
    random = np.random.default_rng(0)
    records = [
        {"image_id": entry["image_id"], "category_id": 1, "score": random.random()}
        | {"keypoints": entry["keypoints"] + random.normal(0, 4, 51)}
        for entry in json.loads(ann_file.read_text())["annotations"] * 3
    ]
    dataset = COCODataset(ann_file, None, False)
    scores = score(dataset, from_records(dataset, records), ["keypoints"], tmp_path, scorer)
    expected = official(ann_file, tmp_path / "keypoints.json", "keypoints")
    assert 0.05 < expected["AP"] < 0.95
    assert_close(scores.metrics["keypoints"], expected)


@pytest.fixture
def grid(tmp_path):
    """A data set of `count` squares with ids from 0, and its perfect detections."""

    def grid(count, masked=lambda n: True):
        annotations, records = [], []
        for n in range(count):
            x, y = n % 15 * 10, n // 15 * 10
            common = {"image_id": "first", "category_id": 0, "bbox": [x, y, 8, 8]}
            common["keypoints"] = [x, y, 2, x + 8, y + 8, 2]
            polygon = [x, y, x + 8, y, x + 8, y + 8, x, y + 8]
            annotations.append(common | {"id": n, "segmentation": [polygon[: 8 * masked(n) or 4]]})
            counts = coco_mask.frPyObjects([polygon], 100, 150)[0]["counts"].decode()
            records.append(common | {"score": 0.5, "segmentation": {"counts": counts}})
        content = {
            "images": [{"id": "first", "file_name": "a.jpg", "width": 150, "height": 100}],
            "categories": [{"id": 4, "name": "unused"}, {"id": 0, "name": "square"}],
            "annotations": annotations,
        }
        (tmp_path / "grid.json").write_text(json.dumps(content))
        dataset = COCODataset(tmp_path / "grid.json", None, False)
        return dataset, records

    return grid


@scorers
def test_perfect_detections_score_one(grid, scorer, caplog):
    caplog.set_level(logging.INFO, "maskrcnn_benchmark")
    dataset, records = grid(7, masked=lambda n: n != 2)
    scores = score(
        dataset, from_records(dataset, records), ["bbox", "segm", "keypoints"], None, scorer
    )
    assert list(scores.metrics) == ["bbox", "segm", "keypoints"]
    for metrics in scores.metrics.values():
        assert_close(metrics, {"AP": 1, "AP/square": 1, "APl": -1})
        assert "AP/unused" not in metrics
    assert "annotation with the id 0" in caplog.text
    record = scores.original()[1]["bbox"][0]
    assert record == {"image_id": "first", "category_id": 0, "bbox": [0, 0, 8, 8], "score": 0.5}


@scorers
@pytest.mark.parametrize("count", [0, 1])
def test_no_detections_or_only_labels_past_the_list_score_zero(grid, scorer, count):
    dataset, records = grid(3)
    detections = from_records(dataset, records[:count])
    detections[0].labels[:] = 3
    scores = score(dataset, detections, ["bbox", "segm", "keypoints"], None, scorer)
    assert [metrics["AP"] for metrics in scores.metrics.values()] == [0, 0, 0]


@scorers
def test_the_detection_limit(grid, scorer, caplog):
    dataset, records = grid(150)
    detections = from_records(dataset, records)
    raised = score(dataset, detections, ["bbox"], None, scorer, 1000)
    assert raised.metrics["bbox"]["AP"] == pytest.approx(1)
    assert "150 objects" not in caplog.text
    usual = score(dataset, detections, ["bbox"], None, scorer)
    assert usual.metrics["bbox"]["AP"] == pytest.approx(67 / 101)
    assert "150 objects" in caplog.text


def test_proposal_recall(grid, tmp_path):
    dataset, _ = grid(4)
    # One exact proposal twice, and one of IoU 0.625, which passes three thresholds of ten.
    proposals = BoxList([[0, 0, 8, 8], [0, 0, 8, 8], [10, 0, 8, 5]], (150, 100), "xywh")
    proposals.add_field("objectness", torch.tensor([0.9, 0.8, 0.7]))
    assert evaluate(dataset, [proposals], tmp_path, box_only=True) is None
    recall = torch.load(tmp_path / "box_proposals.pth", weights_only=False).results["box_proposal"]
    assert_close(recall, {"AR@100": 1.3 / 4, "ARs@1000": 1.3 / 4, "ARl@100": -1})


def test_expected_results(caplog):
    metrics = {"bbox": {"AP": 0.35}}
    assert check_expected_results(metrics, [("bbox", "AP", (0.3, 0.02))], 4)
    assert not check_expected_results(metrics, [("bbox", "AP", (0.3, 0.01))], 4)
    assert caplog.records[-1].levelno == logging.ERROR


def test_masks_are_encoded_as_masker_pastes_them():
    torch.manual_seed(0)
    prediction = BoxList([[4, 6, 50, 40], [60, 20, 119, 79]], (120, 80))
    prediction.add_field("scores", torch.rand(2))
    prediction.add_field("labels", torch.tensor([1, 2]))
    prediction.add_field("mask", torch.rand(2, 1, 28, 28))
    found = pickle.loads(pickle.dumps(to_detections(prediction, (60, 40), masks=True)))
    assert found.boxes[0].tolist() == [2, 3, 24, 18]
    small = prediction.resize((60, 40))
    (pasted,) = Masker()([small.get_field("mask")], [small])
    expected = coco_mask.encode(np.asfortranarray(pasted[:, 0].permute(1, 2, 0), np.uint8))
    assert found.masks == [mask["counts"].decode() for mask in expected]

    prediction.add_field("mask", pasted.repeat_interleave(2, 2).repeat_interleave(2, 3))
    assert to_detections(prediction, (60, 40), masks=True).masks == found.masks
    assert to_detections(prediction[:0], (60, 40), masks=True).masks == []


class Squares(AbstractDataset):
    """Its items are twice the size of its images, as after a transform."""

    CLASSES = ("__background__", "square")

    def __len__(self):
        return 2

    def get_img_info(self, index):
        return {"width": 60, "height": 40}

    def __getitem__(self, idx):
        target = BoxList([[10, 10, 50, 50]], (120, 80))
        target.add_field("labels", torch.tensor([idx + 1]))
        target.add_field("masks", SegmentationMask([[[10, 10, 50, 10, 50, 50, 10, 50]]], (120, 80)))
        return None, target, idx


def test_a_users_dataset_is_scored_from_its_boxlists():
    predictions = [Squares()[index][1] for index in range(2)]
    for prediction in predictions:
        prediction.add_field("scores", torch.ones(1))
        prediction.add_field("labels", torch.tensor([1]))
        prediction.add_field("mask", prediction.get_field("masks").get_mask_tensor()[None, None])
    summary, records = evaluate(Squares(), predictions, None, iou_types=("bbox", "segm"))
    assert [metrics["AP"] for metrics in summary.results.values()] == pytest.approx([0.5, 0.5])
    assert len(records["segm"]) == 2
