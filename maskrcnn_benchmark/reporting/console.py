"""The trainer's log lines, and progress bars for a terminal."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import closing
from datetime import timedelta
from typing import ClassVar, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from maskrcnn_benchmark.utils.comm import is_main_process
from maskrcnn_benchmark.utils.logger import TERMINAL_MESSAGE
from maskrcnn_benchmark.utils.metric_logger import MetricLogger

T = TypeVar("T")

_REDRAW_SECONDS = 0.1


class TrainingConsole:
    """A log of the steps after `start`, up to `total`, which may change during the run."""

    def __init__(self, logger: logging.Logger, start: int, total: int) -> None:
        self.logger = logger
        self.total = total
        self.meters = MetricLogger(delimiter="  ")
        self._bar = _Bar("Training", start, total)

    def record(self, values: Mapping[str, float]) -> None:
        """Take one step's `loss`, named losses, `time` and `data`. They print in this order."""
        self.meters.update(**values)

    def advance(self, iteration: int) -> None:
        """Move the progress bar to `iteration` finished steps."""
        loss = self.meters.meters.get("loss")
        self._bar.move(iteration, self.total, f"loss {loss.median:.4f}" if loss else "")

    def log(self, iteration: int, lr: float, max_memory_mb: float, batch_size: int) -> None:
        """Log the state of training, unless no step has been recorded.

        Files and pipes get the original's line, which scripts parse. A terminal gets one that
        fits in 100 columns. `batch_size` counts the images of a step over all ranks.
        """
        if not self.meters.meters:
            return
        remaining = timedelta(seconds=int(self.meters.time.global_avg * (self.total - iteration)))
        full_line = (
            f"eta: {remaining}  iter: {iteration}  {self.meters}  "
            f"lr: {lr:.6f}  max mem: {max_memory_mb:.0f}"
        )
        short_line = (
            f"step {iteration}/{self.total}  eta {remaining}  "
            f"loss {self.meters.loss.median:.4g}  lr {lr:.3g}"
        )
        if seconds := self.meters.time.avg:
            short_line += f"  {batch_size / seconds:.1f} images/s"
        self.logger.info(full_line, extra={TERMINAL_MESSAGE: short_line})

    def close(self) -> None:
        """Remove the progress bar."""
        self._bar.close()


def progress(iterable: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield the items of `iterable` under a progress bar. `total` defaults to its length."""
    if total is None and isinstance(iterable, Sized):
        total = len(iterable)
    with closing(_Bar(description, 0, total)) as bar:
        for done, item in enumerate(iterable, 1):
            yield item
            bar.move(done, total)


class _Bar:
    """One row of the display that all open bars share. Only rank 0 shows it, on a terminal."""

    _shared: ClassVar[Progress | None] = None

    def __init__(self, description: str, done: int, total: int | None) -> None:
        """Add a bar to the shared display, if this is rank 0 and the output is a terminal."""
        self._display: Progress | None = None
        self._drawn_at = 0.0
        if sys.stdout.isatty() and is_main_process():
            self._display = _Bar._shared = _Bar._shared or _start_display()
            self._task = self._display.add_task(description, total=total, completed=done, note="")

    def move(self, done: int, total: int | None, note: str = "") -> None:
        """Show that `done` of `total` items are finished, with a `note` beside the bar."""
        if self._display is None:
            return
        self._display.update(self._task, completed=done, total=total, note=note)
        if time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            self._display.refresh()
            self._drawn_at = time.monotonic()

    def close(self) -> None:
        """Remove this bar, and stop the display if it was the last."""
        if self._display is None:
            return
        self._display.remove_task(self._task)
        if not self._display.tasks:
            self._display.stop()
            _Bar._shared = None
        self._display = None


def _start_display() -> Progress:
    """Start the bars' display. Printed text appears above it, and long lines stay whole."""
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}"),
        console=Console(soft_wrap=True),
        # A drawing thread could hold the console's lock just as a loader's worker is forked.
        auto_refresh=False,
        transient=True,
        redirect_stderr=sys.stderr.isatty(),
    )
    display.start()
    return display
