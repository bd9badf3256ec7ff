"""A run that is timed by MLPerf's rules, and what each benchmark must state in `mlperf.log`."""

import logging
import time
from pathlib import Path

import numpy as np

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.interface import BaseTrainingLoader, Loader
from maskrcnn_benchmark.engine.loop import Evaluation, Hook, StepRecord, Trainer
from maskrcnn_benchmark.engine.steps.build import warm_up
from maskrcnn_benchmark.engine.steps.plain import Step
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.modeling.detector.family import CLASSIFICATION
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.comm import is_main_process
from maskrcnn_benchmark.utils.imports import import_extra

logger = logging.getLogger("maskrcnn_benchmark.trainer")

RULESETS = {"maskrcnn": "3.1.0", "retinanet": "5.1.0", "resnet": "4.0.0"}
"""The last round that had each benchmark."""


def benchmark_of(cfg: Config) -> str:
    """MLPerf's name for the benchmark of the config's model: resnet, retinanet or maskrcnn."""
    outputs = describe(cfg)
    if outputs.classifies:
        return "resnet"
    return "retinanet" if outputs.class_key == "MODEL.RETINANET.NUM_CLASSES" else "maskrcnn"


class MLPerfLog:
    """The writer of a folder's `mlperf.log`. Every rank may call it, and the first writes.

    If the folder has a log already, one of the two gets a numbered name. That is the earlier log,
    unless it records a success.
    """

    def __init__(self, folder: str) -> None:
        """Open mlperf.log on rank 0. An earlier log is never overwritten."""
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

    def event(self, key: str, value: object = None, **metadata: object) -> None:
        """Write one line. A key that ends in `_start` or `_stop` opens or closes an interval."""
        interval_writers = {"start": self._writer.start, "stop": self._writer.end}
        write = interval_writers.get(key.rpartition("_")[2], self._writer.event)
        write(key, value, metadata, stack_offset=2)

    def close(self) -> None:
        for handler in self._lines.handlers:
            handler.close()


def submission(cfg: Config) -> dict[str, object]:
    """The log entries that say who submits which benchmark, on what platform."""
    names = ("ORG", "PLATFORM", "DIVISION", "STATUS")
    return {
        "submission_benchmark": benchmark_of(cfg),
        **{f"submission_{name.lower()}": cfg.MLPERF[name] for name in names},
        "cache_clear": cfg.MLPERF.CACHE_CLEARED,
    }


