import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from commands import CHECKOUT, ENVIRONMENT, free_port, rows
from tiny import THIN, tiny_config, words

from maskrcnn_benchmark.config.scaling import rescaled
from maskrcnn_benchmark.engine.steps.plain import Step
from maskrcnn_benchmark.weights import checkpointer
from maskrcnn_benchmark.weights.run_folder import RunFolder

pytestmark = pytest.mark.slow

MODEL = "--config-file", "e2e_mask_rcnn_R_18_FPN_1x"


@pytest.fixture
def train(maskrcnn, shapes, tmp_path):
    def run(settings=None, folder="run", test=False):
        usual = {"OUTPUT_DIR": tmp_path / folder, "SOLVER.CHECKPOINT_PERIOD": 2}
        flags = [] if test else ["--skip-test"]
        return maskrcnn("train", *MODEL, *flags, *words(THIN | shapes | usual | (settings or {})))

    return run


def load(path):
    return torch.load(path, weights_only=True)


def assert_same_run(first, second):
    found, expected = (load(folder / "model_final.pth")["model"] for folder in (first, second))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    losses = [[(row["iteration"], row["loss"]) for row in rows(f)] for f in (first, second)]
    assert losses[0] == losses[1] != []


def checkpoints(folder):
    return sorted(path.stem.removeprefix("model_") for path in folder.glob("*.pth"))


def at_step(monkeypatch, step, action):
    """Run `action` during the given call of the training step."""
    calls, update = [], Step.update

    def counted(self):
        calls.append(self)
        update(self)
        if len(calls) == step:
            action()

    monkeypatch.setattr(Step, "update", counted)


@pytest.mark.parametrize(
    ("number", "settings"),
    [
        (signal.SIGTERM, {"DTYPE": "bfloat16", "SOLVER.OPTIMIZER": "adamw"}),
        (signal.SIGUSR1, {"SOLVER.ACCUMULATE_STEPS": 2, "MODEL.RESNETS.NORM": "BN"}),
        (signal.SIGINT, {"DETERMINISTIC": True, "DATALOADER.NUM_WORKERS": 2}),
    ],
)
def test_a_signal_saves_and_the_same_command_goes_on(
    train, tmp_path, monkeypatch, number, settings
):
    settings = settings | {"SOLVER.LOG_PERIOD": 4, "SOLVER.MAX_ITER": 5}
    train(settings, "whole")
    handler = signal.getsignal(number)
    at_step(monkeypatch, 3, lambda: os.kill(os.getpid(), number))
    code, _ = train(settings)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (code, summary["status"], summary["iteration"]) == (128 + number, "interrupted", 3)
    assert signal.getsignal(number) == handler
    assert checkpoints(tmp_path / "run") == ["0000002", "0000003"]
    (tmp_path / "run").rename(tmp_path / "moved")
    code, text = train(settings, "moved")
    assert code == 0 and "Resuming after step 3" in text and "Settings changed" not in text
    assert_same_run(tmp_path / "moved", tmp_path / "whole")


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    weight = max(load(path)["model"].values(), key=torch.numel)
    data[data.index(bytes(weight.untyped_storage())[:64])] ^= 1
    path.write_bytes(data)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(train, tmp_path):
    train(folder="whole")
    damages = [
        flip_a_byte,
        os.remove,
        lambda path: os.truncate(path, 5000),
        lambda path: os.truncate(path, 0),
    ]
    for number, damage in enumerate(damages):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(number))
        (folder / "model_final.pth").unlink()
        (folder / "last_checkpoint").write_text(str(folder / "model_0000004.pth"))
        damage(folder / "model_0000004.pth")
        code, text = train(folder=folder)
        assert code == 0 and "Falling back" in text and "Resuming after step 2" in text
        assert_same_run(folder, tmp_path / "whole")

    (folder / "last_checkpoint").write_bytes(bytes(40))
    assert "Resuming after step 4" in train(folder=folder)[1]
    for path in folder.glob("*.pth"):
        path.write_text("<Error>NoSuchKey</Error>")
    code, text = train(folder=folder)
    assert code == 2 and "no earlier checkpoint" in text


