"""Scoring at the end of what users run."""

import json

import pytest
import torch
from tiny import tiny_config

from maskrcnn_benchmark.data import datasets, make_data_loader
from maskrcnn_benchmark.data.datasets.evaluation import evaluate
from maskrcnn_benchmark.engine.inference import inference
from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.evaluation.detections import to_detections
from maskrcnn_benchmark.evaluation.scoring import score
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.reporting.history import read_summary
from maskrcnn_benchmark.structures.bounding_box import BoxList

CATALOG = """
import torch
from PIL import Image

from maskrcnn_benchmark.config.paths_catalog import ModelCatalog
from maskrcnn_benchmark.data import datasets
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.segmentation_mask import SegmentationMask


class Tiles(torch.utils.data.Dataset):
    def __init__(self, count, transforms=None):
        self.count, self.transforms = count, transforms

    def __len__(self):
        return self.count

    def get_img_info(self, index):
        return {"width": 96, "height": 80}

    def __getitem__(self, index):
        image = Image.new("RGB", (96, 80))
        image.paste("red", (10, 10, 50, 60))
        target = BoxList([[10, 10, 49, 59]], image.size)
        target.add_field("labels", torch.tensor([1]))
        outline = [10, 10, 50, 10, 50, 60, 10, 60]
        target.add_field("masks", SegmentationMask([[outline]], image.size, "poly"))
        return *self.transforms(image, target), index


datasets.Tiles = Tiles


class DatasetCatalog:
    @staticmethod
    def get(name):
        return {"factory": "Tiles", "args": {"count": 3}}
"""


@pytest.mark.slow
def test_a_users_catalog_and_data_set_train_and_score(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "Tiles", None, raising=False)
    (tmp_path / "catalog.py").write_text(CATALOG)
    settings = {
        "PATHS_CATALOG": str(tmp_path / "catalog.py"),
        "DATASETS.TRAIN": ("tiles",),
        "DATASETS.TEST": ("tiles",),
        "OUTPUT_DIR": str(tmp_path / "run"),
        "SOLVER.MAX_ITER": 2,
        "TEST.EXPECTED_RESULTS": [("bbox", "AP", (0, 0.05)), ("segm", "AP", (0.9, 0.05))],
    }
    train(tiny_config(settings=settings), 0, False, False)
    assert list(read_summary(tmp_path / "run")["results"]["tiles"]) == ["bbox", "segm"]
    records = json.loads((tmp_path / "run/inference/tiles/segm.json").read_text())
    assert len({record["image_id"] for record in records}) == 3
    assert {tuple(record["segmentation"]["size"]) for record in records} == {(80, 96)}
    log = (tmp_path / "run/log.txt").read_text()
    assert "PASS: bbox > AP" in log and "FAIL: segm > AP" in log
    written = {path.name for path in (tmp_path / "run/inference/tiles").iterdir()}
    assert written >= {"predictions.pth", "bbox.json", "segm.json", "coco_results.pth"}


@pytest.mark.slow
def test_joined_test_sets_are_scored_one_by_one(shapes, tmp_path):
    cfg = tiny_config(settings={"DATASETS.TEST": shapes["DATASETS.TEST"] * 2})
    loader = make_data_loader(cfg, is_train=False, is_for_period=True)
    part, detections = loader.dataset.datasets[0], []
    for keep in (True, False):
        for index in range(len(part)):
            found = part.get_groundtruth(index).copy_with_fields("labels")
            found.add_field("scores", torch.ones(len(found)))
            found = found[torch.full((len(found),), keep)]
            detections.append(to_detections(found, found.size, masks=False))
    scores = score(loader.dataset, detections, ("bbox",))
    assert scores.metrics["bbox"]["AP"] == pytest.approx(0.5)
    assert [s.results["bbox"]["AP"] for s, _ in scores.original()] == pytest.approx([1, 0])

    model = build_detection_model(cfg)
    results = inference(model, loader, "both", device="cpu", output_folder=str(tmp_path))
    assert len(results) == 2 and (tmp_path / "1/bbox.json").exists()


def test_a_users_data_set_scores_its_own_truth_as_perfect(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "Tiles", None, raising=False)
    (tmp_path / "catalog.py").write_text(CATALOG)
    settings = {"PATHS_CATALOG": str(tmp_path / "catalog.py"), "DATASETS.TEST": ("tiles",)}
    (loader,) = make_data_loader(tiny_config(settings=settings), is_train=False)
    found = BoxList([[10, 10, 49, 59]], (96, 80))
    found.add_field("labels", torch.tensor([1]))
    found.add_field("scores", torch.ones(1))
    found.add_field("mask", torch.ones(1, 1, 28, 28))
    scores, _ = evaluate(loader.dataset, [found] * 3, None, iou_types=("bbox", "segm"))
    assert [scores.results[task]["AP75"] for task in ("bbox", "segm")] == pytest.approx([1, 1])
