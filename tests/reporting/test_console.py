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
        training.log(130, 0.0071734, 3412.3)
    assert capsys.readouterr().out.split(" INFO: ")[1] == (
        "eta: 0:10:00  iter: 130  loss: 20.0000 (15.5000)  loss_mask: 0.2500 (0.2500)  "
        "time: 0.5000 (0.5000)  data: 0.0240 (0.0240)  lr: 0.007173  max mem: 3412\n"
    )


def test_log_lines_stay_whole_above_the_bars(logger, terminal):
    with redirect_stdout(terminal):
        with closing(TrainingConsole(logger, 5, 10)) as training:
            training.record({"loss": 1.5, "time": 1, "data": 0})
            training.advance(6)
            for _ in progress("ab", "Scoring [val]"):
                training.log(6, 0.1, 0)
            training.total = 20
            training.advance(7)
            *lines, bar = terminal.screen()
        assert sys.stdout is terminal
    assert len(lines) == 2
    assert all(re.fullmatch(r"\d{4}-.* INFO: eta: .*  max mem: 0", line) for line in lines)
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
