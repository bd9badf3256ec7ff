"""With the real libraries, offline."""

import os
import shutil
import sys
import threading

import numpy as np
import pytest
from tiny import tiny_config

from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.reporting.sinks import Tracker


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")},
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


@pytest.mark.slow
def test_mlflow_follows_one_run_across_a_resume(shapes, tmp_path):
    client = pytest.importorskip("mlflow").MlflowClient()
    for steps in (1, 2):
        settings = {"OUTPUT_DIR": str(tmp_path / "run"), "SOLVER.MAX_ITER": steps}
        train(tiny_config(settings=shapes | settings | {"TRACKERS": "mlflow"}), 0, False)
    (run,) = client.search_runs([client.get_experiment_by_name("maskrcnn-benchmark").experiment_id])
    id = run.info.run_id
    assert run.info.status == "FINISHED" and run.data.params["SOLVER.BASE_LR"] == "0.001"
    for name in ("loss", "val/segm/AP"):
        assert [point.step for point in client.get_metric_history(id, name)] == [1, 2]
    assert len(client.list_artifacts(id, "val/truth_and_prediction_1")) == 2


def test_mlflow_takes_any_name_and_its_loss_does_not_end_training(tmp_path, caplog):
    client = pytest.importorskip("mlflow").MlflowClient()
    tracker = Tracker("mlflow", tmp_path, 0, {})
    tracker.write(1, {"val/AR@100": 0.5, "val/AP_<猫>" + "é" * 300: 0.25})
    tracker.close()
    id = (tmp_path / "mlflow_run_id").read_text()
    assert sorted(client.get_run(id).data.metrics.values()) == [0.25, 0.5]
    tracker = Tracker("mlflow", tmp_path, 1, {})
    shutil.rmtree(next((tmp_path / "store").glob(f"*/{id}")))
    for step in (2, 3):
        tracker.write(step, {"loss": 1.0})
    tracker.close()
    assert caplog.text.count("mlflow failed") == 1
    with pytest.raises(InputError, match="delete .*mlflow_run_id"):
        Tracker("mlflow", tmp_path, 3, {})


def test_a_server_that_does_not_answer_does_not_hold_up_training(tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    tracker = Tracker("mlflow", tmp_path, 0, {})
    is_back, steps = threading.Event(), []

    def log_batch(client, id, metrics):
        assert is_back.wait(60)
        steps.append(metrics[0].step)

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", log_batch)
    for step in (1, 2):
        tracker.write(step, {"loss": 1.0})
    assert not steps
    is_back.set()
    tracker.close()
    assert steps == [1, 2]


def test_wandb_keeps_its_id_only_when_resuming(tmp_path, caplog):
    wandb = pytest.importorskip("wandb")
    ids = []
    try:
        for start in (0, 1, 0):
            tracker = Tracker("wandb", tmp_path, start, {"SOLVER.BASE_LR": 0.125})
            tracker.write(start + 1, {"val/bbox/AP": 0.4375})
            tracker.write_picture(start + 1, "val/picture", np.full((8, 8, 3), 99, np.uint8))
            tracker.close()
            ids.append((tmp_path / "wandb_run_id").read_text())
    finally:
        wandb.teardown()
    assert ids[0] == ids[1] != ids[2] and "wandb failed" not in caplog.text
    logs = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {log.stem for log in logs} == {f"run-{id}" for id in ids}
    for log in logs:
        assert all(word in log.read_bytes() for word in (b"val/bbox/AP", b"0.4375", b"BASE_LR"))
        assert list(log.parent.rglob("*.jpg"))


@pytest.mark.parametrize(
    ("name", "switch", "off"),
    [("wandb", "WANDB_ERROR_REPORTING", "false"), ("mlflow", "MLFLOW_DISABLE_TELEMETRY", "true")],
)
def test_telemetry_is_off_before_the_import(tmp_path, monkeypatch, name, switch, off):
    monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delenv(switch)
    with pytest.raises(InputError, match=rf"pip install .\.\[{name}\]"):
        Tracker(name, tmp_path, 0, {})
    assert os.environ[switch] == off
