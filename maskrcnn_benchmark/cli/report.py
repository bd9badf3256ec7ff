"""`maskrcnn report`: write one run's report, or compare several runs."""

import os
from argparse import Namespace

from maskrcnn_benchmark.engine.report import write_report
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.reporting.comparison import compare
from maskrcnn_benchmark.utils.logger import escaped, printable
from maskrcnn_benchmark.weights.run_folder import RunFolder


def run(arguments: Namespace) -> None:
    """Write the report of one run, or the comparison of several."""
    if arguments.other_runs:
        _compare(arguments, [arguments.folder, *arguments.other_runs], arguments.opts)
    elif arguments.output:
        raise InputError("--output is for comparing runs. One run's report goes into its folder.")
    else:
        RunFolder(os.path.expanduser(arguments.folder)).mention_newer_run()
        path = write_report(arguments.folder, arguments.opts, arguments.label_images)
        print(printable(f"The report is {path}"))


def _compare(arguments: Namespace, folders: list[str], overrides: list[str]) -> None:
    """Write the page that compares the runs in `folders`, and print their differences."""
    if arguments.label_images is not None:
        raise InputError("A comparison has no label errors. Give --label-images with one run.")
    comparison = compare(folders, overrides)
    path = comparison.write(arguments.output or ".")
    lines = list(comparison.notes)
    for scored in comparison.sets:
        lines += [f"{scored.name}: {line}" for line in (*scored.notes, *scored.differences)]
    for line in lines:
        print(escaped(line))
    print(printable(f"The comparison is {path}"))
