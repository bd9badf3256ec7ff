"""Training batches of data sets other than DATASETS.TRAIN, for users' hooks and steps."""

import sys
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.build import training_loader
from maskrcnn_benchmark.data.loading.loaders import TrainingLoader
from maskrcnn_benchmark.engine.prefetch import on_device
from maskrcnn_benchmark.engine.steps.plain import StepOptions
from maskrcnn_benchmark.modeling.detector import classes_of_model
from maskrcnn_benchmark.utils import comm


def loader_for(
    cfg: Config, datasets: Sequence[str], model: nn.Module, start: int = 0
) -> TrainingLoader:
    """An endless loader from step `start`, with the run's augmentation and the model's classes."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.merge_from_other_cfg({"DATASETS.TRAIN": datasets, "OUTPUT_DIR": ""})
    seed = max(cfg.SEED, 0)
    loader = training_loader(cfg, comm.get_world_size() > 1, start, seed, classes_of_model(model))
    loader.end = sys.maxsize
    return loader


class Batches(Iterator[tuple[Any, Any]]):
    """On the model's device, and of the size of one pass of a step."""

    def __init__(self, cfg: Config, datasets: Sequence[str], model: nn.Module, stream: int) -> None:
        cfg, ranks = cfg.clone(), comm.get_world_size()
        cfg.defrost()
        cfg.SEED = max(cfg.SEED, 0) + stream
        each = max(cfg.SOLVER.IMS_PER_BATCH // ranks // StepOptions.passes_of(cfg), 1)
        cfg.SOLVER.IMS_PER_BATCH = each * ranks
        self._loader, self._device = (
            loader_for(cfg, datasets, model),
            next(model.parameters()).device,
        )
        self._drawn = 0
        self._open: Generator[Any, None, None] | None = None

    def __next__(self) -> tuple[Any, Any]:
        if self._open is None:
            self._loader.start = self._drawn
            self._open = on_device(self._loader, self._device)
        self._drawn += 1
        return next(self._open)[:2]

    def close(self) -> None:
        if self._open is not None:
            self._open.close()
        self._open = None

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self._drawn}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self._drawn = state["drawn"]
