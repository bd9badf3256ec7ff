"""What a run says at its end: its scores on the test split, and whether it learned nothing."""

import json
from pathlib import Path

import pytest
import torch
from noise_data import SMALL, label
from tiny import words

from maskrcnn_benchmark import fit
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.formats.entries import read_entry
from maskrcnn_benchmark.engine.diagnosis import Outcome, diagnose
from maskrcnn_benchmark.engine.evaluator import Evaluator
from maskrcnn_benchmark.evaluation.results import main_score
from maskrcnn_benchmark.reporting.history import read_summary


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_the_best_model_is_scored_once_on_the_test_split(maskrcnn, monkeypatch):
    for split in "train", "val", "test":
        label(f"d/{split}", range(4), "0.2 0.7 0.05 0.2", seed=split)
    scores = iter([0.9, 0.1])
    ranking = "maskrcnn_benchmark.engine.hooks.saving.main_score"
    monkeypatch.setattr(ranking, lambda *_: ("val/bbox/AP", next(scores)))
    scored, detect = [], Evaluator.detect
    monkeypatch.setattr(
        Evaluator, "detect", lambda own, model: scored.extend(own.datasets) or detect(own, model)
    )
    code, printed = maskrcnn("train", "--data", "d", *words(SMALL))
    summary = read_summary("runs/d")
    assert code == 0 and scored == ["val", "val", "test"]
    assert (list(summary["best"]), list(summary["results"])) == (["val", "test"], ["val"])
    assert (summary["chosen_by"], summary["best_iteration"]) == ("val/bbox/AP", 2)
    page = Path("runs/d/report.html").read_text()
    for text in printed, page:
        assert "The model was chosen on val, and this set had no part in that." in text
        assert "This run learned next to nothing" in text and "took only 4 step(s)" in text
    assert "left out" not in page

    def detections(model):
        maskrcnn("test", model, "--data", "d#test", "--output", "s", "--label-images", 0)
        return Path("s/inference/test/bbox.json").read_text()

    own = Path("runs/d/inference/test/best/bbox.json").read_text()
    assert own == detections("runs/d/model_best.pth") != detections("runs/d/model_final.pth")


def test_joined_sets_choose_by_their_mean():
    results = {name: {"bbox": {"AP": ap}} for name, ap in (("a", 0.8), ("b", 0.2), ("c", -1))}
    assert main_score(results) == ("a/bbox/AP", 0.8)
    assert main_score(results, by_mean=True) == ("a/bbox/AP + b/bbox/AP", 0.5)


@pytest.mark.slow
def test_a_stored_run_resumes_with_a_hold_out_that_a_new_one_would_not_take(maskrcnn):
    label("d", range(10), prefix="a")
    fit("d", "run", overrides=SMALL)
    held = json.loads(Path("run/data_record.json").read_text())["held_out"]
    for file in list(Path("d").iterdir()):  # Now they are named as frames of one video.
        file.rename(file.with_name(f"clip_mp4-{file.name[1:]}"))
    fit("d", "run", overrides=SMALL | {"SOLVER.MAX_ITER": 6})
    assert json.loads(Path("run/data_record.json").read_text())["held_out"] == held
    assert (read_summary("run")["iteration"], list(read_summary("run")["results"])) == (6, ["val"])


@pytest.mark.slow
def test_training_on_names_the_classes_that_are_lost(maskrcnn):
    label("old", range(4))
    label("new", range(4), seed="new")
    Path("old/classes.txt").write_text("nucleus\nspindle\ndebris\n")
    Path("new/classes.txt").write_text("Spindle\nnucleus\n")  # It lists nucleus, and labels none.
    fit("old", "first", overrides=SMALL)
    assert torch.load("first/model_final.pth")["class_names"][0] == "nucleus"
    settings = SMALL | {"MODEL.WEIGHT": "first/model_final.pth"}
    printed = maskrcnn("train", "--data", "new", *words(settings))[1]
    assert "which the model will lose: nucleus, debris." in printed


FALLING, FLAT, RISING = [4, 2, 1, 1], [2, 2, 2, 1.9], [2, 1, 3, 9]


def outcome(results, losses=FALLING, steps=1000, images=12, box="0.5 0.5 0.5 0.5"):
    label("d", range(images), box)
    cfg = load_config(None, ["MODEL.WEIGHT", "start.pth", "INPUT.MIN_SIZE_TEST", 64])
    tables = [read_entry(str(Path("d").absolute()))]
    scores = {"val": {task: {"AP": ap} for task, ap in results.items()}} if results else {}
    return Outcome(cfg, steps, scores, losses, tables, {"val": Path("segm.json")})


@pytest.mark.parametrize(
    "facts, cause",
    [
        ({"steps": 30}, "only 30 step(s)"),
        ({"losses": RISING}, "The loss rose again"),
        ({"losses": FLAT}, "The loss hardly fell"),
        ({"box": "0.5 0.5 0.0625 0.0625"}, "only 4.0 pixels wide"),
        ({"images": 3}, "Only 3 training image(s)"),
        ({}, "The labels may not fit the images"),
    ],
)
def test_each_cause_of_an_ap_near_0_is_named_alone(facts, cause):
    found = diagnose(outcome({"bbox": 0.004}, **facts))
    assert found.symptom == "The bbox AP on val is 0.004."
    assert len(found.causes) == 1 and cause in found.causes[0]


@pytest.mark.parametrize(
    "counts, symptom",
    [("`0", "All masks on val are empty."), ("448", "The segm AP on val is 0.000.")],
)
def test_empty_masks_are_told_from_wrong_ones(counts, symptom):
    Path("segm.json").write_text(json.dumps([{"segmentation": {"size": [4, 4], "counts": counts}}]))
    found = diagnose(outcome({"bbox": 0.6, "segm": 0.0}))
    assert found.symptom == symptom and "masks were not" in found.causes[0]


def test_a_run_that_learned_gets_no_diagnosis():
    assert diagnose(outcome({"bbox": 0.3, "segm": -1}, FLAT, steps=30, images=3)) is None
    assert diagnose(outcome({})) is None
    assert "did not fall" in diagnose(outcome({}, RISING)).symptom
