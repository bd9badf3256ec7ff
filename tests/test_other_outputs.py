"""`train --json-summary`, `report`, `demo` and `mlperf` leave the user's files alone."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from tiny import THIN, words

from maskrcnn_benchmark.cli import demo, mlperf
from maskrcnn_benchmark.utils.outputs import OutputFolder

pytestmark = pytest.mark.slow

MLPERF = "mlperf --config-file mlperf/retinanet --output out MODEL.DEVICE cpu MLPERF.PLATFORM box"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_summary_and_a_report_replace_only_their_like(maskrcnn, shapes):
    settings = words(THIN | shapes | {"SOLVER.MAX_ITER": 1, "OUTPUT_DIR": "run"})

    def train(copy):
        config = "e2e_mask_rcnn_R_18_FPN_1x"
        return maskrcnn("train", "--config-file", config, "--json-summary", copy, *settings)

    Path("mine.json").write_text("[1]")
    for copy in ("mine.json", "mine.json/inside.json", "."):
        code, said = train(copy)
        assert code == 2 and "--json-summary" in said and not Path("run").exists()
    assert Path("mine.json").read_text() == "[1]"
    for _ in range(2):
        assert train("new/copy.json")[0] == 0
        assert Path("new/copy.json").read_bytes() == Path("run/summary.json").read_bytes()

    for file in (Path("run/report.html"), Path("run/label_errors.csv")):
        written = file.read_bytes()
        file.write_text("mine")
        code, said = maskrcnn("report", "run")
        assert code == 2 and file.name in said and file.read_text() == "mine"
        file.write_bytes(written)
    assert maskrcnn("report", "run", "--label-images", 0)[0] == 0


@pytest.mark.parametrize("name", ["predictions.png", "shapes/train/train_00001.jpg"])
def test_the_demo_replaces_no_picture_of_the_users(maskrcnn, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("mine")
    code, said = maskrcnn("demo", "--output", ".", "MODEL.DEVICE", "cpu")
    assert code == 2 and "--output" in said and Path(name).read_text() == "mine"


def test_a_stopped_demo_leaves_no_half_of_its_data(maskrcnn, monkeypatch):
    def write_half(folder):
        (folder / "half.json").touch()
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(demo, "write_shapes", write_half)
    assert maskrcnn("demo", "--output", ".", "MODEL.DEVICE", "cpu")[0] == 143
    assert not list(Path().rglob("half.json"))


def test_mlperf_locks_its_output_keeps_filled_in_fields_and_stops_its_run(maskrcnn, monkeypatch):
    pytest.importorskip("mlperf_logging")
    with OutputFolder(Path("out/runs/box/retinanet")).claimed():
        code, said = maskrcnn(*MLPERF.split())
    assert code == 2 and "Another command is writing" in said

    launchers = []

    class Launcher(subprocess.Popen):
        def __init__(self, command, **options):
            is_run = "torch.distributed.run" in command
            waiting = [sys.executable, "-c", "import time; time.sleep(60)"]
            super().__init__(waiting if is_run else command, **options)
            if is_run:
                launchers.append(self)
                threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGTERM)).start()

    monkeypatch.setattr(mlperf.subprocess, "Popen", Launcher)
    description = Path("out/systems/box.json")
    description.parent.mkdir(parents=True)
    description.write_text('{"cooling": "air", "number_of_nodes": "9"}')
    assert maskrcnn(*MLPERF.split())[0] == 143
    assert [launcher.returncode for launcher in launchers] == [-signal.SIGTERM]
    system = json.loads(description.read_text())
    assert (system["cooling"], system["number_of_nodes"]) == ("air", "1")
