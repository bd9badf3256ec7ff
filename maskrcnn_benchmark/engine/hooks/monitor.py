"""Read losses back from the device, check them, and report them."""

import logging
import math
import sys
import time
from collections.abc import Mapping, Sequence
from statistics import fmean

import torch

from maskrcnn_benchmark.data.loading.interface import dataset_of
from maskrcnn_benchmark.engine.faults import image_names
from maskrcnn_benchmark.engine.loop import Hook, StepRecord, Trainer
from maskrcnn_benchmark.engine.steps.plain import StateDict
from maskrcnn_benchmark.errors import TrainingError
from maskrcnn_benchmark.modeling.roi_heads.head import take_dropped
from maskrcnn_benchmark.reporting.console import TrainingConsole
from maskrcnn_benchmark.reporting.sinks import (
    Dashboard,
    MetricsFile,
    Sink,
    TensorBoardSink,
    Tracker,
)
from maskrcnn_benchmark.utils import comm

logger = logging.getLogger("maskrcnn_benchmark.trainer")

_LOWEST_LOSS_SCALE = 2.0**-10


class Monitor(Hook):
    """Checks that the losses are finite, and reports them every `period` steps.

    A report is one log line, and one row of means for `metrics.jsonl` and the dashboards.
    """

    state_key = "Monitor"

    def __init__(
        self,
        period: int,
        folder: str,
        trackers: Sequence[str] = (),
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self.period = period
        self.folder = folder
        self.trackers = trackers
        self.settings = settings or {}
        self.sinks: list[Sink] = []
        self.dashboards: list[Dashboard] = []
        """The sinks that also show pictures."""
        self._finished = False
        self.console: TrainingConsole | None = None
        self._unread: list[StepRecord] = []
        """The steps whose losses are still on the device."""
        self._rows: list[dict[str, float]] = []
        """The losses and times of each step that was read since the last report."""
        self._lr = 0.0
        self._iteration = 0
        self._batch_size = 0
        """The images of the latest step, over all ranks."""

    def before_train(self, trainer: Trainer) -> None:
        """Open the console, and on rank 0 the metrics file and the dashboards."""
        start = trainer.iteration
        self.console = TrainingConsole(logger, start, trainer.max_iter)
        if self.folder and comm.is_main_process():
            self.sinks.append(MetricsFile(self.folder, start))
            self._add_dashboard(TensorBoardSink(self.folder, start))
            for name in dict.fromkeys(self.trackers):
                self._add_dashboard(Tracker(name, self.folder, start, self.settings))

    def _add_dashboard(self, dashboard: Dashboard) -> None:
        """Add a sink that takes pictures as well as metrics."""
        self.sinks.append(dashboard)
        self.dashboards.append(dashboard)

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        """Advance the console's progress, and report every `period` steps and at the last."""
        assert self.console is not None
        self._unread.append(record)
        if record.iteration % self.period == 0 or record.iteration == trainer.max_iter:
            self.finish_pending(trainer)
            self._report(trainer)
        self.console.total = trainer.max_iter
        self.console.advance(record.iteration)

    def finish_pending(self, trainer: Trainer) -> None:
        """Read the pending losses from the device, as means over the ranks, and check them."""
        records = self._unread
        self._unread = []
        if not records:
            return
        assert self.console is not None
        started = time.perf_counter()
        names = list(dict.fromkeys(name for record in records for name in record.losses))
        zero = torch.zeros((), device=trainer.device)
        local = torch.stack([r.losses.get(name, zero) for r in records for name in names])
        means = comm.reduce_dict({"all": local})["all"].view(len(records), -1).tolist()
        waited = time.perf_counter() - started  # for the last step, if a GPU was still at it
        records[-1].seconds += waited
        trainer.train_seconds += waited

        for record, values in zip(records, means, strict=True):
            losses = dict(zip(names, values, strict=True))
            if not all(map(math.isfinite, values)):
                raise _not_finite_error(record, losses, dataset_of(trainer.loader))
            losses = {"loss": sum(values), **losses}
            self.console.record({**losses, "time": record.seconds, "data": record.data_seconds})
            times = {"step_seconds": record.seconds, "data_seconds": record.data_seconds}
            self._rows.append(losses | times)
        self._lr = records[-1].lr
        self._iteration = records[-1].iteration
        self._batch_size = records[-1].images * comm.get_world_size()
        _check_device_flags(trainer)

    def after_train(self, trainer: Trainer) -> None:
        """Report the remaining steps and mark the run as finished, unless it was interrupted."""
        if trainer.status != "interrupted":  # Else the row is finished after resuming.
            self._report(trainer)
            self._finished = True

    def state_dict(self) -> StateDict:
        """The losses and times not yet reported, with the latest learning rate and step."""
        return {"rows": list(self._rows), "lr": self._lr, "iteration": self._iteration}

    def load_state_dict(self, state: StateDict) -> None:
        self._rows = list(state["rows"])
        self._lr = state["lr"]
        self._iteration = state["iteration"]

    def _report(self, trainer: Trainer) -> None:
        """Log a line, and write a row of the means over the steps since the last report."""
        rows = self._rows
        self._rows = []
        if rows:
            assert self.console is not None
            self.console.log(
                self._iteration, self._lr, _peak_megabytes(trainer.device), self._batch_size
            )
            means = {name: fmean(row.get(name, 0.0) for row in rows) for name in rows[-1]}
            self.write(self._iteration, {**means, "lr": self._lr})

    def write(self, iteration: int, values: dict[str, float]) -> None:
        """Write one row to the metrics file and to every dashboard."""
        for sink in self.sinks:
            sink.write(iteration, values)

    def close(self) -> None:
        """Close the console and the sinks, and tell the sinks whether the run finished."""
        if self.console is not None:
            self.console.close()
        for sink in self.sinks:
            sink.close(self._finished)


def _not_finite_error(
    record: StepRecord, losses: dict[str, float], dataset: object
) -> TrainingError:
    """The error for a loss that is not finite, which names the images of the ranks at fault.

    All ranks see the same means, so all call this together.
    """
    at_fault = not all(loss.isfinite() for loss in record.losses.values())
    local_images = image_names(dataset, record.indices) if at_fault else []
    images = [name for names in comm.all_gather(local_images) for name in names]
    terms = ", ".join(f"{name} is {v}" for name, v in losses.items() if not math.isfinite(v))
    where = f" (images: {', '.join(images)})" if images else ""
    return TrainingError(
        f"At step {record.iteration}, {terms}{where}. "
        "Checkpoints from before it are intact. Lower SOLVER.BASE_LR, lengthen "
        "SOLVER.WARMUP_ITERS or set SOLVER.CLIP_GRAD_NORM."
    )


def _check_device_flags(trainer: Trainer) -> None:
    """Raise if float16's loss scale has collapsed, and warn of RoIs that the mask head dropped."""
    scale = trainer.step.scaler.get_scale()
    if scale < _LOWEST_LOSS_SCALE:
        raise TrainingError(
            f"By step {trainer.iteration}, the gradients of the loss overflowed float16 until its "
            f"scale fell to {scale:g}. Use DTYPE bfloat16, or lower SOLVER.BASE_LR."
        )
    if dropped := take_dropped(trainer.model):
        logger.warning(
            "%d positive RoIs found no slot in the mask head up to step %d. "
            "Raise MODEL.ROI_MASK_HEAD.SLOTS_PER_IMAGE, or set it to 0.",
            dropped,
            trainer.iteration,
        )


def _peak_megabytes(device: torch.device) -> float:
    """The most memory used so far: by tensors on a GPU, or else by the process. 0 if unknown."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "win32":
        return 0.0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)
