"""A run that is timed and logged by MLPerf's rules."""

import logging
import time
from typing import Any

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.engine.loop import Evaluation, Hook, StepRecord, Trainer
from maskrcnn_benchmark.engine.steps.build import warm_up
from maskrcnn_benchmark.engine.steps.plain import Step
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.mlperf import log as mlperf_log
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.utils import comm

logger = logging.getLogger("maskrcnn_benchmark.trainer")


class MLPerfRun(Hook):
    """Make it before the model, and call `start` before any data is read."""

    def __init__(self, cfg: Config) -> None:
        self.benchmark = mlperf_log.benchmark_of(cfg)
        if self.benchmark == "maskrcnn" and not describe(cfg).masks:
            raise InputError("MLPerf has no benchmark of this model. Set MLPERF.LOG False.")
        if not (cfg.PER_EPOCH_EVAL and cfg.OUTPUT_DIR) or cfg.SOLVER.TEST_PERIOD:
            raise InputError(
                "MLPERF.LOG needs an OUTPUT_DIR, PER_EPOCH_EVAL True and SOLVER.TEST_PERIOD 0."
            )
        allowed = 1000, 1000 * cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size()
        closed = (self.benchmark, cfg.MLPERF.DIVISION) == ("maskrcnn", "closed")
        if closed and cfg.MODEL.RPN.FPN_POST_NMS_TOP_N_TRAIN not in allowed:
            logger.warning(
                "MLPerf's rules want MODEL.RPN.FPN_POST_NMS_TOP_N_TRAIN %d or %d", *allowed
            )
        self.log, self._running = mlperf_log.MLPerfLog(cfg.OUTPUT_DIR), False
        self._state(mlperf_log.submission(cfg))
        self.log.event("init_start")

    def _state(self, values: dict[str, Any]) -> None:
        for key, value in values.items():
            self.log.event(key, value)

    def start(self, cfg: Config, step: Step) -> None:
        self.log.event("seed", cfg.SEED)
        warm_up(cfg, step)
        comm.synchronize()
        self.log.event("init_stop")
        self.log.event("run_start")
        self._started, self._running = time.perf_counter(), True
        comm.synchronize()

    def describe(self, cfg: Config, loader: Any, test_loader: Any) -> None:
        self.epoch = loader.iters_per_epoch
        self._state(mlperf_log.hyperparameters(cfg, self.epoch))
        self._state(
            {"train_samples": len(loader.dataset), "eval_samples": len(test_loader.dataset)}
        )

    def _epoch_of(self, iteration: int) -> int:
        return -(-iteration // self.epoch)

    def before_train(self, trainer: Trainer) -> None:
        self._first, self._images = trainer.iteration, trainer.images
        if self._first:
            logger.warning("This run is resumed, so its MLPerf log is no result and ends aborted")

    def before_step(self, trainer: Trainer) -> None:
        if trainer.iteration % self.epoch == 0 or trainer.iteration == self._first:
            self.log.event("epoch_start", epoch_num=self._epoch_of(trainer.iteration + 1))

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        if record.iteration % self.epoch == 0 or record.iteration == trainer.max_iter:
            self.log.event("epoch_stop", epoch_num=self._epoch_of(record.iteration))

    def before_evaluation(self, trainer: Trainer) -> None:
        if self._running:
            self.log.event("eval_start", epoch_num=self._epoch_of(trainer.iteration))

    def after_evaluation(self, trainer: Trainer, evaluation: Evaluation) -> None:
        if self._running:
            epoch = self._epoch_of(evaluation.iteration)
            value = mlperf_log.accuracy(self.benchmark, next(iter(evaluation.results.values())))
            self.log.event("eval_accuracy", value, epoch_num=epoch)
            self.log.event("eval_stop", epoch_num=epoch)

    def after_train(self, trainer: Trainer) -> None:
        self._stop(trainer.status == "target_reached" and not self._first)
        images = (trainer.images - self._images) * comm.get_world_size()
        if images and comm.is_main_process():
            rate = images / (time.perf_counter() - self._started)
            print(f"&&&& MLPERF METRIC THROUGHPUT={rate:.4f} images / s", flush=True)

    def _stop(self, success: bool) -> None:
        if self._running:
            self._running = False
            self.log.event("run_stop", status="success" if success else "aborted")

    def close(self) -> None:
        self._stop(False)
        self.log.close()