def test_a_full_disk_loses_no_checkpoint(train, tmp_path):
    train({"SOLVER.MAX_ITER": 2})
    before = {path: path.read_bytes() for path in (tmp_path / "run").glob("*.pth")}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (min(map(len, before.values())) // 2, limits[1]))
    try:
        code, text = train({"SOLVER.KEEP_CHECKPOINTS": 1})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 1 and f"model_final.pth: {os.strerror(errno.EFBIG)}" in text
    assert before == {path: path.read_bytes() for path in (tmp_path / "run").glob("*.pth")}
    assert not list((tmp_path / "run").glob(".*.tmp"))
    assert "Resuming after step 2" in train()[1]


def test_a_slow_write_holds_the_weights_of_its_own_step(train, tmp_path, monkeypatch):
    train({"SOLVER.MAX_ITER": 2}, "short")
    write, passed = checkpointer.write_checkpoint, []
    at_step(monkeypatch, 3, lambda: passed.append(True))

    def late(path, contents):
        for _ in range(3000):
            if passed:
                return write(path, contents)
            time.sleep(0.01)
        raise AssertionError("training waited for the write")

    monkeypatch.setattr(checkpointer, "write_checkpoint", late)
    assert train()[0] == 0
    found, expected = (load(tmp_path / f / "model_0000002.pth")["model"] for f in ("run", "short"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_last_and_the_best_are_kept(train, tmp_path, monkeypatch):
    scores = iter([0.1, 0.4, 0.2, 0.3])
    monkeypatch.setattr(
        "maskrcnn_benchmark.engine.hooks.saving.main_score", lambda *_: ("s", next(scores))
    )
    settings = {"SOLVER.KEEP_CHECKPOINTS": 2, "SOLVER.TEST_PERIOD": 3, "SOLVER.MAX_ITER": 9}
    train(settings, test=True)
    folder = tmp_path / "run"
    assert checkpoints(folder) == ["0000006", "0000008", "best", "final"]
    sixth = load(folder / "model_0000006.pth")["model"]
    (folder / "model_0000001.pth").write_text("somebody else's")
    scores = iter([0.2, 0.3])
    train(settings | {"SOLVER.MAX_ITER": 12})
    assert checkpoints(folder) == ["0000001", "0000010", "0000012", "best", "final"]
    best = load(folder / "model_best.pth")
    assert (best["iteration"], best["score"]) == (6, {"s": 0.4})
    torch.testing.assert_close(best["model"], sixth, rtol=0, atol=0)


def test_a_fault_in_evaluation_loses_no_step(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("maskrcnn_benchmark.engine.evaluator.score", lambda *a, **k: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train({"SOLVER.TEST_PERIOD": 3})
    assert "Resuming after step 3" in train()[1]


def test_a_new_run_leaves_the_files_of_an_earlier_one(train, tmp_path):
    train()
    folder = tmp_path / "run"
    before = (folder / "model_final.pth").read_bytes()
    (folder / "last_checkpoint").unlink()
    code, text = train({"MODEL.WEIGHT": folder / "model_final.pth", "SOLVER.MAX_ITER": 1})
    assert code == 0 and "Starting a new run" in text
    assert (folder / "earlier_run_1/model_final.pth").read_bytes() == before
    assert len(rows(folder / "earlier_run_1")) == 4 and len(rows(folder)) == 1


def test_changed_settings_apply_or_are_refused(train, tmp_path):
    train({"SOLVER.MAX_ITER": 2, "SEED": -1})
    for key, value in {
        "MODEL.RPN.ANCHOR_SIZES": (8, 16, 32, 64, 128),
        "INPUT.PIXEL_MEAN": [1.0, 2.0, 3.0],
        "MODEL.BOX_CONVENTION": "continuous",
        "SOLVER.OPTIMIZER": "adamw",
    }.items():
        code, text = train({key: value})
        assert code == 2 and key in text.splitlines()[-1]
    code, text = train({"SOLVER.BASE_LR": 0.002, "SOLVER.STEPS": (3,), "SEED": -1})
    assert code == 0 and "SOLVER.BASE_LR 0.001 -> 0.002" in text and "  SEED" not in text
    assert [row["lr"] for row in rows(tmp_path / "run")[2:]] == pytest.approx([0.002, 0.0002])


def test_running_out_of_memory_names_the_batch(train, monkeypatch):
    at_step(monkeypatch, 2, lambda: torch.empty(2**60, dtype=torch.uint8))
    code, text = train()
    assert code == 1
    for part in ("memory at step 2", "2 images of up to 64x64", ".png", "SOLVER.ACCUMULATE_STEPS"):
        assert part in text.splitlines()[-1].replace(".jpg", ".png")


def test_a_loss_scale_that_keeps_halving_stops_the_run(train, monkeypatch):
    monkeypatch.setattr("maskrcnn_benchmark.engine.steps.plain._FIRST_LOSS_SCALE", 2.0**-9)
    update = Step.update

    def overflowing(self):
        self.parameters[-1].grad.fill_(torch.inf)
        update(self)

    monkeypatch.setattr(Step, "update", overflowing)
    code, text = train({"DTYPE": "float16", "MODEL.MASK_ON": False})
    assert code == 1 and "By step 2, the gradients of the loss overflowed" in text


def test_the_schedule_follows_the_batch(train, tmp_path):
    settings = {
        "SOLVER.REFERENCE_BATCH": 4,
        "SOLVER.MAX_ITER": 3,
        "SOLVER.STEPS": (2,),
        "SOLVER.WARMUP_ITERS": 0,
    }
    train(settings)
    assert [row["lr"] for row in rows(tmp_path / "run")] == pytest.approx([5e-4] * 4 + [5e-5] * 2)
    code, text = train(settings | {"SOLVER.IMS_PER_BATCH": 1})
    assert code == 2 and "SOLVER.ACCUMULATE_STEPS" in text
    adam = rescaled(tiny_config(settings={"SOLVER.REFERENCE_BATCH": 8, "SOLVER.OPTIMIZER": "adam"}))
    assert (adam.SOLVER.BASE_LR, adam.SOLVER.MAX_ITER) == (5e-4, 16) and rescaled(adam) is adam


def test_a_cap_that_starves_the_heads_is_reported(train):
    crowded = {"SOLVER.IMS_PER_BATCH": 4, "SOLVER.MAX_ITER": 1}
    assert "4 images share 40 proposals" in train(crowded)[1]
    assert "proposals" not in train(crowded | {"MODEL.RPN.FPN_POST_NMS_PER_BATCH": False}, "b")[1]


def test_a_forked_worker_does_not_hold_the_folder(tmp_path):
    read, write = os.pipe()
    if (trainer := os.fork()) == 0:
        with RunFolder(tmp_path).claim():
            if os.fork() == 0:
                os.close(write)
                os.read(read, 1)
            os._exit(0)
    try:
        os.waitpid(trainer, 0)
        (tmp_path / ".model_final.pth.0123456789ab.tmp").touch()
        time.sleep(0.2)
        with RunFolder(tmp_path).claim():
            assert not list(tmp_path.glob(".*.tmp"))
    finally:
        os.close(write)


def test_ranks_hold_their_folder_and_stop_together(train, shapes, tmp_path):
    """Started without a launcher, which would end the second rank itself."""
    settings = THIN | shapes | {"OUTPUT_DIR": tmp_path / "run", "SOLVER.MAX_ITER": 100_000}
    command = [sys.executable, "-m", "maskrcnn_benchmark", "train", *MODEL, *words(settings)]
    for number, codes, status in [
        (signal.SIGTERM, [143, 143], "interrupted"),
        (signal.SIGKILL, [1, -9], "failed"),
    ]:
        group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        options = {
            "cwd": CHECKOUT,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "text": True,
        }
        ranks = [
            subprocess.Popen(command, env=ENVIRONMENT | group | {"RANK": r}, **options)
            for r in "01"
        ]
        try:
            assert any("iter: " in line for line in ranks[0].stdout)
            code, text = train()
            assert code == 2 and "Another process is training" in text
            ranks[1].send_signal(number)
            said = ranks[0].communicate(timeout=100)[0]
            assert [rank.wait(100) for rank in ranks] == codes, said
        finally:
            for rank in ranks:
                rank.kill()
        assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == status
    assert "Another rank has ended" in said and "Traceback" not in said
