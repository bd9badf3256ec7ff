import json
import runpy

import pytest


@pytest.fixture(scope="session")
def recorded(shared):
    """The functions of the script that compares with detectron2's numbers, and its cases."""
    return runpy.run_path(str(shared("detectron2/check.py")))


@pytest.fixture(scope="session")
def case(shared):
    return lambda name: json.loads(shared(f"detectron2/cases/{name}.json").read_text())


@pytest.fixture
def their_run(recorded, case, tmp_path):
    """A folder as detectron2's training leaves it, of a Cascade Mask R-CNN with five classes."""
    cascade, folder = case("cascade_mask_r50_fpn"), tmp_path / "output"
    recorded["write_configs"](cascade, folder)
    recorded["write_checkpoint"](folder / "model_final.pth", recorded["make_state"](cascade))
    (folder / "last_checkpoint").write_text("model_final.pth")
    return folder
