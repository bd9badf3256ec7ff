import json

import pytest
from tiny import tiny_config

from maskrcnn_benchmark.engine.hooks.profiling import DataWatch
from maskrcnn_benchmark.engine.loop import StepRecord
from maskrcnn_benchmark.engine.training import train


@pytest.mark.slow
def test_a_trace_holds_the_steps_asked_for(shapes, tmp_path):
    settings = {"OUTPUT_DIR": str(tmp_path), "SOLVER.PROFILE_STEPS": 2}
    train(tiny_config(settings=shapes | settings), 0, False, skip_test=True)
    events = json.loads((tmp_path / "trace_rank0.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "maskrcnn::mask_targets" for event in events) == 2


@pytest.mark.parametrize(("waited", "warnings"), [(0.05, 0), (0.5, 1)])
def test_waiting_for_data_is_reported_once(caplog, waited, warnings):
    watch = DataWatch()
    watch.after_step(None, StepRecord(1, {}, 0.1, None, 2, 100.0, 99.0))
    for step in range(2, 200):
        watch.after_step(None, StepRecord(step, {}, 0.1, None, 2, 1.0, waited))
    assert caplog.text.count("DATALOADER.NUM_WORKERS") == warnings
