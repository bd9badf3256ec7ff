"""A metric's name means one thing, and only metrics with ground truth rank a model."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import rows
from PIL import Image
from tiny import tiny_config, tiny_data

from maskrcnn_benchmark.data.catalog import build_datasets
from maskrcnn_benchmark.data.datasets import PascalVOCDataset
from maskrcnn_benchmark.data.given_data import settings_to_score
from maskrcnn_benchmark.engine import evaluator
from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.results import Scores, main_score
from maskrcnn_benchmark.evaluation.scoring import score
from maskrcnn_benchmark.reporting.history import History, read_summary
from maskrcnn_benchmark.reporting.review import review


def only_test_set(path):
    cfg = tiny_config()
    cfg.merge_from_other_cfg(settings_to_score(path, cfg))
    (dataset,) = build_datasets(cfg, False)
    return dataset


def edit(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))


def boxes_only(content):
    for one in content["annotations"]:
        del one["segmentation"]


def test_voc_and_coco_labels_give_the_same_ap(tmp_path, maskrcnn):
    for (path,) in tiny_data(tmp_path / "coco", 2, 5).values():
        edit(path, boxes_only)
    for source, form, output in (("coco", "voc", "voc"), ("voc", "coco", "back")):
        code, text = maskrcnn(
            "convert", tmp_path / source, "--format", form, "--output", tmp_path / output
        )
        assert code == 0, text

    def metrics(dataset):
        table, found = dataset.table, {}
        for row in dataset.rows:
            span = table.objects(row)
            boxes = table.boxes[span] * [1, 1, 0.83, 1]
            found[row] = Detections(boxes, 1 / boxes.sum(axis=1), table.labels[span])
        return score(dataset, list(found.values()), ("bbox",)).metrics["bbox"]

    voc, coco = (metrics(only_test_set(tmp_path / name)) for name in ("voc", "back"))
    assert voc == pytest.approx(coco | {"mAP": 1}) and voc["AP"] == pytest.approx(0.7)
    assert main_score({"val": {"bbox": voc}})[0] == "val/bbox/AP"
    named = metrics(PascalVOCDataset(tmp_path / "voc", "val"))
    assert named == voc and main_score({"val": {"bbox": named}}) == ("val/bbox/mAP", 1)


@pytest.mark.slow
@pytest.mark.parametrize("before", ["voc", "cityscapes", None])
def test_a_run_keeps_the_metric_that_ranked_it(before, shapes, tmp_path, monkeypatch):
    """In the runs from before, the best model scored 0.8 and the checkpoint names no metric."""
    first = {"voc": {"mAP": 0.8, "AP": 0.8}, "cityscapes": {"AP": 0.8}}.get(before, {"AP": 0.1})
    later = ({"AP": 0.2 + n / 10, "mAP": 0.5} for n in range(9))
    figures = [first]
    monkeypatch.setattr(
        evaluator, "score", lambda *_, **__: Scores({"bbox": figures[0] or next(later)}, dict)
    )
    settings = shapes | {"OUTPUT_DIR": str(tmp_path), "MODEL.MASK_ON": False}
    settings |= {"SOLVER.TEST_PERIOD": 1, "SOLVER.PATIENCE": 3, "SOLVER.MAX_ITER": 1}
    train(tiny_config(settings=settings), 0, False)
    for path in tmp_path.glob("model_*.pth") if before else ():
        checkpoint = torch.load(path, weights_only=True)
        if path.name == "model_best.pth":
            del checkpoint["results"]
        else:
            del checkpoint["trainer"]["ranking"]
        torch.save(checkpoint | {"format_version": 1}, path)
    figures[0] = None
    for steps in (2, 5):  # The second resumes from a checkpoint of today.
        train(tiny_config(settings=settings | {"SOLVER.MAX_ITER": steps}), 0, False)
    best = torch.load(tmp_path / "model_best.pth", weights_only=True)
    assert best["iteration"] == (1 if before else 5)
    assert all(name.endswith("/mAP" if before == "voc" else "/AP") for name in best["score"])


def test_the_curves_of_older_runs_get_their_true_names(tmp_path):
    old = {"voc/bbox/mAP": 0.8, "voc/bbox/AP": 0.8, "voc/bbox/AP50": 0.8}
    old |= {"city/segm/AP": 0.3, "city/segm/AP50": 0.6}
    new = {"voc/bbox/AP": 0.4, "voc/bbox/AP50": 0.85, "voc/bbox/AP75": 0.3, "voc/bbox/mAP": 0.9}
    lines = (json.dumps(row | {"iteration": n}) for n, row in enumerate((old, new), 1))
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines))
    series = History(tmp_path).series
    assert series["voc/bbox/mAP"] == [(1, 0.8), (2, 0.9)] and series["voc/bbox/AP"] == [(2, 0.4)]
    assert series["city/segm/mAP"] == [(1, 0.3)] and "city/segm/AP" not in series


@pytest.mark.slow
def test_sets_without_objects_or_masks_are_scored_but_do_not_rank(tmp_path):
    data = tiny_data(tmp_path / "data", 2, 2)
    (val,) = data["DATASETS.TEST"]
    edit(val, boxes_only)
    (empty,) = tiny_data(tmp_path / "empty", 2, 3)["DATASETS.TEST"]
    edit(empty, lambda content: content.update(annotations=[], categories=[]))
    run = tmp_path / "run"
    settings = data | {"DATASETS.TEST": (empty, val), "OUTPUT_DIR": str(run)}
    train(
        tiny_config(settings=settings | {"SOLVER.MAX_ITER": 1, "SOLVER.TEST_PERIOD": 1}), 0, False
    )
    results = read_summary(run)["results"]
    assert results["val_2"]["segm"]["AP"] == results["val"]["bbox"]["AP"] == -1
    assert list(torch.load(run / "model_best.pth", weights_only=True)["score"]) == ["val_2/bbox/AP"]
    found = json.loads((run / "inference/val/bbox.json").read_text())
    false = sum(one["score"] >= 0.5 for one in found)
    assert found and rows(run, "val/bbox/FP")[-1]["val/bbox/FP"] == false
    assert f"it has <b>{false}</b>" in (run / "report.html").read_text()


def test_keypoints_are_not_scored_on_data_without_them(shapes):
    dataset = only_test_set(shapes["DATASETS.TEST"][0])
    found = Detections(np.ones((1, 4)), np.ones(1), np.ones(1, int), None, np.ones((1, 17, 3)))
    metrics = score(dataset, [found] * len(dataset), ("bbox", "keypoints")).metrics
    assert main_score({"val": metrics}) == ("val/bbox/AP", 0) and metrics["keypoints"]["AP"] == -1


def yolo(top, labels):
    """`labels` maps a split to the text of its two label files, or None for no files."""
    for split, text in labels.items():
        for kind in ("images", "labels"):
            (top / kind / split).mkdir(parents=True)
        for n in range(2):
            shade = 40 * len(split) + 20 * n + 9 * len(text or "")
            Image.new("RGB", (64, 48), (shade % 256, 99, 99)).save(
                top / f"images/{split}/{split}{n}.png"
            )
            if text is not None:
                (top / f"labels/{split}/{split}{n}.txt").write_text(text)
    settings = {split: f"images/{split}" for split in labels} | {"names": ["cat", "dog"]}
    (top / "data.yaml").write_text(json.dumps(settings))
    return top


CAT = "0 0.5 0.5 0.5 0.5\n"


@pytest.mark.parametrize("listed", [True, False])
def test_empty_label_files_give_false_positives_with_pictures(tmp_path, listed, caplog):
    top = yolo(tmp_path / "data", {"train": CAT, "val": "", "test": None})
    if not listed:
        (top / "data.yaml").unlink()
        (top / "classes.txt").write_text("cat\ndog\n")
    dataset = only_test_set(top)
    found = Detections(np.full((3, 4), 9.0), np.array([0.9, 0.6, 0.1]), np.array([1, 2, 1]))
    with caplog.at_level("INFO"):
        metrics = score(dataset, [found] * 2, ("bbox",), tmp_path / "out").metrics["bbox"]
    assert (metrics["AP"], metrics["FP"], metrics["FP_per_image"]) == (-1, 4, 2)
    assert "0.5 or more: 4, in 2 of 2 images" in caplog.text
    worst = review(only_test_set(top), tmp_path / "out", ["bbox"]).galleries["Worst images"]
    assert [(one.file_name[-8:], one.tally.false) for one in worst] == [
        ("val0.png", 2),
        ("val1.png", 2),
    ]


def test_a_coco_split_counts_as_empty_only_if_it_says_so(tmp_path):
    (val,) = tiny_data(tmp_path, 2, 2)["DATASETS.TEST"]
    edit(val, lambda content: content.update(annotations=[]))
    assert settings_to_score(tmp_path, tiny_config())["DATASETS.TEST"] == [val]
    edit(val, lambda content: content.pop("annotations"))
    assert val not in settings_to_score(tmp_path, tiny_config())["DATASETS.TEST"]


def test_an_older_runs_yolo_classes_count_from_one(tmp_path):
    dataset = only_test_set(yolo(tmp_path / "data", {"train": CAT * 2, "val": CAT}))
    cat = {"category_id": 1, "bbox": [16, 12, 32, 24], "score": 0.9}
    found = [cat | {"image_id": id} for id in dataset.table.image_ids]
    (tmp_path / "bbox.json").write_text(json.dumps(found))
    assert review(dataset, tmp_path, ["bbox"]).classes["cat"].correct == 2
