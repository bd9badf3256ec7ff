import functools
import time

import pytest
import torch
from commands import launch, rows
from mlperf_logs import events, objections
from tiny import THIN, tiny_config, words

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.engine import evaluator, tester
from maskrcnn_benchmark.engine.hooks import mlperf_timing
from maskrcnn_benchmark.engine.loop import Hook
from maskrcnn_benchmark.engine.mlperf import mlperf_test_early_exit
from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.reporting.history import read_summary
from maskrcnn_benchmark.utils.files import resource_dir

pytestmark = pytest.mark.slow

SMALL = {
    "maskrcnn": {"SOLVER.MAX_ITER": 7, "SOLVER.BASE_LR": 0.12, "SOLVER.WARMUP_ITERS": 625},
    "retinanet": {
        "SOLVER.MAX_EPOCHS": 2,
        "INPUT.FIXED_SIZE": (64, 64),
        "MODEL.RESNETS.NUM_GROUPS": 2,
    },
}


@pytest.mark.parametrize("benchmark", SMALL)
def test_two_ranks_write_a_compliant_log(shapes, tmp_path, benchmark):
    settings = (
        THIN | shapes | SMALL[benchmark] | {"OUTPUT_DIR": tmp_path, "MLPERF.DIVISION": "open"}
    )
    name = f"mlperf/{benchmark}"
    printed = launch("tools/train_mlperf.py", "--config-file", name, *words(settings))
    assert printed.count("&&&& MLPERF METRIC THROUGHPUT=") == 1
    log = events(tmp_path)
    values = {entry["key"]: entry["value"] for entry in log}
    assert (values["train_samples"], values["eval_samples"], values["global_batch_size"]) == (
        8,
        5,
        2,
    )
    assert [e["metadata"]["epoch_num"] for e in log if e["key"] == "eval_accuracy"] == [1, 2]
    assert (log[-1]["key"], log[-1]["metadata"]["status"]) == ("run_stop", "aborted")
    assert objections(tmp_path, log, benchmark) == ""

    def stating(changes):
        return [entry | {"value": changes.get(entry["key"], entry["value"])} for entry in log]

    reached = {"BBOX": 0.4, "SEGM": 0.4} if benchmark == "maskrcnn" else 0.4
    for path in (resource_dir("configs") / "mlperf").glob(f"{benchmark}*.yaml"):
        cfg = load_config(path)
        shipped = mlperf_timing.submission(cfg) | mlperf_timing.hyperparameters(cfg, 500)
        assert objections(tmp_path, stating(shipped | {"eval_accuracy": reached}), benchmark) == ""
    assert "eval_accuracy" in objections(tmp_path, stating(shipped), benchmark)


def test_no_data_is_read_before_the_clock_starts(shapes, tmp_path):
    settings = {"OUTPUT_DIR": str(tmp_path), "DATASETS.TRAIN": ["absent.json"]}
    with pytest.raises(ValueError, match="absent.json"):
        train(tiny_config("mlperf/maskrcnn", shapes | settings), 0, False)
    assert [entry["key"] for entry in events(tmp_path)[-3:]] == [
        "init_stop",
        "run_start",
        "run_stop",
    ]


def test_background_scoring_ends_as_synchronous_scoring_does(shapes, tmp_path, monkeypatch):
    """The second scores meet the target, and come only when training has gone on."""
    real, calls, steps = evaluator.Evaluator.score, [], [0]

    def late_score(self, shares):
        calls.append(results := real(self, shares))
        while background and len(calls) == 2 and steps[0] < 12:
            time.sleep(0.01)
        results["val"]["bbox"]["AP"] += len(calls) == 2
        return results

    monkeypatch.setattr(evaluator.Evaluator, "score", late_score)
    monkeypatch.setattr(Hook, "before_step", lambda _, t: steps.__setitem__(0, t.iteration))
    outcomes = []
    for background in (False, True):
        calls.clear()
        folder, steps[0] = tmp_path / str(background), 0
        settings = {"OUTPUT_DIR": str(folder), "TEST.BACKGROUND": background, "SOLVER.MAX_ITER": 30}
        settings |= {"MLPERF.MIN_SEGM_MAP": 0, "SOLVER.WARMUP_METHOD": "linear"}
        train(tiny_config("mlperf/maskrcnn", shapes | settings), 0, False)
        saved, summary = torch.load(folder / "model_final.pth"), read_summary(folder)
        assert (summary["status"], saved["iteration"]) == ("target_reached", 10)
        assert events(folder)[-1]["metadata"]["status"] == "success"
        assert (len(rows(folder)) > 10) == background
        outcomes.append([saved["model"], saved["optimizer"]["state"], summary["results"]])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("iteration", "target", "stops"), [(2, 0, False), (3, 0, True), (3, 0.9, False)]
)
def test_the_references_early_exit(shapes, iteration, target, stops):
    cfg = tiny_config(settings=shapes | {"OUTPUT_DIR": ""})
    model, score = build_detection_model(cfg), functools.partial(tester.test, cfg=cfg)
    assert mlperf_test_early_exit(iteration, 4, score, model, False, 0, target) is stops


@pytest.mark.parametrize("flags", [[], ["--synthetic"]])
def test_benchmark_mode_projects_and_writes_nothing(shapes, tmp_path, maskrcnn, flags):
    data = {} if flags else shapes
    settings = words(THIN | data | {"OUTPUT_DIR": tmp_path, "INPUT.MAX_SIZE_TRAIN": 96})
    code, text = maskrcnn(
        "benchmark", "--config-file", "mlperf/maskrcnn", "--steps", 2, *flags, *settings
    )
    assert code == 0 and "Projected for 14 epochs" in text and not list(tmp_path.iterdir())


def test_two_ranks_go_back_together_and_a_repeat_keeps_the_result(shapes, tmp_path):
    settings = shapes | {"OUTPUT_DIR": str(tmp_path), "SOLVER.MAX_ITER": 12}
    settings |= {"MLPERF.MIN_BBOX_MAP": 0, "MLPERF.MIN_SEGM_MAP": 0, "SOLVER.CHECKPOINT_PERIOD": 5}
    launch("tools/train_mlperf.py", "--config-file", "mlperf/maskrcnn", *words(THIN | settings))
    scored, final = (torch.load(tmp_path / f"model_{name}.pth") for name in ("0000005", "final"))
    torch.testing.assert_close(final["model"], scored["model"], rtol=0, atol=0)
    train(tiny_config("mlperf/maskrcnn", settings), 0, False)
    assert (final["iteration"], events(tmp_path)[-1]["metadata"]["status"]) == (5, "success")
