"""Sinks for experiment trackers. Their own environment variables say where they write."""

import logging
import os
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.reporting.drawing import Picture
from maskrcnn_benchmark.reporting.sinks import Dashboard
from maskrcnn_benchmark.utils.extras import import_extra
from maskrcnn_benchmark.utils.files import atomic_write

logger = logging.getLogger(__name__)

_PROJECT = "maskrcnn-benchmark"


class _WandB:
    def __init__(self, folder: Path, id: str | None, settings: Mapping[str, Any]) -> None:
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        self._wandb = wandb = import_extra("wandb", "wandb")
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

    def write(self, iteration: int, values: Mapping[str, Any]) -> None:
        self._run.log({**values, "iteration": iteration})

    def write_picture(self, iteration: int, name: str, picture: Picture) -> None:
        self.write(iteration, {name: self._wandb.Image(picture, file_type="jpg")})

    def close(self, finished: bool = True) -> None:
        self._run.finish(exit_code=int(not finished))


class _MLflow:
    def __init__(self, folder: Path, id: str | None, settings: Mapping[str, Any]) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        mlflow = import_extra("mlflow", "mlflow")
        self._client, self._entities = mlflow.MlflowClient(), mlflow.entities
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
    """The tracker called `name`. If `start` is not 0, it goes on with the folder's tracked run.

    One that cannot be opened is an error. One that fails later is dropped, and training goes on.
    """

    def __init__(
        self, name: str, folder: str | Path, start: int, settings: Mapping[str, Any]
    ) -> None:
        self._name, self._failed = name, False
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
        if not self._failed:
            with self._forgiven():
                self._sink.write(iteration, values)

    def write_picture(self, iteration: int, name: str, picture: Picture) -> None:
        if not self._failed:
            with self._forgiven():
                self._sink.write_picture(iteration, name, picture)

    def close(self, finished: bool = True) -> None:
        with self._forgiven():
            self._sink.close(finished)

    @contextmanager
    def _forgiven(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._failed:
                logger.warning("%s failed, and gets no more of this run: %s", self._name, error)
            self._failed = True
