"""Where a run's time goes."""

import logging
from pathlib import Path

import torch

from maskrcnn_benchmark.engine.loop import Hook, StepRecord, Trainer
from maskrcnn_benchmark.utils import run_files
from maskrcnn_benchmark.utils.comm import get_rank

logger = logging.getLogger("maskrcnn_benchmark.trainer")


class Tracer(Hook):
    """Writes a profiler trace of `steps` steps, once the first few have paid the one-off costs."""

    SKIPPED = 5

    def __init__(self, folder: str, steps: int) -> None:
        self.path = Path(folder, run_files.trace_file(get_rank()))
        self.steps = steps
        self._profiler: torch.profiler.profile | None = None

    def before_train(self, trainer: Trainer) -> None:
        """Choose the first step to trace, early enough for the trace to fit in the run."""
        latest = max(trainer.max_iter - self.steps, trainer.iteration)
        self._first = min(trainer.iteration + self.SKIPPED, latest)

    def before_step(self, trainer: Trainer) -> None:
        """Start the profiler at the first step to trace."""
        if trainer.iteration == self._first:
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        """End the trace after its last step."""
        if record.iteration == self._first + self.steps:
            self.close()

    def close(self) -> None:
        """Stop the profiler, if it runs, and write its trace."""
        profiler = self._profiler
        self._profiler = None
        if profiler is not None:
            profiler.stop()
            profiler.export_chrome_trace(str(self.path))
            logger.info("Wrote a profiler trace to %s", self.path)


class DataWatch(Hook):
    """Warns once if a stretch of steps waits much for the loader."""

    STRETCH = 50
    """The number of steps that are judged together."""
    WAITING_LIMIT = 0.2
    """The fraction of their time that they may wait."""

    def __init__(self) -> None:
        self._records: list[tuple[float, float]] = []
        self._warned = False

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        """Warn once if a stretch of steps spent too much of its time waiting for data."""
        if self._warned:
            return
        self._records.append((record.data_seconds, record.seconds))
        if len(self._records) > self.STRETCH:
            waited, whole = map(sum, zip(*self._records[1:]))  # The first also starts the loader.
            self._records.clear()
            self._warned = waited > self.WAITING_LIMIT * whole
            if self._warned:
                logger.warning(
                    "The last %d steps spent %.0f%% of their time waiting for data. Raise "
                    "DATALOADER.NUM_WORKERS, or move the images to a faster disk or shrink them.",
                    self.STRETCH,
                    100 * waited / whole,
                )
