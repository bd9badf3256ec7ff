import io
import logging
import re
import sys
from contextlib import closing, redirect_stdout

import pytest

from maskrcnn_benchmark.reporting import console
from maskrcnn_benchmark.reporting.console import TrainingConsole, progress
from maskrcnn_benchmark.utils.logger import setup_logger


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        """The lines left after erasing and moving up, as a terminal would."""
        lines, row = [""], 0
        for token in re.findall(r"\x1b\[[?\d;]*[a-zA-Z]|.|\n", self.getvalue()):
            if token == "\n":
                row += 1
                lines += [""] * (row == len(lines))
            elif token == "\x1b[1A":
                row -= 1
            elif token == "\x1b[2K":
                lines[row] = ""
            elif token.isprintable():
                lines[row] += token
        return [line for line in lines if line]


@pytest.fixture
def logger():
    yield setup_logger("test_console", None, 0)
    logging.getLogger("test_console").handlers.clear()


@pytest.fixture
def terminal(monkeypatch):
    for name, value in {"TERM": "xterm", "COLUMNS": "70", "TTY_COMPATIBLE": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(console, "_REDRAW_SECONDS", 0)
    return Terminal()


def test_the_log_line_is_that_of_the_original(logger, capsys):
    with closing(TrainingConsole(logger, 100, 1330)) as training:
        for step in range(1, 31):
            training.record({"loss": step, "loss_mask": 0.25, "time": 0.5, "data": 0.024})
            training.advance(100 + step)
        training.log(130, 0.0071734, 3412.3, 16)
    assert capsys.readouterr().out.split(" INFO: ")[1] == (
        "eta: 0:10:00  iter: 130  loss: 20.0000 (15.5000)  loss_mask: 0.2500 (0.2500)  "
        "time: 0.5000 (0.5000)  data: 0.0240 (0.0240)  lr: 0.007173  max mem: 3412\n"
    )


def test_a_terminal_gets_short_lines_and_the_file_full_ones(logger, terminal, tmp_path):
    setup_logger(logger.name, tmp_path, 0)
    losses = {f"loss_of_head_{number}": 0.25 for number in range(9)}
    with redirect_stdout(terminal), closing(TrainingConsole(logger, 0, 2_700_000)) as training:
        training.record({"loss": 123456.789, **losses, "time": 0.5, "data": 0.024})
        training.log(1_000_000, 1.2345e-5, 3412.3, 1024)
        logger.warning("%d%% of %s", 5, tmp_path / "a\x1bb")
    setup_logger(logger.name, None, 0)  # Closes the file.

    step, warning = terminal.screen()
    assert len(step) <= 100 and re.fullmatch(r"\d\d:\d\d:\d\d ", step[:9])
    assert step[9:] == (
        "step 1000000/2700000  eta 9 days, 20:06:40  loss 1.235e+05  lr 1.23e-05  2048.0 images/s"
    )
    assert warning[9:] == f"WARNING: 5% of {tmp_path}/a\\x1bb"
    step, warning = (tmp_path / "log.txt").read_text().splitlines()
    assert re.fullmatch(r"\d{4}-.* test_console INFO: eta: .*head_8: .*  max mem: 3412", step)
    assert re.match(r"\d{4}-.* test_console WARNING: 5% of ", warning)


def test_log_lines_stay_whole_above_the_bars(logger, terminal):
    with redirect_stdout(terminal):
        with closing(TrainingConsole(logger, 5, 10)) as training:
            training.record({"loss": 1.5, "time": 1, "data": 0})
            training.advance(6)
            for _ in progress("ab", "Scoring [val]"):
                training.log(6, 1.25e-5, 0, 102_400)
            training.total = 20
            training.advance(7)
            *lines, bar = terminal.screen()
        assert sys.stdout is terminal
    assert len(lines) == 2
    assert all(re.fullmatch(r"[\d:]{8} step .* images/s", line) for line in lines)
    assert all(len(line) > 70 for line in lines)  # wider than this terminal
    assert re.fullmatch(r"Training .* 7/20 .* loss 1.5000 *", bar)
    assert "Scoring [val]" in terminal.getvalue() and terminal.screen() == lines


def test_a_failure_in_the_loop_gives_the_terminal_back(terminal):
    with redirect_stdout(terminal):
        with pytest.raises(ZeroDivisionError):
            for number in progress(iter([1, 0]), "Dividing"):
                print(1 / number)
        assert sys.stdout is terminal
    assert terminal.screen() == ["1.0"]


def test_no_bar_is_written_to_a_file(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert list(progress(range(3), "Scoring")) == [0, 1, 2]
    assert capsys.readouterr() == ("", "")


def test_only_the_first_rank_draws(terminal, monkeypatch):
    monkeypatch.setattr(console, "is_main_process", lambda: False)
    with redirect_stdout(terminal):
        assert list(progress(range(3), "Scoring")) == [0, 1, 2]
    assert terminal.getvalue() == ""
