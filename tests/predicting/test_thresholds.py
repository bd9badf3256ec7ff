"""The suggested thresholds, from a run's end into its files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tiny import THIN, tiny_data

from maskrcnn_benchmark import Detector, fit
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.formats.builder import TableBuilder
from maskrcnn_benchmark.engine import thresholds
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.reporting.mistakes import analyse
from maskrcnn_benchmark.weights.storage import read_checkpoint


def test_a_class_with_enough_objects_gets_its_own_threshold():
    """Each class's true detections score 0.2 more than its false ones."""
    builder, boxes, scores, labels = TableBuilder(Path("made"), derives=True), [], [], []
    builder.add_image(1, "a.png", 1000, 100)
    for label, count, score in ((1, 30, 0.905), (2, 20, 0.405), (3, 19, 0.605)):
        builder.add_class(label, str(label))
        for n in range(count):
            builder.add_object(1, label, box=(20 * n, 20 * label, 10, 10))
            boxes += [(20 * n, 20 * label, 10, 10), (20 * n, 0, 10, 10)]
            scores, labels = [*scores, score, score - 0.2], [*labels, label, label]
    found = Detections(np.array(boxes, float), np.array(scores), np.array(labels))
    analysis = analyse(TableDataset(builder.build()), {0: found})
    assert analysis.class_thresholds == {1: 0.81, 2: 0.31}


@pytest.mark.slow
def test_thresholds_travel_with_the_weights_that_they_suit(maskrcnn, monkeypatch, tmp_path):
    def trained(name, **settings):
        settings = THIN | {"SOLVER.MAX_ITER": 2, "SOLVER.CHECKPOINT_PERIOD": 1} | settings
        name, recipe = tmp_path / name, "e2e_mask_rcnn_R_18_FPN_1x"
        return fit(tmp_path / "data", name, config_file=recipe, overrides=settings)

    def marked(dataset, detections):
        """A model of two steps finds nothing, so the first class is given a threshold."""
        analysis = analyse(dataset, detections)
        seen.append([float(score) for found in detections.values() for score in found.scores])
        analysis.class_thresholds[1] = len(seen) / 10
        return analysis

    seen = []
    monkeypatch.setattr("maskrcnn_benchmark.runs.train.report_on_run", id)
    monkeypatch.setattr(thresholds, "analyse", marked)
    tiny_data(tmp_path / "data", 4, 2)
    detector = trained("run", **{"SOLVER.TEST_PERIOD": 1})
    for number, (name, files) in enumerate((("final", ""), ("best", "best")), 1):
        assert read_checkpoint(tmp_path / f"run/model_{name}.pth")["thresholds"][0] == number / 10
        scored = json.loads((tmp_path / "run/inference/val" / files / "bbox.json").read_bytes())
        assert sorted(seen[number - 1]) == sorted(record["score"] for record in scored)
    assert list(detector.thresholds) == detector.class_names
    assert maskrcnn("export", tmp_path / "run", "--output", tmp_path / "w.safetensors")[0] == 0
    for file in (tmp_path / "w.safetensors", detector.export(tmp_path / "x.safetensors")):
        assert Detector.load(file).thresholds == detector.thresholds

    shutil.copytree(tmp_path / "run", tmp_path / "longer")
    trained("longer", **{"SOLVER.MAX_ITER": 4, "SOLVER.TEST_PERIOD": 1})
    tuned = trained("tuned", **{"MODEL.WEIGHT": str(tmp_path / "w.safetensors")})
    assert tuned.thresholds[tuned.class_names[0]] == len(seen) / 10
    for file in ("longer/model_0000003.pth", "tuned/model_0000001.pth"):
        with pytest.raises(InputError, match=r"no suggested thresholds.*Give a number"):
            Detector.load(tmp_path / file).predict([], "auto")
