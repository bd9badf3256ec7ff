import copy
import logging
import math
import re

import pytest
import torch

from maskrcnn_benchmark.utils.logger import setup_logger
from maskrcnn_benchmark.utils.metric_logger import MetricLogger, SmoothedValue
from maskrcnn_benchmark.utils.timer import Timer, get_time_str


@pytest.fixture
def name():
    yield "sample"
    setup_logger("sample", None, 1)


def test_lines_reach_the_console_and_the_file_once(name, tmp_path, capsys):
    setup_logger(name, tmp_path / "first", 0)
    setup_logger(name, tmp_path / "second", 0)
    logging.getLogger(f"{name}.part").info("été")
    line = capsys.readouterr().out
    assert re.fullmatch(r"[\d-]+ [\d:,]+ sample.part INFO: été\n", line)
    assert (tmp_path / "second/log.txt").read_text("utf-8") == line
    assert (tmp_path / "first/log.txt").read_text() == ""


def test_a_resumed_run_appends(name, tmp_path):
    for _ in range(2):
        setup_logger(name, tmp_path, 0).info("started")
    assert (tmp_path / "log.txt").read_text().count("started") == 2


def test_other_ranks_are_quiet(name, tmp_path, capsys):
    setup_logger(name, tmp_path, 1).info("hello")
    assert capsys.readouterr().out == "" and not list(tmp_path.iterdir())


def test_smoothing_follows_torch():
    values = torch.rand(30, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    series = SmoothedValue(window_size=8)
    assert all(map(math.isnan, (series.median, series.avg, series.global_avg)))
    for count, value in enumerate(values, 1):
        series.update(value)
        window = values[:count][-8:]
        assert series.median == window.median()
        assert series.avg == pytest.approx(window.mean().item())
        assert series.global_avg == pytest.approx(values[:count].mean().item())
    series.update(math.nan)
    assert math.isnan(series.median)


def test_meters_print_in_the_originals_format():
    meters = MetricLogger(delimiter="  ")
    meters.update(loss=torch.tensor(1.0, requires_grad=True), time=2)
    meters.update(loss=2.0)
    assert str(meters) == "loss: 1.0000 (1.5000)  time: 2.0000 (2.0000)"
    assert copy.deepcopy(meters).loss.count == 2
    assert not hasattr(meters, "missing")


def test_timer(monkeypatch):
    monkeypatch.setattr("time.perf_counter", iter([10, 12, 20, 24]).__next__)
    timer = Timer()
    timer.tic()
    first = timer.toc()
    timer.tic()
    second = timer.toc(average=False)
    monkeypatch.undo()
    assert (first, second, timer.total_time, timer.avg_time_str()) == (2, 4, 6, "0:00:03")
    timer.reset()
    assert timer.average_time == 0
    assert get_time_str(3661.5) == "1:01:01.500000"
