"""Choose the hooks that a run's config asks for, in the order in which they must run."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.engine.evaluator import Evaluator
from maskrcnn_benchmark.engine.hooks.averaging import WeightAverage
from maskrcnn_benchmark.engine.hooks.budget import TimeBudget
from maskrcnn_benchmark.engine.hooks.final_scores import BestModelTest
from maskrcnn_benchmark.engine.hooks.freezing import Freezer
from maskrcnn_benchmark.engine.hooks.kept_classes import KeptLayers, PseudoLabelling
from maskrcnn_benchmark.engine.hooks.monitor import Monitor
from maskrcnn_benchmark.engine.hooks.previews import Previews
from maskrcnn_benchmark.engine.hooks.profiling import DataWatch
from maskrcnn_benchmark.engine.hooks.saving import BestKeeper, Saver
from maskrcnn_benchmark.engine.hooks.signals import Interruption
from maskrcnn_benchmark.engine.hooks.validation import (
    EarlyStopping,
    EvaluationSchedule,
    FinalTest,
    Validation,
)
from maskrcnn_benchmark.engine.loop import HOOKS, Hook, Trainer
from maskrcnn_benchmark.modeling.detector.family import CLASSIFICATION
from maskrcnn_benchmark.modeling.roi_heads.head import fresh_heads
from maskrcnn_benchmark.structures.model_info import info_of
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.wrappers import unwrap
from maskrcnn_benchmark.weights.checkpointer import Checkpointer
from maskrcnn_benchmark.weights.run_folder import RunFolder

if TYPE_CHECKING:
    from maskrcnn_benchmark.engine.assembly import Run


def build_hooks(run: "Run", evaluator: Evaluator | None, final_test: bool) -> list[Hook]:
    """The built-in hooks and the user's own for a run that has its data.

    `evaluator` scores the validation sets, if there are any. `final_test` has it score the last
    model too.
    """
    cfg = run.cfg
    solver = cfg.SOLVER
    hooks: list[Hook] = []
    if cfg.MODEL.FREEZE:
        hooks.append(Freezer(cfg.MODEL.FREEZE, end=cfg.MODEL.UNFREEZE_AT))
    if run.kept_classes:
        hooks += _keeping_hooks(run)
    if solver.EMA_DECAY:
        hooks.append(
            WeightAverage(run.model, solver.EMA_DECAY, solver.EMA_PERIOD, solver.EMA_START)
        )
    for name in solver.HOOKS:
        made = HOOKS[name](cfg)
        hooks.extend([made] if isinstance(made, Hook) else made)

    budget = None
    if solver.MAX_MINUTES and hasattr(run.scheduler, "replan"):
        budget = TimeBudget(solver, len(run.loader))
        hooks.append(budget)
    monitor = Monitor(solver.LOG_PERIOD, run.folder, cfg.TRACKERS, flatten(cfg))
    saver = Saver(
        run.checkpointer,
        solver.CHECKPOINT_PERIOD,
        run.arguments,
        on=cfg.SAVE_CHECKPOINTS,
        keep=solver.KEEP_CHECKPOINTS,
    )
    hooks += [monitor, DataWatch(), Interruption(), saver]

    if evaluator:
        hooks += _validation_hooks(run, evaluator, monitor, final_test, budget)
    if final := run.final_evaluator:
        if budget and evaluator:
            budget.closing_evaluations = _image_count(final) / _image_count(evaluator)
        elif budget:
            budget.limit_evaluations(final, EvaluationSchedule.never(), final_test=True)
        hooks.append(BestModelTest(final, run.folder))
    return hooks


def _keeping_hooks(run: "Run") -> list[Hook]:
    """The hooks that keep the classes which only the starting weights know."""
    names = info_of(run.model).classes.names
    thresholds = {names.index(name) + 1: least for name, least in run.kept_classes.items()}
    fresh = set(run.arguments["fresh_tensors"])
    untrained = fresh_heads(unwrap(run.model), fresh)
    return [
        PseudoLabelling(run.cfg, run.training_sets(), thresholds, untrained),
        KeptLayers(run.model, thresholds.keys(), fresh, run.cfg.SOLVER.SHARED_STEPS),
    ]


def _validation_hooks(
    run: "Run", evaluator: Evaluator, monitor: Monitor, final_test: bool, budget: TimeBudget | None
) -> list[Hook]:
    """The hooks that score the validation sets, and those that act on the scores."""
    cfg = run.cfg
    solver = cfg.SOLVER
    mlperf = cfg.MLPERF
    periods = [(0, solver.TEST_PERIOD)]
    targets = {}
    if cfg.PER_EPOCH_EVAL:
        first, between = mlperf.EVAL_EPOCHS
        epoch = run.steps_per_epoch()
        periods.append((first * epoch, between * epoch))
        targets = {
            "bbox": mlperf.MIN_BBOX_MAP,
            "segm": mlperf.MIN_SEGM_MAP,
            CLASSIFICATION: mlperf.MIN_TOP1,
        }
    schedule = EvaluationSchedule(periods, solver.EVALUATIONS, at_end=mlperf.LOG)
    due: Callable[[Trainer], bool] = schedule
    if budget:
        budget.limit_evaluations(evaluator, schedule, final_test)
        due = budget.due
    saves = run.folder and cfg.SAVE_CHECKPOINTS and isinstance(run.checkpointer, Checkpointer)
    may_keep_best = bool(saves) and solver.KEEP_BEST
    scores_end = final_test or schedule.times > 0
    scores_start = run.start_knows_classes and may_keep_best and scores_end and not mlperf.LOG
    validation = Validation(
        evaluator,
        monitor,
        due,
        targets,
        loss_period=solver.TEST_PERIOD,
        background=cfg.TEST.BACKGROUND,
        scores_start=scores_start,
    )

    hooks: list[Hook] = []
    has_best = run.iteration > 0 and RunFolder(run.folder).best_checkpoint.exists()
    has_choice = schedule.repeats or scores_start or has_best
    if may_keep_best and has_choice and comm.is_main_process():
        folders = [data.folder for data in evaluator.sets]
        hooks.append(BestKeeper(run.checkpointer, folders, solver.BEST_BY_MEAN))
    if not mlperf.LOG:  # It would be on the clock.
        hooks.append(Previews(validation))
    if solver.PATIENCE:
        hooks.append(EarlyStopping(solver.PATIENCE, solver.BEST_BY_MEAN))
    hooks.append(validation)
    if final_test:
        hooks.append(FinalTest(validation))
    return hooks


def _image_count(evaluator: Evaluator) -> int:
    """The number of images in all the evaluator's test sets."""
    return sum(map(len, evaluator.datasets.values()))