def hyperparameters(cfg: Config, steps_per_epoch: int) -> dict[str, object]:
    """The hyperparameters that the benchmark's rules want logged, under MLPerf's names."""
    solver = cfg.SOLVER
    values: dict[str, object] = {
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


def accuracy(benchmark: str, metrics: dict[str, dict[str, float]]) -> float | dict[str, float]:
    """The value that the benchmark logs as `eval_accuracy`: top-1, box AP, or box and mask AP."""
    if benchmark == "resnet":
        return metrics[CLASSIFICATION]["top1"]
    if benchmark == "retinanet":
        return metrics["bbox"]["AP"]
    return {"BBOX": metrics["bbox"]["AP"], "SEGM": metrics["segm"]["AP"]}


class MLPerfRun(Hook):
    """Times a run by MLPerf's rules, and writes its events to `mlperf.log`.

    Make it before the model, and call `start` before any data is read.
    """

    def __init__(self, cfg: Config) -> None:
        """Check that the config suits MLPerf, then log the submission and `init_start`."""
        self.benchmark = benchmark_of(cfg)
        if self.benchmark == "maskrcnn" and not describe(cfg).masks:
            raise InputError("MLPerf has no benchmark of this model. Set MLPERF.LOG False.")
        if not (cfg.PER_EPOCH_EVAL and cfg.OUTPUT_DIR) or cfg.SOLVER.TEST_PERIOD:
            raise InputError(
                "MLPERF.LOG needs an OUTPUT_DIR, PER_EPOCH_EVAL True and SOLVER.TEST_PERIOD 0."
            )
        per_image = 1000
        per_batch = per_image * cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size()
        is_closed = self.benchmark == "maskrcnn" and cfg.MLPERF.DIVISION == "closed"
        if is_closed and cfg.MODEL.RPN.FPN_POST_NMS_TOP_N_TRAIN not in (per_image, per_batch):
            logger.warning(
                "MLPerf's rules want MODEL.RPN.FPN_POST_NMS_TOP_N_TRAIN %d or %d",
                per_image,
                per_batch,
            )
        self.log = MLPerfLog(cfg.OUTPUT_DIR)
        self._running = False
        self._log_all(submission(cfg))
        self.log.event("init_start")

    def _log_all(self, values: dict[str, object]) -> None:
        """Log each key and value as an MLPerf event."""
        for key, value in values.items():
            self.log.event(key, value)

    def start(self, cfg: Config, step: Step) -> None:
        """Warm the step up on synthetic data, and then start the clock on all ranks together."""
        self.log.event("seed", cfg.SEED)
        warm_up(cfg, step)
        comm.synchronize()
        self.log.event("init_stop")
        self.log.event("run_start")
        self._started = time.perf_counter()
        self._running = True
        comm.synchronize()

    def describe(self, cfg: Config, loader: BaseTrainingLoader, test_loader: Loader) -> None:
        """Log the hyperparameters and the sizes of the data sets."""
        assert loader.iters_per_epoch is not None  # A timed run has this package's own loader.
        self.steps_per_epoch = loader.iters_per_epoch
        self._log_all(hyperparameters(cfg, self.steps_per_epoch))
        self._log_all(
            {"train_samples": len(loader.dataset), "eval_samples": len(test_loader.dataset)}
        )

    def _epoch_of(self, iteration: int) -> int:
        """The epoch that holds this step. Both count from 1."""
        return -(-iteration // self.steps_per_epoch)

    def before_train(self, trainer: Trainer) -> None:
        """Note where this start begins, and warn that a resumed run is no MLPerf result."""
        self._first_step = trainer.iteration
        self._images_before = trainer.images
        if self._first_step:
            logger.warning("This run is resumed, so its MLPerf log is no result and ends aborted")

    def before_step(self, trainer: Trainer) -> None:
        """Log `epoch_start` before an epoch's first step, and before this start's first."""
        if trainer.iteration % self.steps_per_epoch == 0 or trainer.iteration == self._first_step:
            self.log.event("epoch_start", epoch_num=self._epoch_of(trainer.iteration + 1))

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        """Log `epoch_stop` after the last step of an epoch or of the run."""
        if record.iteration % self.steps_per_epoch == 0 or record.iteration == trainer.max_iter:
            self.log.event("epoch_stop", epoch_num=self._epoch_of(record.iteration))

    def before_evaluation(self, trainer: Trainer) -> None:
        """Log `eval_start`, if the clock is running."""
        if self._running:
            self.log.event("eval_start", epoch_num=self._epoch_of(trainer.iteration))

    def after_evaluation(self, trainer: Trainer, evaluation: Evaluation) -> None:
        """Log the first test set's accuracy and `eval_stop`, if the clock is running."""
        if self._running:
            epoch = self._epoch_of(evaluation.iteration)
            value = accuracy(self.benchmark, next(iter(evaluation.results.values())))
            self.log.event("eval_accuracy", value, epoch_num=epoch)
            self.log.event("eval_stop", epoch_num=epoch)

    def after_train(self, trainer: Trainer) -> None:
        """Stop the clock, and print the throughput."""
        self._stop(trainer.status == "target_reached" and not self._first_step)
        images = (trainer.images - self._images_before) * comm.get_world_size()
        if images and comm.is_main_process():
            rate = images / (time.perf_counter() - self._started)
            print(f"&&&& MLPERF METRIC THROUGHPUT={rate:.4f} images / s", flush=True)

    def _stop(self, success: bool) -> None:
        """Log the end of the run, unless that has been done."""
        if self._running:
            self._running = False
            self.log.event("run_stop", status="success" if success else "aborted")

    def close(self) -> None:
        """Log the run as unsuccessful if it is still going, and close the log."""
        self._stop(success=False)
        self.log.close()
