import argparse

import pytest

from maskrcnn_benchmark.cli.arguments import _parser, parse
from maskrcnn_benchmark.utils.flags import Once


def flags_of(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags_of(command)
        elif action.option_strings and action.dest not in ("help", "version"):
            yield action


def test_no_flag_of_any_command_keeps_only_its_last_value():
    flags = list(flags_of(_parser()))
    assert len(flags) > 50
    assert [f.dest for f in flags if not isinstance(f, Once | argparse._AppendAction)] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "line, flag",
    [
        ("train --config-file a --config-file b", "--config-file"),
        ("train --config-file=a SEED 1 --config b", "--config-file"),
        ("predict m i --output a --threshold 0.5 --threshold 0.5", "--threshold"),
        ("predict m i --output a --tiles --no-tiles", "--no-tiles"),
        ("check d --json --json", "--json"),
        ("prepare coco --splits val --splits train", "--splits"),
    ],
)
def test_a_repeated_flag_is_refused(line, flag, capsys):
    with pytest.raises(SystemExit) as stop:
        parse(line.split())
    assert stop.value.code == 2
    assert f"error: argument {flag}: " in capsys.readouterr().err


@pytest.mark.slow
def test_single_flags_keep_their_values_and_defaults():
    given = parse(["predict", "m", "i", "--output", "a", "--no-pictures", "--no-tiles"])
    assert (given.output, given.no_pictures, given.opts) == ("a", True, ["TEST.TILES", "never"])
    plain = parse(["predict", "m", "i", "--output", "a"])
    assert (plain.threshold, plain.no_pictures, plain.opts) == (0.5, False, [])
