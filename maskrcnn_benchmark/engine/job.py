"""Put a trainer together as a config says, and run it to its summary."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from datetime import timedelta
from functools import partial
from typing import Any

from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.engine.distributed.heartbeat import watching_ranks
from maskrcnn_benchmark.engine.evaluator import Evaluator
from maskrcnn_benchmark.engine.hooks.averaging import WeightAverage
from maskrcnn_benchmark.engine.hooks.budget import TimeBudget
from maskrcnn_benchmark.engine.hooks.freezing import Freezer
from maskrcnn_benchmark.engine.hooks.monitor import Monitor
from maskrcnn_benchmark.engine.hooks.previews import Previews
from maskrcnn_benchmark.engine.hooks.profiling import DataWatch, Tracer
from maskrcnn_benchmark.engine.hooks.saving import BestKeeper, Saver
from maskrcnn_benchmark.engine.hooks.signals import Interruption
from maskrcnn_benchmark.engine.hooks.validation import (
    EarlyStopping,
    FinalTest,
    Timetable,
    Validation,
)
from maskrcnn_benchmark.engine.loop import Hook, Trainer
from maskrcnn_benchmark.engine.parts import Parts
from maskrcnn_benchmark.engine.registry import HOOKS
from maskrcnn_benchmark.engine.steps.plain import Step
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers.native import operator_status
from maskrcnn_benchmark.modeling.detector.family import CLASSIFICATION
from maskrcnn_benchmark.reporting.summary import write_summary
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.devices import deterministic, dtype_name
from maskrcnn_benchmark.utils.ownership import is_built_in

logger = logging.getLogger("maskrcnn_benchmark.trainer")

_TEST_COST = 0.5
"""Of a test image, as a share of a training image's time."""


def _recipe_hooks(cfg: Config, model: nn.Module) -> Iterator[Hook]:
    if cfg.MODEL.FREEZE:
        yield Freezer(cfg.MODEL.FREEZE, end=cfg.MODEL.UNFREEZE_AT)
    if (solver := cfg.SOLVER).EMA_DECAY:
        yield WeightAverage(model, solver.EMA_DECAY, solver.EMA_PERIOD, solver.EMA_START)
    for name in solver.HOOKS:
        made = HOOKS[name](cfg)
        yield from [made] if isinstance(made, Hook) else made


