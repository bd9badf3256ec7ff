"""MODEL.KEEP_CLASSES adds the data's classes to those of the starting weights."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import branch, final
from noise_data import SMALL, label
from small_hub import NAMES, save_small
from tiny import tiny_config, words

from maskrcnn_benchmark import Detector, fit
from maskrcnn_benchmark.data.formats.entries import read_entry
from maskrcnn_benchmark.data.pseudo_labels import PSEUDO_ID, PseudoLabel, with_pseudo_labels
from maskrcnn_benchmark.data.rle import compress
from maskrcnn_benchmark.engine.evaluator import Evaluator
from maskrcnn_benchmark.engine.hooks.kept_classes import KeptLayers, PseudoLabelling
from maskrcnn_benchmark.engine.loop import Trainer
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.reporting.history import read_summary
from maskrcnn_benchmark.runs.recipe import plan_for_data
from maskrcnn_benchmark.weights.class_rows import classes_to_keep

KEEP = {"MODEL.KEEP_CLASSES": True}


def test_pseudo_labels_follow_each_images_own(shapes):
    table = read_entry(shapes["DATASETS.TRAIN"][0])
    width, height = table.size(2)
    mask = np.zeros((height, width), bool)
    mask[0, 1] = True
    found = [
        PseudoLabel(table.file_names[2], 3, (1, 0, 1, 1), compress(mask)),
        PseudoLabel(table.file_names[0], 4, (5, 6, 7, 8)),
    ]
    more = with_pseudo_labels(table, found)
    added = np.flatnonzero(more.object_ids == PSEUDO_ID)
    assert added.tolist() == [more.objects(0).stop - 1, more.objects(2).stop - 1]
    assert more.labels[added].tolist() == [4, 3] and more.has_mask()[added].tolist() == [0, 1]
    assert more.run_lengths(added[1]).tolist() == [height, 1, mask.size - height - 1]
    own = np.flatnonzero(more.object_ids != PSEUDO_ID)
    assert np.array_equal(more.object_rows()[own], table.object_rows())
    assert [more.segmentation(n, (1, 1)) for n in own] == [
        table.segmentation(n, (1, 1)) for n in range(len(own))
    ]
    assert np.array_equal(with_pseudo_labels(table, []).object_starts, table.object_starts)
    with pytest.raises(InputError, match="no longer has an image"):
        with_pseudo_labels(table, [PseudoLabel("renamed.jpg", 1, (0, 0, 1, 1))])


def test_cocos_unused_ids_are_no_classes():
    weights = {"class_names": ["N/A 0", "cat", "N/A 2", "dog"], "class_ids": [0, 1, 2, 3]}
    kept = classes_to_keep(weights).classes
    assert (kept.names, kept.ids) == (("cat", "dog"), (1, 3))
    with pytest.raises(InputError, match="name no classes"):
        classes_to_keep({"model": {}})


@pytest.mark.slow
def test_each_layer_takes_its_share_of_a_step():
    model = build_detection_model(tiny_config("retinanet/retinanet_R-50-FPN_1x"))
    hook = KeptLayers(model, kept={1, 3}, fresh={"rpn.head.bbox_pred.bias"}, shared_steps=10)
    trainer = type("Trainer", (), {"max_iter": 40})
    before = {name: value.detach().clone() for name, value in model.named_parameters()}
    hook.before_step(trainer)
    for parameter in model.parameters():
        parameter.data += 1
    hook.after_step(trainer, None)
    moved = {name: value - before[name] for name, value in model.named_parameters()}
    assert moved["rpn.head.cls_logits.bias"].tolist() == pytest.approx([0, 4, 0, 4] * 9)
    assert moved["rpn.head.cls_tower.0.bias"].tolist() == pytest.approx([0.25] * 16)
    assert moved["rpn.head.bbox_pred.bias"].tolist() == pytest.approx([1] * 36)


@pytest.fixture
def data(tmp_path, monkeypatch):
    """The set `new`, of cracks, in the current folder."""
    monkeypatch.chdir(tmp_path)
    label("new/train", range(4), seed="new")
    label("new/val", range(4, 6), seed="new")
    Path("new/classes.txt").write_text("crack\n")


@pytest.fixture
def taught(monkeypatch):
    """The training table of the latest run. Its teacher finds the same in every image."""
    boxes = np.array([[0, 0, 9, 9], [17, 17, 31, 31], [50, 50, 9, 9], [0, 50, 9, 9]], np.float32)
    found = Detections(boxes, np.array([0.99, 0.99, 0.001, 0.99]), np.array([1, 1, 1, 3]))
    with_masks = replace(found, masks=[compress(np.eye(64, dtype=bool))] * len(boxes))
    tables = []
    run, detect = Trainer.run, Evaluator.detect

    def staged(self, model):
        outputs = detect(self, model)
        if self.sets[0].name == "training images":
            for future in outputs[0].detections.values():
                future.result = lambda: with_masks if "segm" in self.tasks else found
        return outputs

    def noting(self):
        run(self)
        if hook := self.hook_of(PseudoLabelling):
            tables[:] = [hook.datasets[0].table]

    monkeypatch.setattr(Evaluator, "detect", staged)
    monkeypatch.setattr(Trainer, "run", noting)
    return tables


@pytest.mark.slow
def test_an_rcnns_own_model_keeps_its_classes(maskrcnn, data, taught):
    label("old", range(6), seed="old")
    Path("old/classes.txt").write_text("cell\ndebris\n")
    fit("old", "first", overrides=SMALL | {"SOLVER.MAX_ITER": 1})
    start = torch.load("first/model_best.pth", weights_only=True)
    given = SMALL | KEEP | {"MODEL.WEIGHT": "first"}
    code, said = maskrcnn("train", "--data", "new", *words(given))
    assert code == 0 and "will lose" not in said, said

    # What lies on the crack, what scores low and what is of the new class are left out.
    assert taught[0].labels.tolist() == [3, 1] * 4
    assert taught[0].boxes[1].tolist() == [0, 0, 9, 9]
    summary = read_summary("runs/new")
    assert list(summary["kept_classes"]) == ["cell", "debris"]
    assert [key for key in summary["best"]["val"]["bbox"] if "/" in key] == ["AP/crack"]
    labels = json.loads(Path("runs/new/labels.json").read_text())
    assert labels == {"0": "cell", "1": "debris", "2": "crack"}
    whole = final("runs/new")
    assert (whole["class_names"], whole["class_ids"]) == (["cell", "debris", "crack"], [0, 1, 2])
    assert whole["thresholds"][:2] == start["thresholds"]
    for key in (
        "roi_heads.box.predictor.cls_score.weight",
        "backbone.body.layer3.0.bn1.running_var",
    ):
        old = start["model"][key]
        assert whole["model"][key][: len(old)].equal(old)

    again = branch("runs/new", 3, "again")
    code, said = maskrcnn("train", "--data", "new", *words(given), "OUTPUT_DIR", again)
    assert code == 0 and "training images dataset" not in said, said
    assert taught[0].labels.tolist() == [3, 1] * 4
    torch.testing.assert_close(final(again)["model"], whole["model"], rtol=0, atol=0)
    assert "already complete" in maskrcnn("train", "--data", "new", *words(given))[1]

    plain = fit("new", "plain", overrides=SMALL | {"MODEL.WEIGHT": "again", "SOLVER.MAX_ITER": 1})
    assert plain.class_names == ["crack"]


@pytest.mark.slow
@pytest.mark.parametrize("had_masks", [False, True])
def test_only_a_trained_head_labels_masks(maskrcnn, data, taught, had_masks):
    outline = "0.25 0.25 0.75 0.25 0.5 0.75"
    label("old", range(6), outline, seed="old")
    label("outlined", range(6), outline, seed="new")
    Path("old/classes.txt").write_text("cell\ndebris\n")
    Path("outlined/classes.txt").write_text("crack\n")
    quick = SMALL | {"SOLVER.MAX_ITER": 1, "SOLVER.EVALUATIONS": 0}
    fit("old", "first", overrides=quick | {"MODEL.MASK_ON": had_masks})
    given = quick | KEEP | {"MODEL.WEIGHT": "first"}
    fit("outlined", "second", overrides=given | {"MODEL.MASK_ON": True})
    is_pseudo = taught[0].object_ids == PSEUDO_ID
    assert is_pseudo.any() and set(taught[0].has_mask()[is_pseudo]) == {had_masks}

    notes = str(plan_for_data("new", None, words(given)))
    assert ("The data has no masks, so the model loses" in notes) == had_masks


@pytest.mark.slow
@pytest.mark.parametrize("name", ["detr", "d_fine", "deimv2_vit"])  # The last has an empty weight.
def test_a_hub_detector_keeps_its_classes_and_exports_them(maskrcnn, data, name):
    given = KEEP | {"MODEL.WEIGHT": str(save_small(name, "start")), "SOLVER.MAX_ITER": 2}
    given |= {"SOLVER.SHARED_STEPS": 0, "DTYPE": "float32", "DATALOADER.NUM_WORKERS": 0}
    fit("new", "run", overrides=given | {"SOLVER.EVALUATIONS": 0})
    assert maskrcnn("export", "run", "--output", "exported")[0] == 0
    before, after = (Detector.load(model) for model in ("start", "exported"))
    assert after.class_names == [*NAMES, "crack"]
    assert after.cfg.INPUT.MIN_SIZE_TEST == before.cfg.INPUT.MIN_SIZE_TEST
    trained = after.model.state_dict()
    for key, old in before.model.state_dict().items():
        rows = slice(None) if old.shape == trained[key].shape else slice(len(NAMES))
        assert torch.equal(torch.atleast_1d(trained[key])[rows], torch.atleast_1d(old)[rows]), key
