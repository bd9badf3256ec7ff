"""`--data` given several times."""

import json
from pathlib import Path

import pytest
from noise_data import SMALL, label
from tiny import words

from maskrcnn_benchmark import fit
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.given_data import GivenData
from maskrcnn_benchmark.reporting.history import read_summary


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    """`old` has splits and two classes. `new` has none, and numbers its classes otherwise."""
    monkeypatch.chdir(tmp_path)
    label("old/train", range(4), seed="old")
    label("old/val", range(4, 6), seed="old")
    label("new", range(10), seed="new")
    Path("old/classes.txt").write_text("nucleus\ndebris\n")
    Path("new/classes.txt").write_text("spindle\nnucleus\n")


def entries(data, key):
    settings = GivenData.at(data, load_config()).training_settings()
    return [str(Path(entry).relative_to(Path.cwd())) for entry in settings[f"DATASETS.{key}"]]


def test_each_set_keeps_its_own_splits():
    assert entries(["old", "new", "./old/"], "TRAIN") == ["old#train", "new"]
    assert entries(["old", "new"], "TEST") == ["old#val", "new"]


def test_a_path_that_is_only_a_validation_split_is_not_trained_on():
    assert entries(["old/val", "new"], "TRAIN") == ["new"]
    assert entries(["old/val", "new"], "TEST") == ["old/val"]


@pytest.mark.parametrize("given", ["old new", "--data old --data new", "old --strict new SEED 1"])
def test_check_takes_several(maskrcnn, given):
    code, printed = maskrcnn("check", "--json", *given.split())
    sets = json.loads(printed)["sets"]
    assert code == 0
    assert {one["name"]: one["contents"]["images"] for one in sets} == {
        "train": 4,
        "train_2": 10,
        "val": 2,
    }
    lacking = [f["cases"] for f in sets[0]["findings"] if "lacks classes" in f["what"]]
    assert lacking == [["spindle"], ["debris"]]


@pytest.mark.slow
def test_a_run_joins_classes_by_name_and_is_found_again(maskrcnn):
    command = ("train", "--data", "old", "--data", "new", *words(SMALL))
    assert maskrcnn(*command)[0] == 0
    results = read_summary("runs/old+new")["results"]
    by_class = {name: [k for k in own["bbox"] if "/" in k] for name, own in results.items()}
    assert by_class == {"val": ["AP/nucleus"], "val_2": ["AP/spindle"]}
    code, printed = maskrcnn(*command)
    assert code == 0 and "already complete" in printed

    longer = fit(["old", Path("new")], overrides=SMALL | {"SOLVER.MAX_ITER": 6})
    assert longer.class_names == ["nucleus", "debris", "spindle"]
    assert [run.name for run in Path("runs").iterdir()] == ["old+new"]
    assert read_summary("runs/old+new")["iteration"] == 6

    tested = ("test", "runs/old+new", "--data", "old", "--data", "new", "--label-images", 0)
    assert maskrcnn(*tested, "--output", "scores")[0] == 0
    assert list(read_summary("scores")["trained_images"].values()) == [0, 0]
