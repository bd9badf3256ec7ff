"""`maskrcnn report`."""

from argparse import Namespace

from maskrcnn_benchmark.reporting.report import write_report


def run(arguments: Namespace) -> None:
    print(f"The report is {write_report(arguments.folder, arguments.opts)}")