class Job:
    """A trainer with the standard hooks."""

    def __init__(
        self,
        parts: Parts,
        step: Step,
        loader: Any,
        seed: int,
        *,
        checkpoint_period: int,
        evaluator: Evaluator | None = None,
        test_period: int = 0,
        per_epoch: bool = False,
        final_test: bool = False,
        first_hooks: Sequence[Hook] = (),
        hooks: Sequence[Hook] = (),
    ) -> None:
        cfg = parts.cfg
        self.folder = getattr(parts.checkpointer, "save_dir", "")
        self.monitor = Monitor(cfg.SOLVER.LOG_PERIOD, self.folder, cfg.TRACKERS, flatten(cfg))
        self.cfg, self.interruption = cfg, Interruption()
        saving = cfg.SAVE_CHECKPOINTS, cfg.SOLVER.KEEP_CHECKPOINTS
        saver = Saver(parts.checkpointer, checkpoint_period, parts.arguments, *saving)
        solver, budget = cfg.SOLVER, None
        standard = [*first_hooks, *_recipe_hooks(cfg, parts.model)]
        if solver.MAX_MINUTES and hasattr(parts.scheduler, "replan"):
            images = sum(len(data.loader.dataset) for data in evaluator.sets) if evaluator else 0
            reserve = _TEST_COST * images * max(solver.EVALUATIONS, 1) / solver.IMS_PER_BATCH
            standard.append(budget := TimeBudget(solver, len(loader), reserve))
        standard += [self.monitor, DataWatch(), self.interruption, saver]
        if solver.PROFILE_STEPS:
            standard.insert(0, Tracer(self.folder, solver.PROFILE_STEPS))
        self.validation: Validation | None = None
        if evaluator is not None:
            targets = {"bbox": cfg.MLPERF.MIN_BBOX_MAP, "segm": cfg.MLPERF.MIN_SEGM_MAP}
            targets[CLASSIFICATION] = cfg.MLPERF.MIN_TOP1
            epoch = loader.iters_per_epoch if per_epoch else 0
            first, between = cfg.MLPERF.EVAL_EPOCHS
            periods = [(0, test_period), (first * epoch, between * epoch)]
            due = Timetable(periods, solver.EVALUATIONS, cfg.MLPERF.LOG)
            options = targets if per_epoch else {}, test_period, cfg.TEST.BACKGROUND
            self.validation = Validation(evaluator, self.monitor, due, *options)
            writes = self.folder and saver.on and is_built_in(parts.checkpointer)
            if writes and due.repeats and solver.KEEP_BEST and comm.is_main_process():
                standard.append(BestKeeper(parts.checkpointer))
            if not cfg.MLPERF.LOG:  # It would be on the clock.
                standard.append(Previews(self.validation))
            standard += [EarlyStopping(solver.PATIENCE)] * bool(solver.PATIENCE)
            standard += [self.validation, *[FinalTest(self.validation)] * final_test]
        self.trainer = Trainer(
            step, parts.scheduler, loader, len(loader), seed, [*standard, *hooks]
        )
        self.trainer.iteration = parts.arguments.get("iteration", 0)
        if saved := parts.arguments.get("trainer"):
            self.trainer.load_state_dict(saved)
        if budget:
            budget.apply(self.trainer)
        if len(steps := set(comm.all_gather(self.trainer.iteration))) > 1:
            raise InputError(
                f"The ranks would resume after different steps, {sorted(steps)}. "
                "Put OUTPUT_DIR on a file system that all nodes share."
            )

    def run(self) -> None:
        trainer, started = self.trainer, time.perf_counter()
        if trainer.iteration >= trainer.max_iter > 0:
            limit = "MAX_EPOCHS" if self.cfg.SOLVER.MAX_EPOCHS else "MAX_ITER"
            logger.info(
                "This run is already complete, after %d steps. To train anew, choose another "
                "OUTPUT_DIR; to go on, raise SOLVER.%s.",
                trainer.iteration,
                "MAX_MINUTES" if trainer.max_iter < len(trainer.loader) else limit,  # type: ignore[arg-type]
            )
        else:
            precision = dtype_name(trainer.step.options.dtype)
            logger.info("Start training on %s in %s", trainer.device, precision)
        with (
            deterministic() if self.cfg.DETERMINISTIC else nullcontext(),
            self.interruption.listening(),
            watching_ranks(self.cfg.RANK_TIMEOUT, partial(self._give_up, "failed")),
        ):
            try:
                trainer.run()
            except BaseException as error:
                self._give_up("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
                raise
            self._summarise()
        if trainer.status == "interrupted":
            self.interruption.exit()
        total = timedelta(seconds=round(time.perf_counter() - started))
        each = trainer.train_seconds / max(trainer.iteration, 1)
        logger.info("Total training time: %s (%.4f s / it)", total, each)

    def _give_up(self, status: str) -> None:
        self.trainer.status = status
        with suppress(OSError):  # It would hide the cause, which may be the same full disk.
            self._summarise()

    def _summarise(self) -> None:
        trainer, validation = self.trainer, self.validation
        if not (self.folder and comm.is_main_process()):
            return
        scored = validation is not None and validation.latest.iteration == trainer.iteration
        images = trainer.images * comm.get_world_size()
        write_summary(
            self.folder,
            status=trainer.status,
            iteration=trainer.iteration,
            train_seconds=trainer.train_seconds,
            images_per_second=images / trainer.train_seconds if images else 0.0,
            seconds={
                "data": trainer.data_seconds,
                "step": trainer.train_seconds - trainer.data_seconds,
                "evaluation": trainer.evaluation_seconds,
                "checkpoints": trainer.checkpoint_seconds,
            },
            operators=operator_status(trainer.device),
            dtype=dtype_name(trainer.step.options.dtype),
            seed=trainer.seed,
            results=validation.latest.results if validation and scored else {},
        )
