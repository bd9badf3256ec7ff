"""Score the model that a run hands back on data that had no part in choosing it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torch import Tensor, nn

from maskrcnn_benchmark.engine.distributed import share_statistics
from maskrcnn_benchmark.engine.evaluator import Evaluator, Results
from maskrcnn_benchmark.engine.hooks.saving import snapshot
from maskrcnn_benchmark.engine.loop import Hook, Trainer
from maskrcnn_benchmark.utils import comm, run_files
from maskrcnn_benchmark.utils.wrappers import unwrap
from maskrcnn_benchmark.weights.run_folder import RunFolder


class BestModelTest(Hook):
    """At the end, scores the best model in `folder`, or without one the last.

    It comes after the last save, so that a fault in testing cannot lose the model.
    """

    def __init__(self, evaluator: Evaluator, folder: str) -> None:
        self.evaluator = evaluator
        self.folder = folder
        self.results: Results = {}

    def after_train(self, trainer: Trainer) -> None:
        """Score the best model, or the last if none is saved, unless the run was interrupted."""
        if trainer.status == "interrupted":
            return
        started = time.perf_counter()
        best = RunFolder(self.folder).read_best() if self.folder and comm.is_main_process() else {}
        if weights := comm.broadcast(best.get("model")):
            self.evaluator.sets = [
                replace(data, folder=Path(data.folder or self.folder, run_files.BEST_RESULTS))
                for data in self.evaluator.sets
            ]
            with _holding(unwrap(trainer.model), weights):
                self.results = self.evaluator(trainer.model)
        else:
            with trainer.published():
                share_statistics(trainer.model)
                self.results = self.evaluator(trainer.model)
        trainer.evaluation_seconds += time.perf_counter() - started


@contextmanager
def _holding(model: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    """A block in which the model has these weights."""
    before = snapshot(model.state_dict())
    model.load_state_dict(weights)
    try:
        yield
    finally:
        model.load_state_dict(before)
