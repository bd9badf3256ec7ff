"""`maskrcnn report`."""

from argparse import Namespace

from maskrcnn_benchmark.reporting.report import write_report
from maskrcnn_benchmark.utils.logger import printable


def run(arguments: Namespace) -> None:
    print(printable(f"The report is {write_report(arguments.folder, arguments.opts)}"))
