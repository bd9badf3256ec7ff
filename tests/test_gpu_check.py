"""The GPU check outlives its stages' faults, and a pack takes what the other machine lacks."""

import importlib
import json
import math
import os
import time

import psutil
import pytest
from commands import CHECKOUT
from packaging.requirements import Requirement

pytestmark = pytest.mark.slow

STAGES = {
    "crashes": "print('last words'); os.abort()",
    "hangs": "save(child=subprocess.Popen(['sleep', '600']).pid); time.sleep(600)",
    "passes": "save(images_per_second=12.5)",
}
PREAMBLE = """
import json, os, pathlib, subprocess, sys, time
def save(**fields):
    pathlib.Path(sys.argv[-1], "findings.json").write_text(json.dumps(fields))
"""


@pytest.fixture
def part(monkeypatch):
    """Import a module of `benchmarks/gpu`."""
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks")
    return lambda name: importlib.import_module(f"gpu.{name}")


@pytest.fixture
def check(part, tmp_path):
    """Run the stages above. Gives those that did not pass, the JSON file's stages, and the log."""
    (tmp_path / "gpu").mkdir()
    (tmp_path / "gpu/__init__.py").touch()
    for name, code in STAGES.items():
        (tmp_path / f"gpu/{name}.py").write_text(PREAMBLE + code)

    def run(deadline=math.inf):
        stages = {name: part("stages").Stage(name, 3 if name == "hangs" else 60) for name in STAGES}
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONUNBUFFERED": "1"}
        results = tmp_path / "results.json"
        with open(tmp_path / "log", "w") as log:
            runner = part("running").Runner("cpu", tmp_path, environment, log, results, deadline)
            unpassed = runner.run(stages)
        return unpassed, json.loads(results.read_text())["stages"], (tmp_path / "log").read_text()

    return run


def test_the_check_goes_on_after_a_crash_and_a_hang(check):
    unpassed, results, log = check()
    assert unpassed == ["crashes", "hangs"]
    assert [result["status"] for result in results.values()] == ["failed", "timed out", "passed"]
    assert results["passes"]["images_per_second"] == 12.5
    assert "last words" in log
    child = results["hangs"]["child"]
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_stage_that_had_no_time_has_not_passed(check):
    unpassed, results, _ = check(deadline=time.monotonic())
    assert unpassed == list(STAGES)
    assert {result["status"] for result in results.values()} == {"not run"}


@pytest.mark.parametrize(
    ("needed", "is_lacking"),
    [
        ("yacs", True),
        ("transformers>=5.22", True),
        ("torch>=2.11,<2.15", False),
        ("huggingface-hub>=1.31", False),
        ("rich>=15", False),
        ("packaging>=24", False),
        ("tomli; python_version < '3.12'", False),
        ("truststore; python_version >= '3.12'", True),
        ("jax; extra == 'all'", False),
    ],
)
def test_a_package_is_lacking_if_absent_or_out_of_bounds(part, tmp_path, needed, is_lacking):
    lines = ["# a remark", "torch==2.11.0+cu130", "transformers==5.17.0", "huggingface_hub==1.33.0"]
    lines += ["Rich", "packaging @ file:///build/packaging", "-e ./project", ""]
    (tmp_path / "packages.txt").write_text("\n".join(lines))
    wheels = part("wheels")
    target = wheels.Target("3.12", "2.28", wheels.read_packages(tmp_path / "packages.txt"))
    assert target.lacks(Requirement(needed)) == is_lacking


def test_another_torch_is_never_packed(part, tmp_path):
    wheels = part("wheels")
    target = wheels.Target("3.12", "2.28", {"torch": "2.4.0"})
    with pytest.raises(SystemExit, match="torch.* is needed, but .* 2.4.0"):
        wheels.fetch_missing(wheels.requirements(), target, tmp_path)
