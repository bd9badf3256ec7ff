import sys
import textwrap

import pytest
import torch
from commands import branch, final
from tiny import tiny_config

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.engine.report import write_report
from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.errors import InputError, TrainingError
from maskrcnn_benchmark.extend import HOOKS, TRANSFORMS, Hook


def module(path, code):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(code))
    return path


def test_imports_are_relative_to_their_file_add_up_and_run_once(tmp_path, capsys):
    module(tmp_path / "a/json.py", "print('ran')\nCONFIG_KEYS = {'A': {'RATE': 0.5}}")
    module(tmp_path / "b/my_neighbour.py", "NAME = 'x'")
    module(tmp_path / "b/json.py", "from my_neighbour import NAME\nCONFIG_KEYS = {'B': NAME}")
    module(tmp_path / "a/base.yaml", "A: {RATE: 1}\nIMPORTS: json.py")
    file = module(tmp_path / "b/run.yaml", "_BASE_: ../a/base.yaml\nIMPORTS: [json.py, math]")
    cfg = load_config(file, ["B", "010"])
    assert (cfg.A.RATE, cfg.B) == (1.0, "010")
    wanted = str(tmp_path / "a/json.py"), str(tmp_path / "b/json.py"), "math"
    assert wanted == cfg.IMPORTS
    assert load_config(module(tmp_path / "saved.yml", cfg.dump())) == cfg
    assert capsys.readouterr().out == "ran\n" and hasattr(sys.modules["json"], "loads")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("absent.py", "does not exist"),
        ("no_such.module", "not an installed module"),
        ("folder/name", "ending in .py"),
        ("clash.py", "SOLVER in CONFIG_KEYS is built in"),
    ],
)
def test_a_bad_import_names_its_cause(tmp_path, entry, message):
    module(tmp_path / "clash.py", "CONFIG_KEYS = {'SOLVER': 1}")
    with pytest.raises(InputError, match=message):
        load_config(module(tmp_path / "run.yaml", f"IMPORTS: [{entry}]"))


class Counter(Hook):
    def __init__(self, by):
        self.by, self.total = by, 0

    def after_step(self, trainer, record):
        self.total += self.by

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


@pytest.mark.slow
def test_hooks_and_transforms_apply_and_resume(shapes, tmp_path, monkeypatch):
    seen = []

    def noting(image, target):
        seen.append(len(target))
        return image, target

    monkeypatch.setitem(HOOKS, "count", lambda cfg: [Counter(1), Counter(10)])
    monkeypatch.setitem(TRANSFORMS, "note", lambda cfg: noting)
    settings = shapes | {"SOLVER.HOOKS": "count", "INPUT.TRANSFORMS": "note"}
    settings |= {"SOLVER.CHECKPOINT_PERIOD": 3}
    train(tiny_config(settings=settings | {"OUTPUT_DIR": tmp_path / "a"}), 0, False)
    assert len(seen) == 8
    resumed = branch(tmp_path / "a", 3, tmp_path / "b")
    train(tiny_config(settings=settings | {"OUTPUT_DIR": resumed}), 0, False, True)
    states = final(resumed)["trainer"]["hooks"].values()
    assert [state["total"] for state in states if "total" in state] == [4, 40]


@pytest.mark.slow
def test_state_that_could_not_be_loaded_is_refused_before_training(shapes, tmp_path, monkeypatch):
    hook = Counter(1)
    hook.total = tmp_path
    monkeypatch.setitem(HOOKS, "count", lambda cfg: hook)
    cfg = tiny_config(settings=shapes | {"SOLVER.HOOKS": "count", "OUTPUT_DIR": tmp_path})
    with pytest.raises(TrainingError, match="cannot hold the .*Path at .*total"):
        train(cfg, 0, False)


@pytest.mark.slow
def test_neither_a_checkpoint_nor_a_run_folder_runs_code(shapes, tmp_path):
    train(tiny_config(settings=shapes | {"OUTPUT_DIR": tmp_path}), 0, False, True)
    code = module(tmp_path / "strangers.py", "raise SystemExit('ran')")
    checkpoint = final(tmp_path)
    checkpoint["config"]["IMPORTS"] = (str(code),)
    torch.save(checkpoint, tmp_path / "model_final.pth")
    saved = tmp_path / "config.yml"
    saved.write_text(saved.read_text().replace("IMPORTS: []", f"IMPORTS: [{code}]"))
    assert str(code) in saved.read_text()
    assert Detector.load(tmp_path).cfg.IMPORTS == ()
    assert write_report(tmp_path).is_file()
