"""`mlperf.log`, and what each benchmark must state in it."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.modeling.detector.family import CLASSIFICATION
from maskrcnn_benchmark.utils.comm import is_main_process
from maskrcnn_benchmark.utils.extras import import_extra

RULESETS = {"maskrcnn": "3.1.0", "retinanet": "5.1.0", "resnet": "4.0.0"}
"""The last round that had each benchmark."""


def benchmark_of(cfg: Config) -> str:
    outputs = describe(cfg)
    if outputs.classifies:
        return "resnet"
    return "retinanet" if outputs.class_key == "MODEL.RETINANET.NUM_CLASSES" else "maskrcnn"


class MLPerfLog:
    """Every rank may call it; the first writes. Of two logs, a successful one keeps the name."""

    def __init__(self, folder: str) -> None:
        mllog = import_extra("mlperf_logging.mllog.mllog", "mlperf")
        self._lines = logging.Logger("mlperf", logging.INFO)
        if is_main_process():
            path = Path(folder, "mlperf.log")
            if path.exists():
                spare = Path(f"{path}.{len(list(path.parent.glob('mlperf.log*')))}")
                if b'"status": "success"' in path.read_bytes():
                    path = spare
                else:
                    path.rename(spare)
            self._lines.addHandler(logging.FileHandler(path, encoding="utf-8"))
        self._writer = mllog.MLLogger(self._lines, root_dir=str(Path(__file__).parents[2]))

    def event(self, key: str, value: Any = None, **metadata: Any) -> None:
        write = {"start": self._writer.start, "stop": self._writer.end}
        write.get(key.rpartition("_")[2], self._writer.event)(key, value, metadata, stack_offset=2)

    def close(self) -> None:
        for handler in self._lines.handlers:
            handler.close()


def submission(cfg: Config) -> dict[str, Any]:
    names = ("ORG", "PLATFORM", "DIVISION", "STATUS")
    return {
        "submission_benchmark": benchmark_of(cfg),
        **{f"submission_{name.lower()}": cfg.MLPERF[name] for name in names},
        "cache_clear": cfg.MLPERF.CACHE_CLEARED,
    }


def hyperparameters(cfg: Config, steps_per_epoch: int) -> dict[str, Any]:
    solver = cfg.SOLVER
    values = {
        "global_batch_size": solver.IMS_PER_BATCH,
        "gradient_accumulation_steps": solver.ACCUMULATE_STEPS if solver.ACCUMULATE_GRAD else 1,
        "opt_name": solver.OPTIMIZER,
    }
    if benchmark_of(cfg) == "resnet" and solver.OPTIMIZER == "lars":
        return values | {
            "lars_epsilon": 0,
            "lars_opt_base_learning_rate": solver.BASE_LR,
            "lars_opt_end_learning_rate": solver.END_LR,
            "lars_opt_learning_rate_decay_poly_power": solver.POLY_POWER,
            "lars_opt_learning_rate_decay_steps": solver.MAX_ITER,
            "lars_opt_learning_rate_warmup_epochs": solver.WARMUP_ITERS / steps_per_epoch,
            "lars_opt_momentum": solver.MOMENTUM,
            "lars_opt_weight_decay": solver.WEIGHT_DECAY,
        }
    values |= {
        "opt_base_learning_rate": solver.BASE_LR,
        "opt_weight_decay": solver.WEIGHT_DECAY,
        "opt_learning_rate_warmup_factor": solver.WARMUP_FACTOR,
    }
    if benchmark_of(cfg) != "maskrcnn":
        return values | {"opt_learning_rate_warmup_epochs": solver.WARMUP_ITERS / steps_per_epoch}
    return values | {
        "opt_learning_rate_warmup_steps": solver.WARMUP_ITERS,
        "opt_learning_rate_decay_factor": solver.GAMMA,
        "opt_learning_rate_decay_steps": list(solver.STEPS),
        "num_image_candidates": cfg.MODEL.RPN.FPN_POST_NMS_TOP_N_TRAIN,
        "min_image_size": int(np.min(cfg.INPUT.MIN_SIZE_TRAIN)),
        "max_image_size": cfg.INPUT.MAX_SIZE_TRAIN,
    }


def accuracy(benchmark: str, metrics: dict[str, dict[str, float]]) -> Any:
    if benchmark == "resnet":
        return metrics[CLASSIFICATION]["top1"]
    if benchmark == "retinanet":
        return metrics["bbox"]["AP"]
    return {"BBOX": metrics["bbox"]["AP"], "SEGM": metrics["segm"]["AP"]}
