"""A run ends with its best score and the command to run next."""

import logging
import shlex
from pathlib import Path

import pytest
from noise_data import SMALL, label
from tiny import words

from maskrcnn_benchmark.cli.arguments import parse
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.reporting import outcome
from maskrcnn_benchmark.reporting.history import write_summary
from maskrcnn_benchmark.weights.run_folder import RunFolder

SCORE = "On val, the model (step 7) has bbox AP 0.500."


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def last_lines(caplog, monkeypatch):
    """A function that gives the closing lines of a run with these overrides and summary fields."""
    logger = logging.Logger("outcome")
    logger.addHandler(caplog.handler)
    monkeypatch.setattr(outcome, "logger", logger)

    def lines(overrides=(), folder="run", has_checkpoint=True, **fields):
        write_summary(folder, best={"val": {"bbox": {"AP": 0.5}}}, best_iteration=7, **fields)
        if has_checkpoint:
            RunFolder(folder).final_checkpoint.touch()
        outcome.log_outcome(load_config(None, ["OUTPUT_DIR", folder, *overrides]))
        return caplog.messages

    return lines


def command_in(line):
    program, *arguments = shlex.split(line.partition(", run: ")[2])
    assert program == "maskrcnn"
    return arguments


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["runs/a", "my runs/Bo's $HOME; 100%", "-x"])
def test_a_detector_ends_with_its_score_and_how_to_predict(last_lines, folder):
    score, line = last_lines(folder=folder)
    assert score == SCORE
    command = command_in(line)
    assert command[0] == "predict"
    assert Path(parse(command).checkpoint) == Path(folder)


def test_a_classifier_is_sent_to_test(last_lines):
    line = last_lines(["MODEL.META_ARCHITECTURE", "Classifier"])[-1]
    assert command_in(line) == ["test", "run", "--data", "PATH"]


def test_the_command_names_the_modules_that_the_model_needs(last_lines):
    line = last_lines(["IMPORTS", ["json", "csv"]])[-1]
    assert load_config(None, parse(command_in(line)).opts).IMPORTS == ("json", "csv")


def test_a_run_without_checkpoints_gets_no_command(last_lines):
    assert last_lines(has_checkpoint=False) == [SCORE]


def test_a_run_that_saves_nothing_is_not_sent_to_an_older_checkpoint(last_lines):
    assert last_lines(["SAVE_CHECKPOINTS", False]) == [SCORE]


def test_a_run_that_learned_nothing_ends_with_the_causes(last_lines):
    lines = last_lines(learned_nothing={"symptom": "The AP is 0.", "causes": ["It was short."]})
    assert len(lines) == 2 and lines[-1].endswith("It was short.")


@pytest.mark.slow
def test_the_printed_command_works(maskrcnn, monkeypatch):
    monkeypatch.setattr("maskrcnn_benchmark.engine.summary.diagnose", lambda _: None)
    label("IMAGES", range(6))
    settings = SMALL | {"OUTPUT_DIR": "my run"}
    code, printed = maskrcnn("train", "--data", "IMAGES", *words(settings))
    assert code == 0
    assert maskrcnn(*command_in(printed.splitlines()[-1]))[0] == 0
    assert Path("DIR/predictions.json").is_file()
