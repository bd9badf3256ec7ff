"""The public path of `write_report`."""

from maskrcnn_benchmark.reporting.report import write_report

__all__ = ["write_report"]
