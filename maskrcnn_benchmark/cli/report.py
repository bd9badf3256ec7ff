"""`maskrcnn report`: write one run's report, or compare several runs."""

import os
from argparse import Namespace
from itertools import takewhile

from maskrcnn_benchmark.cli.arguments import KEY
from maskrcnn_benchmark.engine.report import write_report
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.reporting.comparison import compare
from maskrcnn_benchmark.utils.logger import escaped, printable
from maskrcnn_benchmark.weights.run_folder import RunFolder


def run(arguments: Namespace) -> None:
    words = arguments.opts
    others = list(takewhile(lambda word: os.path.isdir(word) or not KEY.fullmatch(word), words))
    if others:
        _compare(arguments, [arguments.folder, *others], words[len(others) :])
    elif arguments.output:
        raise InputError("--output is for comparing runs. One run's report goes into its folder.")
    else:
        RunFolder(os.path.expanduser(arguments.folder)).mention_newer_run()
        path = write_report(arguments.folder, words, arguments.label_images)
        print(printable(f"The report is {path}"))


def _compare(arguments: Namespace, folders: list[str], overrides: list[str]) -> None:
    if arguments.label_images is not None:
        raise InputError("A comparison has no label errors. Give --label-images with one run.")
    comparison = compare(folders, overrides)
    path = comparison.write(arguments.output or ".")
    lines = list(comparison.notes)
    for one in comparison.sets:
        lines += [f"{one.name}: {line}" for line in (*one.notes, *one.differences)]
    for line in lines:
        print(escaped(line))
    print(printable(f"The comparison is {path}"))
