"""Places that a run's numbers are written to. Trackers' own environment variables say where."""

import logging
import math
import os
import re
import secrets
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import msgspec

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.reporting.drawing import Picture
from maskrcnn_benchmark.utils import run_files
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.utils.imports import import_extra

logger = logging.getLogger(__name__)

_PROJECT = "maskrcnn-benchmark"


class Sink(Protocol):
    """A place that a run's metrics are written to."""

    def write(self, iteration: int, values: Mapping[str, float]) -> None:
        """Record `values` as they stand after `iteration` steps."""

    def close(self, finished: bool = True) -> None:
        """Release the files. A run that failed or was stopped is not `finished`."""


class Dashboard(Sink, Protocol):
    """A sink that also shows pictures."""

    def write_picture(self, iteration: int, name: str, picture: Picture) -> None:
        """Record an RGB `picture` [H, W, 3]."""


class MetricsFile:
    """`metrics.jsonl`: one JSON object a line, with null for a number that is not finite.

    A run that resumes after `start` steps repeats the later ones, so their rows are dropped. So is
    that step's row of scores, which are computed again.
    """

    def __init__(self, folder: str | Path, start: int = 0) -> None:
        """Open the metrics file for appending, after dropping its rows beyond step `start`."""
        path = Path(folder, run_files.METRICS)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            kept = [line for line in path.read_bytes().splitlines() if _is_row_up_to(line, start)]
            with atomic_write(path) as file:
                file.writelines(line + b"\n" for line in kept)
        self._file = path.open("ab")

    def write(self, iteration: int, values: Mapping[str, float]) -> None:
        """Append the values as one line of JSON, and flush it."""
        row = {"iteration": iteration} | {name: float(value) for name, value in values.items()}
        self._file.write(msgspec.json.encode(row) + b"\n")
        self._file.flush()

    def close(self, finished: bool = True) -> None:
        self._file.close()


def _is_row_up_to(line: bytes, last: int) -> bool:
    """Whether a line of metrics stays when a run resumes after the step `last`."""
    try:
        row = msgspec.json.decode(line, type=dict[str, float | None])
    except msgspec.DecodeError:  # Torn by a crash.
        return False
    step = row.get("iteration") or math.inf
    is_scores = "loss" not in row and any("/" in name for name in row)
    return step < last if is_scores else step <= last


class TensorBoardSink:
    """A dashboard in `folder/tensorboard`. Points of an earlier run past `start` are hidden."""

    def __init__(self, folder: str | Path, start: int = 0) -> None:
        """Open the run's TensorBoard log, and discard its events beyond step `start`."""
        from torch.utils.tensorboard import SummaryWriter  # Slow to import.

        self._writer = SummaryWriter(
            str(Path(folder, "tensorboard")), purge_step=start + 1, flush_secs=10
        )

    def write(self, iteration: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, iteration)

    def write_picture(self, iteration: int, name: str, picture: Picture) -> None:
        self._writer.add_image(name, picture, iteration, dataformats="HWC")

    def close(self, finished: bool = True) -> None:
        self._writer.close()


class _WandB:
    """A dashboard in Weights & Biases. It resumes the tracked run `id`, or starts a new one."""

    def __init__(self, folder: Path, id: str | None, settings: Mapping[str, object]) -> None:
        """Start a Weights & Biases run, or resume the one with this id."""
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        wandb = import_extra("wandb", "wandb")
        self._wandb = wandb
        self.id = id or secrets.token_hex(8)
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", folder.name),
            id=self.id,
            resume="allow",
            reinit="create_new",  # A script's own run is left alone.
            dir=folder,
            config=dict(settings),
            allow_val_change=True,
            settings=wandb.Settings(console="off", disable_git=True, save_code=False),
        )
        # W&B drops rows whose own step goes back, as ours does on resuming.
        self._run.define_metric("*", step_metric="iteration")

    def write(self, iteration: int, values: Mapping[str, object]) -> None:
        self._run.log({**values, "iteration": iteration})

    def write_picture(self, iteration: int, name: str, picture: Picture) -> None:
        self.write(iteration, {name: self._wandb.Image(picture, file_type="jpg")})

    def close(self, finished: bool = True) -> None:
        """End the tracked run, as failed unless training finished."""
        self._run.finish(exit_code=int(not finished))


