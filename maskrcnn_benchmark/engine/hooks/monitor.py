"""Read losses back from the device, check them, and report them."""

import logging
import math
import sys
import time
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch

from maskrcnn_benchmark.engine.faults import image_names
from maskrcnn_benchmark.engine.loop import Hook, StepRecord, Trainer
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
    """Every `period` steps: one log line, and one row of the means since the row before."""

    state_key = "Monitor"

    def __init__(
        self,
        period: int,
        folder: str,
        trackers: Sequence[str] = (),
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.period, self.folder = period, folder
        self.trackers, self.settings = trackers, settings or {}
        self.sinks: list[Sink] = []
        self.dashboards: list[Dashboard] = []
        """Those of the sinks that also show pictures."""
        self._finished = False
        self.console: TrainingConsole | None = None
        self._unread: list[StepRecord] = []
        self._rows: list[dict[str, float]] = []
        self._lr, self._iteration = 0.0, 0

    def before_train(self, trainer: Trainer) -> None:
        self.console = TrainingConsole(logger, trainer.iteration, trainer.max_iter)
        if self.folder and comm.is_main_process():
            place = self.folder, trainer.iteration
            self.sinks.append(MetricsFile(*place))
            self._add(TensorBoardSink(*place))
            for name in dict.fromkeys(self.trackers):
                self._add(Tracker(name, *place, self.settings))

    def _add(self, dashboard: Dashboard) -> None:
        self.sinks.append(dashboard)
        self.dashboards.append(dashboard)

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        assert self.console is not None
        self._unread.append(record)
        if record.iteration % self.period == 0 or record.iteration == trainer.max_iter:
            self.settle(trainer)
            self._report(trainer)
        self.console.total = trainer.max_iter
        self.console.advance(record.iteration)

    def settle(self, trainer: Trainer) -> None:
        records, self._unread = self._unread, []
        if not records:
            return
        assert self.console is not None
        started = time.perf_counter()
        names = list(dict.fromkeys(name for record in records for name in record.losses))
        zero = torch.zeros((), device=trainer.device)
        own = torch.stack([r.losses.get(name, zero) for r in records for name in names])
        means = comm.reduce_dict({"all": own})["all"].view(len(records), -1).tolist()
        waited = time.perf_counter() - started  # for the last step, if a GPU was still at it
        records[-1].seconds += waited
        trainer.train_seconds += waited

        for record, values in zip(records, means, strict=True):
            losses = dict(zip(names, values, strict=True))
            if not all(map(math.isfinite, values)):
                raise _not_finite(record, losses, getattr(trainer.loader, "dataset", None))
            losses = {"loss": sum(values), **losses}
            self.console.record({**losses, "time": record.seconds, "data": record.data_seconds})
            times = {"step_seconds": record.seconds, "data_seconds": record.data_seconds}
            self._rows.append(losses | times)
        self._lr, self._iteration = records[-1].lr, records[-1].iteration
        _check_device_flags(trainer)

    def after_train(self, trainer: Trainer) -> None:
        if trainer.status != "interrupted":  # Else the row is finished after resuming.
            self._report(trainer)
            self._finished = True

    def state_dict(self) -> dict[str, Any]:
        return {"rows": list(self._rows), "lr": self._lr, "iteration": self._iteration}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rows, self._lr, self._iteration = list(state["rows"]), state["lr"], state["iteration"]

    def _report(self, trainer: Trainer) -> None:
        rows, self._rows = self._rows, []
        if rows:
            assert self.console is not None
            self.console.log(self._iteration, self._lr, _peak_megabytes(trainer.device))
            means = {name: fmean(row.get(name, 0.0) for row in rows) for name in rows[-1]}
            self.write(self._iteration, {**means, "lr": self._lr})

    def write(self, iteration: int, values: dict[str, float]) -> None:
        for sink in self.sinks:
            sink.write(iteration, values)

    def close(self) -> None:
        if self.console is not None:
            self.console.close()
        for sink in self.sinks:
            sink.close(self._finished)


def _not_finite(record: StepRecord, losses: dict[str, float], dataset: Any) -> TrainingError:
    """All ranks see the same means, so all come here together."""
    at_fault = not all(loss.isfinite() for loss in record.losses.values())
    own = image_names(dataset, record.indices) if at_fault else []
    images = [name for names in comm.all_gather(own) for name in names]
    terms = ", ".join(f"{name} is {v}" for name, v in losses.items() if not math.isfinite(v))
    where = f" (images: {', '.join(images)})" if images else ""
    return TrainingError(
        f"At step {record.iteration}, {terms}{where}. "
        "Checkpoints from before it are intact. Lower SOLVER.BASE_LR, lengthen "
        "SOLVER.WARMUP_ITERS or set SOLVER.CLIP_GRAD_NORM."
    )


def _check_device_flags(trainer: Trainer) -> None:
    if (scale := trainer.step.scaler.get_scale()) < _LOWEST_LOSS_SCALE:
        raise TrainingError(
            f"By step {trainer.iteration}, the gradients of the loss overflowed float16 until its "
            f"scale fell to {scale:g}. Use DTYPE bfloat16, or lower SOLVER.BASE_LR."
        )
    if dropped := take_dropped(trainer.model):
        logger.warning(
            "%d positive RoIs found no slot in the mask head up to step %d. "
            "Raise MODEL.ROI_MASK_HEAD.SLOTS_PER_IMAGE, or set it to 0.",
            *(dropped, trainer.iteration),
        )


def _peak_megabytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "win32":
        return 0.0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)
