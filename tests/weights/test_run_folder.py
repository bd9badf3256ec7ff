"""One module names a run's files, and one class finds its checkpoints."""

import ast
import re
from pathlib import Path

import torch

import maskrcnn_benchmark
from maskrcnn_benchmark.utils import run_files
from maskrcnn_benchmark.weights.run_folder import RunFolder

PACKAGE = Path(maskrcnn_benchmark.__file__).parent


def literals_in(file):
    """The strings of a module, apart from its docstrings."""
    nodes = list(ast.walk(ast.parse(file.read_text("utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node for node in nodes if isinstance(node, ast.Constant)]
    return [n.value for n in constants if isinstance(n.value, str) and n not in docstrings]


def test_no_other_module_spells_the_name_of_a_runs_file():
    names = {value for key, value in vars(run_files).items() if key.isupper() and key[0] != "_"}
    names = {name for name in names if isinstance(name, str)}
    # These are also plain words, or parts of other files' names.
    names -= {run_files.BEST_RESULTS, run_files.INFERENCE, run_files.LOCK}
    names |= {run_files.checkpoint_file(name) for name in (run_files.BEST, run_files.FINAL)}
    spelled = "|".join(map(re.escape, names))
    pattern = re.compile(rf"(?<![\w.])(?:{spelled})(?!\.?\w)|^inference(?:/|$)")
    found = [
        f"{file.relative_to(PACKAGE)}: {text}"
        for file in PACKAGE.rglob("*.py")
        if file != Path(run_files.__file__)
        for text in literals_in(file)
        if pattern.search(text)
    ]
    assert len(names) > 20 and found == []


def save(path, iteration):
    torch.save({"model": {"weight": torch.ones(1)}, "iteration": iteration}, path)


def test_the_model_is_the_best_checkpoint_or_else_the_newest(tmp_path):
    folder = RunFolder(tmp_path)
    assert folder.model_path() is None and not folder.has_checkpoint()
    for step in (5, 10):
        save(folder.numbered_checkpoint(step), step)
    assert folder.model_path() == tmp_path / "model_0000010.pth"
    save(folder.best_checkpoint, 5)
    assert folder.model_path() == tmp_path / "model_best.pth"


def test_the_latest_checkpoint_is_the_newest_sound_one(tmp_path):
    folder = RunFolder(tmp_path)
    save(folder.numbered_checkpoint(5), 5)
    folder.numbered_checkpoint(10).write_bytes(b"cut short")
    folder.mark_latest(folder.numbered_checkpoint(10))
    source, checkpoint = folder.read_latest(None)
    assert (source, checkpoint["iteration"]) == (str(folder.numbered_checkpoint(5)), 5)


def test_an_empty_path_is_not_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    RunFolder(".").mark_latest("model_0000005.pth")
    with RunFolder("").claim():
        assert RunFolder(".").has_checkpoint() and not RunFolder("").has_checkpoint()
    assert not Path(".lock").exists()
