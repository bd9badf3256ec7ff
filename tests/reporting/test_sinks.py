import json
import math
from contextlib import closing

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.reporting.history import read_summary, write_summary
from maskrcnn_benchmark.reporting.sinks import MetricsFile, TensorBoardSink


def rows(folder):
    lines = (folder / "metrics.jsonl").read_bytes().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def run(sink, folder, start, end, loss):
    with closing(sink(folder, start)) as opened:
        for iteration in range(start + 1, end + 1):
            opened.write(iteration, {"loss": loss})


def test_rows_are_strict_json_and_readable_at_once(tmp_path):
    with closing(MetricsFile(tmp_path / "run", 0)) as sink:
        sink.write(1, {"loss": 0.1 + 0.2, "lr": np.float32(0.5), "données/AP": torch.tensor(1.0)})
        sink.write(2, {"loss": math.nan, "lr": -math.inf})
        assert rows(tmp_path / "run") == [
            {"iteration": 1, "loss": 0.1 + 0.2, "lr": 0.5, "données/AP": 1.0},
            {"iteration": 2, "loss": None, "lr": None},
        ]


@pytest.mark.parametrize(("start", "losses"), [(0, [2, 2, 2, 2]), (2, [1, 1, 2, 2])])
def test_resuming_replaces_later_rows(tmp_path, start, losses):
    run(MetricsFile, tmp_path, 0, 6, loss=1)
    run(MetricsFile, tmp_path, start, 4, loss=2)
    assert rows(tmp_path) == [{"iteration": i, "loss": loss} for i, loss in enumerate(losses, 1)]


def test_a_line_torn_anywhere_is_dropped(tmp_path):
    line = '{"iteration":2,"é":1.5}'.encode()
    for tail in [*(line[:length] for length in range(len(line))), b"\0" * 9]:
        (tmp_path / "metrics.jsonl").write_bytes(b'{"iteration":1}\n' + tail)
        run(MetricsFile, tmp_path, 2, 3, loss=1)
        assert [row["iteration"] for row in rows(tmp_path)] == [1, 3]


def test_tensorboard_shows_one_curve_after_resuming(tmp_path):
    run(TensorBoardSink, tmp_path, 0, 6, loss=1)
    (first,) = (tmp_path / "tensorboard").iterdir()
    first.rename(first.with_name("events.out.tfevents.0"))  # Files are read in order of name.
    run(TensorBoardSink, tmp_path, 2, 4, loss=2)
    points = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(point.step, point.value) for point in points] == [(1, 1), (2, 1), (3, 2), (4, 2)]


def test_a_summary_is_read_back(tmp_path):
    results = {"val": {"segm": {"AP": np.float32(0.25), "APs": math.nan}}}
    write_summary(tmp_path / "run", status="completed", iteration=7, results=results)
    assert read_summary(tmp_path / "run") == {
        "status": "completed",
        "iteration": 7,
        "results": {"val": {"segm": {"AP": 0.25, "APs": None}}},
    }


def test_a_failed_write_leaves_the_old_summary(tmp_path):
    write_summary(tmp_path, status="completed")
    with pytest.raises(AttributeError):
        write_summary(tmp_path, status=object())
    assert read_summary(tmp_path) == {"status": "completed"}
    assert [path.name for path in tmp_path.iterdir()] == ["summary.json"]


@pytest.mark.parametrize("content", [None, b"", b'{"status": ', b"[]", b'{"a": "\xe9"}'])
def test_a_missing_or_damaged_summary_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "summary.json").write_bytes(content)
    with pytest.raises(InputError, match="summary.json"):
        read_summary(tmp_path)
