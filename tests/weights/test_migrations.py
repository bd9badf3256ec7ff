"""What both earlier releases stored is converted as it is read, and then works as it did."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from commands import CHECKOUT, rows

from maskrcnn_benchmark.config.conventions import ORIGINAL_PASTING
from maskrcnn_benchmark.config.defaults import DEFAULTS
from maskrcnn_benchmark.config.imports import NAMES_CODE
from maskrcnn_benchmark.engine.detector import Detector
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.reporting.history import read_summary, saved_config
from maskrcnn_benchmark.weights.migrations import migrate_checkpoint, migrate_onnx_metadata
from maskrcnn_benchmark.weights.storage import read_checkpoint

FIXTURES = CHECKOUT / "tests/fixtures"
TRUST = "DATASETS.TRUST_PRELABELS"


@pytest.fixture(params=["format_1", "format_1_second"])
def stored(request, tmp_path, monkeypatch):
    """The fixture's checkpoint as it is stored. The test runs beside a copy of its folder."""
    shutil.copytree(FIXTURES / request.param / "run", tmp_path / "run")
    shutil.copytree(FIXTURES / "format_1/shapes", tmp_path / "shapes")
    monkeypatch.chdir(tmp_path)
    return torch.load("run/model_final.pth", weights_only=True)


def test_it_is_read_in_todays_form(stored):
    read = read_checkpoint(Path("run/model_final.pth"))
    assert (stored["format_version"], read["format_version"]) == (1, 2)
    assert read["config"].keys() == DEFAULTS.keys() - set(NAMES_CODE)
    shared = read["config"].keys() & stored["config"].keys()
    assert {key for key in shared if read["config"][key] != stored["config"][key]} == set()
    assert read["config"][TRUST] and not read["config"]["INPUT.FAST_TRAIN"]
    assert saved_config(Path("run")).DATASETS.TRUST_PRELABELS
    assert read["trainer"]["max_iter"] == stored["iteration"]
    assert read["trainer"]["ranking"] == stored["trainer"].get("ranking", "mAP")
    assert migrate_checkpoint(read) is read


@pytest.mark.slow
def test_it_predicts_what_it_did(stored):
    recorded = json.loads(Path("run/inference/val/bbox.json").read_text())
    image = json.loads(Path("shapes/annotations/instances_val.json").read_text())["images"][0]
    wanted = [one["score"] for one in recorded if one["image_id"] == image["id"]]
    detector = Detector.load("run/model_final.pth", device="cpu")
    found = detector.predict(Path("shapes/val", image["file_name"]), 0)
    assert wanted and sorted(found.scores) == pytest.approx(sorted(wanted), abs=1e-4)
    assert list(detector.thresholds.values()) == stored.get("thresholds", [])


def test_it_is_reported(stored, maskrcnn):
    scores = read_summary("run")
    code, text = maskrcnn("report", "run")
    assert code == 0, text
    ap = scores.get("best", scores["results"])["val"]["bbox"]["AP"]
    assert f"{ap:.3f}" in Path("run/report.html").read_text()


@pytest.mark.slow
def test_it_is_complete_until_it_is_lengthened(stored, maskrcnn):
    command = "train", "--config-file", shutil.copy("run/config.yml", "copy.yml")
    code, text = maskrcnn(*command)
    assert code == 0 and "already complete" in text, text
    last = stored["iteration"]
    code, text = maskrcnn(*command, "--skip-test", "SOLVER.MAX_ITER", last + 1)
    assert code == 0 and f"Resuming after step {last}" in text, text
    after = torch.load("run/model_final.pth", weights_only=True)
    assert after["format_version"] == 2 and after["config"][TRUST]
    assert [change["key"] for change in after["changes"]] == ["SOLVER.MAX_ITER"]
    assert after["iteration"] == rows("run")[-1]["iteration"] == last + 1


@pytest.mark.parametrize(("status", "last"), [("completed", 7), ("", math.inf)])
def test_the_length_of_a_run_that_counted_epochs_is_known_once_it_has_ended(status, last):
    old = {"format_version": 1, "iteration": 7, "config": {"SOLVER.MAX_EPOCHS": 2}}
    old["trainer"] = {"status": status, "hooks": {}}
    assert migrate_checkpoint(old)["trainer"]["max_iter"] == last


def test_torchvisions_classes_mean_its_pasting_only_in_files_that_do_not_say():
    names = ["person", "N/A 12"]
    old = migrate_checkpoint({"format_version": 1, "class_names": names})
    assert old["conventions"] == {ORIGINAL_PASTING: True}
    assert "conventions" not in migrate_checkpoint({"format_version": 2, "class_names": names})
    metadata = {"class_names": json.dumps(names)}
    assert migrate_onnx_metadata(metadata)["original_pasting"] == "true"
    stated = metadata | {"original_pasting": "false"}
    assert migrate_onnx_metadata(stated)["original_pasting"] == "false"


def test_entries_of_the_wrong_kind_are_one_clear_error(tmp_path):
    torch.save({"format_version": 1, "model": {"a": torch.ones(1)}, "trainer": 3}, tmp_path / "a")
    with pytest.raises(InputError, match="is damaged"):
        read_checkpoint(tmp_path / "a")
