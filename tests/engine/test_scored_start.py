"""Starting weights that know the data's classes compete for the best model."""

import shutil
from pathlib import Path

import pytest
import torch
from commands import branch, final, rows
from noise_data import SMALL, label
from tiny import words

from maskrcnn_benchmark import fit
from maskrcnn_benchmark.engine.evaluator import Evaluator
from maskrcnn_benchmark.engine.steps.plain import Step
from maskrcnn_benchmark.reporting.history import read_summary

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A folder with the sets `cells` and `other`, and the run `first` on the cells."""
    folder = tmp_path_factory.mktemp("start")
    for name, classes in (("cells", "cell\n"), ("other", "crack\n")):
        label(folder / name / "train", range(4), seed=name)
        label(folder / name / "val", range(4, 6), seed=name)
        (folder / name / "classes.txt").write_text(classes)
    fit(folder / "cells", folder / "first", overrides=SMALL | {"SOLVER.MAX_ITER": 1})
    return folder


@pytest.fixture
def again(first, tmp_path, monkeypatch):
    """The settings of a second run, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    return SMALL | {"MODEL.WEIGHT": str(first / "first"), "OUTPUT_DIR": "run"}


def scoring(monkeypatch, *values):
    """Give the evaluations these box APs, in turn."""
    remaining = iter(values)
    score = Evaluator.score

    def staged(self, outputs):
        results = score(self, outputs)
        results["val"]["bbox"]["AP"] = next(remaining)
        return results

    monkeypatch.setattr(Evaluator, "score", staged)


def test_a_run_that_gets_worse_hands_back_its_start(first, again, monkeypatch):
    scoring(monkeypatch, 0.6, 0.3, 0.5)
    detector = fit(first / "cells", overrides=again | {"SOLVER.PATIENCE": 1})
    given = final(first / "first")["model"]
    torch.testing.assert_close(detector.model.state_dict(), given, rtol=0, atol=0)
    assert detector.results["val"]["bbox"]["AP"] == 0.6
    summary = read_summary("run")
    assert (summary["best_iteration"], summary["iteration"]) == (0, 4)
    assert summary["results"]["val"]["bbox"]["AP"] == 0.5
    assert "did not improve on the starting weights" in Path("run/log.txt").read_text()
    assert "Of the starting weights" in Path("run/report.html").read_text()


@pytest.mark.parametrize("last, best", [(0.5, 0), (0.7, 4)])
def test_a_resumed_run_still_compares_with_it(maskrcnn, first, again, monkeypatch, last, best):
    command = "train", "--data", first / "cells", *words(again), "SOLVER.EVALUATIONS", 0
    scoring(monkeypatch, 0.6, 0.1, last)
    assert maskrcnn(*command)[0] == 0
    shutil.copy("run/model_best.pth", branch("run", 3, "resumed"))
    code, said = maskrcnn(*command, "OUTPUT_DIR", "resumed")
    assert code == 0 and ("did not improve" in said) == (best == 0)
    assert read_summary("resumed")["best_iteration"] == best
    torch.testing.assert_close(final("resumed")["model"], final("run")["model"], rtol=0, atol=0)


def test_weights_of_other_classes_are_not_scored(first, again):
    fit(first / "other", overrides=again)
    assert [row["iteration"] for row in rows("run", "val/bbox/AP")] == [2, 4]


@pytest.mark.parametrize("switch", ["MODEL.MASK_ON", "MODEL.ROTATED_ON"])
def test_weights_that_lack_a_head_are_not_scored(first, again, tmp_path, switch):
    shutil.copytree(first / "cells", tmp_path / "outlined")
    for file in (tmp_path / "outlined").glob("*/*.txt"):
        file.write_text("0 0.5 0.2 0.8 0.5 0.5 0.8 0.2 0.5\n")
    heads = {"MODEL.MASK_ON": False, "MODEL.ROTATED_ON": False, switch: True}
    fit(tmp_path / "outlined", overrides=again | heads)
    assert [row["iteration"] for row in rows("run", "val/bbox/AP")] == [2, 4]


def test_a_run_that_failed_before_a_step_leaves_nothing_to_set_aside(first, again, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Step, "update", lambda self: 1 / 0)
        fit(first / "cells", overrides=again)
    assert Path("run/model_best.pth").exists()
    fit(first / "cells", overrides=again | {"SOLVER.MAX_ITER": 1})
    assert not Path("run/earlier_run_1").exists()
