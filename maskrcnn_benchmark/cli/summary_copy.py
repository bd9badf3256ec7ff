"""`train --json-summary`: a copy of the run's summary, which replaces only another summary."""

import json
import os
from contextlib import suppress
from pathlib import Path

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.outputs import publishing_file
from maskrcnn_benchmark.utils.run_files import SUMMARY


def check_summary_copy(copy: Path, output_dir: str) -> None:
    """Refuse a --json-summary that cannot be written, before any time is spent on training."""
    if not output_dir:
        raise InputError(f"--json-summary copies the run's {SUMMARY}. Set OUTPUT_DIR.")
    if copy.is_dir() or (copy.is_file() and not _is_summary_or_empty(copy)):
        raise InputError(
            f"{copy} would be overwritten, and is not a run's summary. "
            "Choose another --json-summary."
        )
    folder = next(parent for parent in copy.absolute().parents if parent.exists())
    if not copy.exists() and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"Cannot write {copy} in {folder}. Choose another --json-summary.")


def _is_summary_or_empty(path: Path) -> bool:
    """Whether the file is a run's summary or is empty, so that it may be replaced."""
    content = path.read_bytes()
    with suppress(ValueError):
        fields = json.loads(content)
        return isinstance(fields, dict) and fields.keys() >= {"status", "train_seconds"}
    return not content


def copy_summary(summary: Path, copy: Path) -> None:
    """Copy the summary to `copy`, or to the file that `copy` links to."""
    if copy.exists() and not copy.is_file():  # A pipe or a terminal, such as /dev/stdout.
        copy.write_bytes(summary.read_bytes())
        return
    with publishing_file(copy.resolve(), _is_summary_or_empty) as draft:
        draft.write_bytes(summary.read_bytes())
