"""`maskrcnn report`."""

import os
from argparse import Namespace

from maskrcnn_benchmark.engine.report import write_report
from maskrcnn_benchmark.utils.logger import printable
from maskrcnn_benchmark.weights.trained import mention_newer_run


def run(arguments: Namespace) -> None:
    mention_newer_run(os.path.expanduser(arguments.folder))
    path = write_report(arguments.folder, arguments.opts, arguments.label_images)
    print(printable(f"The report is {path}"))