class _MLflow:
    """A dashboard in MLflow. It resumes the tracked run `id`, or starts a new one."""

    def __init__(self, folder: Path, id: str | None, settings: Mapping[str, object]) -> None:
        """Resume the MLflow run with this id, or create one and log the settings to it."""
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        mlflow = import_extra("mlflow", "mlflow")
        self._client = mlflow.MlflowClient()
        self._entities = mlflow.entities
        if id:
            self.id = id
            self._client.update_run(id, status="RUNNING")
            return
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        found = self._client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else self._client.create_experiment(name)
        self.id = self._client.create_run(experiment, run_name=folder.name).info.run_id
        params = [self._entities.Param(key, str(value)) for key, value in settings.items()]
        self._client.log_batch(self.id, params=params)

    def write(self, iteration: int, values: Mapping[str, float]) -> None:
        now = round(time.time() * 1000)
        metrics = [
            self._entities.Metric(self._allowed(name), float(value), now, iteration)
            for name, value in values.items()
        ]
        self._client.log_batch(self.id, metrics)

    def write_picture(self, iteration: int, name: str, picture: Picture) -> None:
        self._client.log_image(self.id, picture, f"{self._allowed(name)}/{iteration:07d}.jpg")

    def close(self, finished: bool = True) -> None:
        """End the MLflow run as FINISHED, or as KILLED if training did not finish."""
        self._client.set_terminated(self.id, "FINISHED" if finished else "KILLED")

    @staticmethod
    def _allowed(name: str) -> str:
        """A name in the characters that MLflow allows, short enough for a file's name."""
        return re.sub(r"[^\w./ -]", "_", name).encode()[:240].decode(errors="ignore")


_KINDS: dict[str, type[_WandB | _MLflow]] = {"wandb": _WandB, "mlflow": _MLflow}
_REMEDIES = {
    "wandb": "Run `wandb login`, or set WANDB_MODE=offline",
    "mlflow": "Set MLFLOW_TRACKING_URI to your server",
}


class Tracker(Dashboard):
    """The experiment tracker called `name`. Unless `start` is 0, it resumes the folder's run.

    One that cannot be opened is an error. One that fails later is dropped, and training goes on.
    It is written to from a thread, since a client may try a server that has gone for minutes.
    """

    def __init__(
        self, name: str, folder: str | Path, start: int, settings: Mapping[str, object]
    ) -> None:
        """Start or resume a run of the named tracker, and save its id in the folder."""
        self._name = name
        self._failed = False
        self._writer = ThreadPoolExecutor(1, name)
        path = Path(folder, f"{name}_run_id").absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        id = path.read_text().strip() if start and path.is_file() else None
        try:
            self._sink = _KINDS[name](path.parent, id, settings)
        except InputError:
            raise
        except Exception as error:
            anew = f"; delete {path} to start a new tracked run" if id else ""
            raise InputError(
                f"Cannot start {name}: {str(error).strip().rstrip('.')}. {_REMEDIES[name]}{anew}; "
                "or take it out of TRACKERS."
            ) from error
        with atomic_write(path, "w") as file:
            file.write(self._sink.id)

    def write(self, iteration: int, values: Mapping[str, float]) -> None:
        """Queue the values for the tracker's thread. They are dropped if the tracker has failed."""
        self._writer.submit(self._unless_failed, self._sink.write, iteration, dict(values))

    def write_picture(self, iteration: int, name: str, picture: Picture) -> None:
        """Queue the picture for the tracker's thread. It is dropped if the tracker has failed."""
        self._writer.submit(self._unless_failed, self._sink.write_picture, iteration, name, picture)

    def close(self, finished: bool = True) -> None:
        """Wait for the queued writes, then end the tracked run."""
        self._writer.shutdown()
        self._attempt(self._sink.close, finished)

    def _unless_failed(self, call: Callable[..., None], *arguments: object) -> None:
        """Attempt the call, unless the tracker has failed before."""
        if not self._failed:
            self._attempt(call, *arguments)

    def _attempt(self, call: Callable[..., None], *arguments: object) -> None:
        """Make the call. An error marks the tracker as failed, and only the first is logged."""
        try:
            call(*arguments)
        except Exception as error:
            if not self._failed:
                logger.warning("%s failed, and gets no more of this run: %s", self._name, error)
            self._failed = True
