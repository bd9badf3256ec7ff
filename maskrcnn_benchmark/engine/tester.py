"""The forks' `test`, which scores a model on DATASETS.TEST."""

from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.engine.evaluator import build_evaluator
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.utils.comm import is_main_process


def test(
    cfg: Config, model: nn.Module, distributed: bool, dllogger: object = None
) -> list[object] | None:
    """Score the model on DATASETS.TEST. NVIDIA's `dllogger` is not used.

    Rank 0 gets what `evaluate` returns for each data set, and the others get None.
    """
    evaluator = build_evaluator(cfg, model, next(model.parameters()).device, distributed)
    results = evaluator(model)
    if describe(cfg).classifies:
        return list(results.values()) if is_main_process() else None
    return [scores.original() for scores in evaluator.scores] if is_main_process() else None


test.__test__ = False  # type: ignore[attr-defined]
