"""Wrong paths and overrides are refused before torch loads, and doubtful ones are let through."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import maskrcnn_benchmark

REFUSED = {
    "train --data absent": "absent does not exist",
    "train --data absent#val": "absent#val does not exist",
    "train --config-file absent.yaml": "absent.yaml is neither a config file",
    "train --data pets SOLVER.MAX_ITR 3": "SOLVER.MAX_ITR is not a config key",
    "train --config-file quickstart SOLVER.MAX_ITER many": "SOLVER.MAX_ITER must be",
    "train SEED=1": "with a space",
    "test absent.pth": "absent.pth does not exist",
    "test absent.onnx": "absent.onnx is not a file",
    "test --ckpt absent.pth": "absent.pth does not exist",
    "test --results absent.json --data pets": "absent.json does not exist",
    "test model.pth --data absent": "absent does not exist",
    "predict absent.pth pets --output out": "absent.pth does not exist",
    "predict model.pth absent.jpg --output out": "absent.jpg does not exist",
    "predict model.pth pets --output out SEED": "KEY VALUE pairs",
    "export absent.pth --output a.onnx": "absent.pth does not exist",
    "export model.pth --output a.onnx --image absent.jpg": "absent.jpg does not exist",
    "check pets absent": "absent does not exist",
    "convert absent --format coco --output out": "absent does not exist",
    "report absent": "absent has neither",
    "benchmark SEEED 1": "SEEED is not a config key",
    "demo SEEED 1": "SEEED is not a config key",
    "mlperf --config-file absent --output out": "absent is neither a config file",
}
LET_THROUGH = [
    "train --data pets#val --data ~/pets SOLVER.MAX_ITER 3",
    "train --config-file quickstart DATASETS.TRAIN coco_2017_train",
    "train IMPORTS mine.py MINE.KEY 1",
    "test hf://owner/name --tiles",
    "test detectron2://COCO-Detection/faster_rcnn_R_50_FPN_3x MODEL.ROI_HEADS.SCORE_THRESH_TEST 1",
    "test theirs/model.pth MODEL.ROI_HEADS.SCORE_THRESH_TEST 1",
    "predict model.pth absent.jpg pets --output out",
]
SCRIPT = """
import contextlib, io, json, sys
from maskrcnn_benchmark import cli
from maskrcnn_benchmark.cli.early_checks import check_arguments

refused, let_through = json.loads(sys.argv[1])
outcomes = {}
for line in refused:
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            cli.main(line.split())
        except SystemExit as stop:
            outcomes[line] = [stop.code, errors.getvalue(), "torch" in sys.modules]
for line in let_through:
    check_arguments(cli.parse(line.split()))
print(json.dumps(outcomes))
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("early")
    for name in ("pets", "theirs"):
        (folder / name).mkdir()
    for name in ("model.pth", "theirs/model.pth", "theirs/config.yaml"):
        (folder / name).touch()
    root = Path(maskrcnn_benchmark.__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, json.dumps([list(REFUSED), LET_THROUGH])],
        cwd=folder,
        env=os.environ | {"HOME": str(folder), "PYTHONPATH": str(root)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("line", REFUSED)
def test_a_wrong_argument_is_refused_before_torch_loads(outcomes, line):
    code, errors, has_loaded_torch = outcomes[line]
    assert code == 2
    assert REFUSED[line] in errors
    assert not has_loaded_torch
