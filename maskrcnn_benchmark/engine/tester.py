"""Score a model, or a checkpoint, on DATASETS.TEST."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.engine.evaluator import Results, build_evaluator
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import build_detection_model, describe
from maskrcnn_benchmark.utils.comm import is_main_process
from maskrcnn_benchmark.utils.devices import select_device
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer
from maskrcnn_benchmark.weights.matching import layers
from maskrcnn_benchmark.weights.starting import suit_weights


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


def load_trained(cfg: Config, weights: str | None = None) -> tuple[nn.Module, str]:
    """The model and the source of its weights: `weights`, OUTPUT_DIR's last, or MODEL.WEIGHT."""
    model = build_detection_model(cfg)
    checkpointer = DetectronCheckpointer(cfg, model, save_dir=cfg.OUTPUT_DIR)
    checkpointer.load(weights or cfg.MODEL.WEIGHT, use_latest=not weights)
    remedy = "Name a trained checkpoint of this config with --ckpt or MODEL.WEIGHT."
    if not checkpointer.source:
        raise InputError(f"There is no checkpoint in {cfg.OUTPUT_DIR!r}. {remedy}")
    if missing := checkpointer.report.fresh:
        raise InputError(f"{checkpointer.source} has no weights for {layers(missing)}. {remedy}")
    return model.eval(), checkpointer.source


def score_checkpoint(
    cfg: Config, weights: str | None, local_rank: int, distributed: bool
) -> Results:
    """Also records each data set's figures, with the weights' source, in its `results.json`."""
    device = select_device(cfg.MODEL.DEVICE, local_rank if distributed else None)
    cfg = suit_weights(cfg, weights)
    model, source = load_trained(cfg, weights)
    evaluator = build_evaluator(cfg, model.to(device), device, distributed)
    results = evaluator(model)
    for data in evaluator.sets:
        if data.folder and is_main_process():
            with atomic_write(Path(data.folder, "results.json"), "w") as file:
                json.dump({"weights": source, "results": results[data.name]}, file, indent=2)
    return results
