"""Write a run's report on request, which may run its model."""

from collections.abc import Sequence
from pathlib import Path

from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.engine.training_labels import detecting_for_run
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.reporting import report
from maskrcnn_benchmark.reporting.label_section import is_own_table
from maskrcnn_benchmark.reporting.pages import is_own_page
from maskrcnn_benchmark.reporting.saved_run import SavedRun
from maskrcnn_benchmark.utils.signals import exiting_on_sigterm


def write_report(
    folder: str | Path, overrides: Sequence[object] = (), label_images: int | None = None
) -> Path:
    """Write `folder/report.html` and `label_errors.csv`, and return the page's path.

    Label errors are sought in `label_images` of each set, or by default in a bounded sample. No
    code of the folder runs, so keys that name code count only as `overrides`.
    """
    run = SavedRun(folder, overrides)
    written = {run.files.report: is_own_page, run.files.label_errors: is_own_table}
    for path, is_ours in written.items():
        is_replaceable = path.is_file() and (path.stat().st_size == 0 or is_ours(path))
        if path.exists() and not is_replaceable:
            raise InputError(f"{path} would be overwritten, and is not as it was written. Move it.")
    # A run without a summary may still be training, and needs its device for itself.
    detects = not run.is_test and bool(run.summary or label_images)
    with exiting_on_sigterm(), reading_once():
        detect = detecting_for_run(label_images) if detects else None
        return report.write_report(run, detect, label_images)
