import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from tiny import tiny_config
from torch import nn
from torch.testing import assert_close

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.solver import make_lr_scheduler, make_optimizer
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.model_info import info_of, set_info
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer


def build(folder, classes=3, inputs=4, optimizer="sgd"):
    cfg = tiny_config(settings={"SOLVER.OPTIMIZER": optimizer, "SOLVER.WARMUP_ITERS": 10})
    predictor = nn.ModuleDict({"cls_score": nn.Linear(5, classes)})
    model = nn.ModuleDict({"body": nn.Linear(inputs, 5), "predictor": predictor})
    solver = make_optimizer(cfg, model)
    return DetectronCheckpointer(cfg, model, solver, make_lr_scheduler(cfg, solver), folder)


def advance(run, steps=2):
    for _ in range(steps):
        for parameter in run.model.parameters():
            parameter.grad = parameter.detach().cos()
        run.optimizer.step()
        run.scheduler.step()


def assert_same_weights(first, second):
    assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.fixture
def saved(tmp_path):
    run = build(tmp_path / "run")
    set_info(run.model, classes=Classes(("cat", "Kühe"), (7, 9)))
    advance(run)
    run.save("model", iteration=2, note="mine")
    return run


@pytest.fixture
def file(saved):
    return Path(saved.save_dir, "model.pth")


def test_a_checkpoint_is_plain_data(file):
    content = torch.load(file, weights_only=True)
    assert {"model", "optimizer", "scheduler", "format_version"} <= content.keys()
    assert content["iteration"] == content["scheduler"]["last_epoch"] == 2
    assert content["config"]["SOLVER.WARMUP_ITERS"] == 10
    assert (content["class_names"], content["class_ids"]) == (["cat", "Kühe"], [7, 9])
    assert (file.parent / "last_checkpoint").read_text() == str(file)


@pytest.mark.parametrize("name", ["model", "later"])
def test_a_failed_save_changes_nothing(saved, file, monkeypatch, name):
    def fill_the_disk(content, stream):
        stream.write(b"half")
        raise OSError("No space left on device")

    before = {path: path.read_bytes() for path in file.parent.iterdir()}
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        saved.save(name)
    assert {path: path.read_bytes() for path in file.parent.iterdir()} == before


def test_other_ranks_write_nothing(tmp_path):
    DetectronCheckpointer(tiny_config(), nn.Linear(1, 1), None, None, tmp_path, False).save("model")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_the_folder_resumes_whatever_weights_are_named(tmp_path, optimizer):
    first, second = (build(tmp_path, optimizer=optimizer) for _ in range(2))
    advance(first)
    first.save("model", iteration=2, note="mine")
    assert second.load("ignored.pth") == {"iteration": 2, "note": "mine"}
    advance(first)
    advance(second)
    assert_same_weights(first.model, second.model)


def test_named_weights_start_a_new_run(saved, file, tmp_path):
    run = build(tmp_path / "new")
    assert "iteration" not in run.load(file)
    assert_same_weights(run.model, saved.model)
    assert run.scheduler.last_epoch == 0
    assert not run.optimizer.state
    assert not info_of(run.model).classes


def test_a_named_file_resumes_on_request(file, tmp_path):
    run = build(tmp_path / "new")
    assert run.load(file, use_latest=False)["iteration"] == run.scheduler.last_epoch == 2
    assert info_of(run.model).classes.ids == (7, 9)


@pytest.mark.parametrize(
    "pointer", [None, b"\xef\xbb\xbfmodel.pth\r\n", rb"C:\runs\one\model.pth"], ids=str
)
def test_a_moved_folder_resumes(file, tmp_path, pointer):
    moved = file.parent.rename(tmp_path / "moved")
    if pointer:
        (moved / "last_checkpoint").write_bytes(pointer)
    assert build(moved).load()["iteration"] == 2


def test_a_checkpoint_in_the_layout_of_the_original_resumes(tmp_path):
    old, new = build(tmp_path), build(tmp_path)
    groups = [{"params": [parameter]} for parameter in old.model.parameters()]
    old.optimizer = torch.optim.SGD(groups, 0.1, momentum=0.9)
    for parameter in old.model.parameters():
        parameter.grad = torch.randn_like(parameter)
    old.optimizer.step()
    content = {
        "model": {f"module.{key}": value for key, value in old.model.state_dict().items()},
        "optimizer": old.optimizer.state_dict(),
        "scheduler": {"last_epoch": 1},
        "iteration": 1,
    }
    torch.save(content, tmp_path / "old.pth")
    assert new.load(tmp_path / "old.pth", use_latest=False) == {"iteration": 1}
    assert_same_weights(new.model, old.model)
    for before, after in zip(old.model.parameters(), new.model.parameters(), strict=True):
        assert torch.equal(new.optimizer.state[after]["momentum_buffer"], before.grad)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("bare.pth", torch.save),
        ("wrapped.ckpt", lambda state, path: torch.save({"state_dict": state}, path)),
        ("bare.safetensors", safetensors.torch.save_file),
    ],
)
def test_weights_alone_load(saved, tmp_path, name, write):
    write(saved.model.state_dict(), tmp_path / name)
    run = build("")
    run.load(tmp_path / name)
    assert_same_weights(run.model, saved.model)


def test_other_classes_get_a_fresh_predictor_only_in_a_new_run(saved, file):
    run = build("", classes=6)
    run.load(file)
    assert run.report.fresh == ["predictor.cls_score.weight", "predictor.cls_score.bias"]
    assert_same_weights(run.model.body, saved.model.body)
    with pytest.raises(InputError, match=r"cls_score.weight of shape \[3, 5\].*\[6, 5\]"):
        build(file.parent, classes=6).load()


def test_a_wrong_shape_is_named_and_changes_nothing(file):
    run = build("", inputs=2)
    before = {key: value.clone() for key, value in run.model.state_dict().items()}
    with pytest.raises(InputError, match=r"model.pth has body.weight of shape \[5, 4\].*\[5, 2\]"):
        run.load(file)
    assert_close(dict(run.model.state_dict()), before, rtol=0, atol=0)


def test_another_optimizer_cannot_resume(file):
    with pytest.raises(InputError, match=r"SOLVER\.OPTIMIZER"):
        build(file.parent, optimizer="adam").load()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data[:-10],
    ],
)
@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_a_damaged_file_is_named(saved, file, suffix, damage):
    path = file.with_suffix(suffix)
    whole = file.read_bytes() if path == file else safetensors.torch.save(saved.model.state_dict())
    path.write_bytes(damage(whole))
    with pytest.raises(InputError, match=f"model{suffix} is cut short"):
        build("").load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([1, 2], "neither a checkpoint nor a state dict"),
        ({"other.weight": torch.ones(1)}, r"None of the tensors.*\(other\)"),
        ({"model": {"body.bias": torch.ones(5)}, "format_version": 99}, "format 99.*Upgrade"),
        ({"model": {"body.bias": torch.ones(5)}, "args": SimpleNamespace()}, "Python objects"),
        (nn.Linear(1, 1), "Python objects.*Linear"),
    ],
)
def test_a_file_of_another_kind_is_explained(tmp_path, content, message):
    torch.save(content, tmp_path / "other.pth")
    with pytest.raises(InputError, match=message):
        build("").load(tmp_path / "other.pth")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.pth does not exist"):
        build(tmp_path).load(tmp_path / "absent.pth")
