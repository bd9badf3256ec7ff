"""Score a model, or a checkpoint, on DATASETS.TEST."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.engine.evaluator import Results, build_evaluator
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.utils.comm import is_main_process
from maskrcnn_benchmark.utils.devices import select_device
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.weights.trained import Trained


def test(
    cfg: Config, model: nn.Module, distributed: bool, dllogger: Any = None
) -> list[Any] | None:
    """On rank 0, what `evaluate` returns for each data set. NVIDIA's `dllogger` is not used."""
    evaluator = build_evaluator(cfg, model, next(model.parameters()).device, distributed)
    results = evaluator(model)
    if describe(cfg).classifies:
        return list(results.values()) if is_main_process() else None
    return [scores.original() for scores in evaluator.scores] if is_main_process() else None


test.__test__ = False  # type: ignore[attr-defined]


def score_trained(trained: Trained, local_rank: int, distributed: bool) -> Results:
    """Also records each data set's figures, with the weights' source, in its `results.json`."""
    cfg = trained.cfg
    device = select_device(cfg.MODEL.DEVICE, local_rank if distributed else None)
    model = trained.build().to(device)
    evaluator = build_evaluator(cfg, model, device, distributed)
    results = evaluator(model)
    for data in evaluator.sets:
        if data.folder and is_main_process():
            with atomic_write(Path(data.folder, "results.json"), "w") as file:
                record = {"weights": trained.source, "results": results[data.name]}
                json.dump(record, file, indent=2)
    return results
