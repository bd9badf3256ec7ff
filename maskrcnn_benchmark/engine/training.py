"""A whole run: `train` from a config, and `fit` from a folder of labelled images."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import torch
from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.formats.entries import identity
from maskrcnn_benchmark.data.given_data import Data
from maskrcnn_benchmark.data.loading.build import training_loader, write_labels
from maskrcnn_benchmark.data.record import DataRecord, record_of
from maskrcnn_benchmark.engine.assembly import Run
from maskrcnn_benchmark.engine.detector import Detector, Overrides, as_words
from maskrcnn_benchmark.engine.distributed import process_group
from maskrcnn_benchmark.engine.evaluator import Evaluator, build_evaluator, build_final_evaluator
from maskrcnn_benchmark.engine.hooks.mlperf_timing import MLPerfRun
from maskrcnn_benchmark.engine.hooks.validation import EarlyStopping
from maskrcnn_benchmark.engine.plan import Plan
from maskrcnn_benchmark.engine.recipes import plan_for_data
from maskrcnn_benchmark.engine.resuming import Changes, EarlierRun
from maskrcnn_benchmark.engine.thresholds import store_thresholds
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import classes_of_model, describe
from maskrcnn_benchmark.reporting.outcome import log_outcome
from maskrcnn_benchmark.reporting.report import report_on_run
from maskrcnn_benchmark.utils import comm, env, run_files, slurm  # noqa: F401  (`env` is a site's start-up)
from maskrcnn_benchmark.utils.devices import deterministic
from maskrcnn_benchmark.utils.logger import setup_logger
from maskrcnn_benchmark.utils.miscellaneous import save_config
from maskrcnn_benchmark.weights.run_folder import RunFolder

logger = logging.getLogger("maskrcnn_benchmark")


def train(
    cfg: Config,
    local_rank: int,
    distributed: bool,
    skip_test: bool = False,
    plan: Plan | None = None,
) -> nn.Module:
    """Train or resume in OUTPUT_DIR, then score on DATASETS.TEST. Returns the model.

    If `distributed`, the process group must exist. A finished run is left as it is.
    """
    with ExitStack() as stack:
        folder = RunFolder(cfg.OUTPUT_DIR)
        stack.enter_context(folder.claim())
        if cfg.DETERMINISTIC:
            stack.enter_context(deterministic())
        if not logger.handlers:
            setup_logger(logger.name, cfg.OUTPUT_DIR, comm.get_rank())
        timed = stack.enter_context(closing(MLPerfRun(cfg))) if cfg.MLPERF.LOG else None
        run = Run.of(cfg, local_rank, distributed)
        cfg, solver, earlier = run.cfg, run.cfg.SOLVER, run.earlier
        is_over = earlier is not None and earlier.is_finished and not earlier.is_lengthened(cfg)
        if earlier and is_over:
            earlier.refuse_changes(cfg)
        changes = _note_start(run, plan)
        if timed:
            timed.start(cfg, run.choose_step())
        known = classes_of_model(run.model), record_of(run.model)
        run.feed(training_loader(cfg, distributed, run.iteration, cfg.SEED, *known, not earlier))

        final_test, evaluator = bool(cfg.DATASETS.TEST) and not skip_test, None
        repeatedly = solver.EVALUATIONS and cfg.DATASETS.TEST
        if final_test or repeatedly or cfg.PER_EPOCH_EVAL or solver.TEST_PERIOD:
            evaluator = build_evaluator(cfg, run.model, run.device, distributed)
        if not skip_test:
            run.final_evaluator = build_final_evaluator(cfg, run.model, run.device, distributed)
        if timed and evaluator:
            timed.describe(cfg, run.loader, evaluator.sets[0].loader)
        record = run.record_data(evaluator)
        if earlier:
            earlier.refuse_futile_changes(changes, len(run.loader))
            _compare_data(run, earlier, record, is_over)
        if earlier and is_over and comm.broadcast(earlier.is_concluded()):
            logger.info(
                "This run is already complete, after %d steps. To train anew, choose another "
                "OUTPUT_DIR; to go on, %s.",
                *(earlier.iteration, earlier.remedy()),
            )
            if comm.is_main_process() and not folder.report.exists():
                _conclude(cfg, evaluator)
            elif comm.is_main_process():
                log_outcome(folder.read_summary())
            return run.model
        refuse_replacing_data(cfg)
        if cfg.OUTPUT_DIR and comm.is_main_process():
            if not earlier:
                folder.set_aside_earlier_run(cfg.MODEL.WEIGHT, cfg.SAVE_CHECKPOINTS)
            # An old summary describes the run before it was resumed or lengthened.
            folder.summary.unlink(missing_ok=True)
            save_config(cfg, folder.config)
            write_labels(cfg, run.loader.dataset)
            record.write(cfg.OUTPUT_DIR)
        run.execute(evaluator, final_test, first_hooks=[timed] if timed else [])
        if cfg.OUTPUT_DIR and comm.is_main_process():
            _conclude(cfg, evaluator)
    return run.model


def refuse_replacing_data(cfg: Config) -> None:
    """Refuse a run whose file of class names has the path of its data's annotations."""
    labels = os.path.join(cfg.OUTPUT_DIR, run_files.LABELS)
    entries = (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST)
    if cfg.OUTPUT_DIR and identity(labels) in map(identity, entries):
        raise InputError(f"The run would replace the data's {labels}. Choose another OUTPUT_DIR.")


def _conclude(cfg: Config, evaluator: Evaluator | None) -> None:
    if evaluator and cfg.SAVE_CHECKPOINTS:
        store_thresholds(cfg.OUTPUT_DIR, evaluator)
    report_on_run(cfg)
    log_outcome(RunFolder(cfg.OUTPUT_DIR).read_summary())


def _note_start(run: Run, plan: Plan | None) -> Changes:
    """Keep the command, and the settings that change at this step, for the checkpoints."""
    if plan:
        commands = [c for c in run.arguments.get("commands", []) if c != plan.command]
        run.arguments["commands"] = [*commands, plan.command]
    changes = run.earlier.changes(run.cfg) if run.earlier else {}
    if "MODEL.WEIGHT" in changes:  # It is not read, so the record must not name it.
        run.cfg.MODEL.WEIGHT = run.checkpointer.cfg.MODEL.WEIGHT = changes.pop("MODEL.WEIGHT")[0]
    for key, (old, new) in changes.items():
        change = {"iteration": run.iteration, "key": key, "old": old, "new": new}
        run.arguments.setdefault("changes", []).append(change)
    return changes


def _compare_data(run: Run, earlier: EarlierRun, record: DataRecord, is_over: bool) -> None:
    """A run keeps its training data. On other test data, its earlier scores no longer rank."""
    if record.differs(earlier.record, "training"):
        raise earlier.other_data("training")
    if record.differs(earlier.record, "testing"):
        if is_over:
            raise InputError(
                f"The run in {earlier.folder} has finished, and was scored on other images or "
                f"labels. To score it on these, use `maskrcnn test {earlier.folder} --data PATH`."
            )
        logger.warning("The test data has changed, so the best model is chosen anew")
        run.arguments["trainer"]["hooks"].pop(EarlyStopping.state_key, None)
        old = f"{earlier.settings['DATASETS.TEST']}, fingerprint {earlier.record.testing[:8]}"
        new = f"{run.cfg.DATASETS.TEST}, fingerprint {record.testing[:8]}"
        change = {"iteration": run.iteration, "key": "DATASETS.TEST", "old": old, "new": new}
        run.arguments.setdefault("changes", []).append(change)


def fit(
    data: Data,
    output: str | os.PathLike[str] | None = None,
    *,
    config_file: str | os.PathLike[str] | None = None,
    minutes: float | None = None,
    device: str | torch.device | None = None,
    overrides: Overrides = (),
) -> Detector:
    """Train on the labelled images at a path or a list of paths, or resume the run in `output`.

    Returns the run's best model, with its scores in `results`.
    """
    slurm.export_ranks()
    named = {
        "OUTPUT_DIR": None if output is None else os.path.expanduser(output),
        "SOLVER.MAX_MINUTES": minutes,
        "MODEL.DEVICE": None if device is None else str(device),
    }
    given = {key: value for key, value in named.items() if value is not None}
    plan = plan_for_data(data, config_file, [*as_words(overrides), *as_words(given)])
    cfg, local_rank = plan.cfg, int(os.environ.get("LOCAL_RANK", 0))
    if describe(cfg).classifies:
        raise InputError("fit returns a detector. Train a classifier with `maskrcnn train`.")
    if not (cfg.OUTPUT_DIR and cfg.SAVE_CHECKPOINTS):
        raise InputError(
            "fit returns the saved model, so it needs OUTPUT_DIR and SAVE_CHECKPOINTS."
        )
    with (
        process_group(cfg.MODEL.DEVICE, local_rank, cfg.OUTPUT_DIR) as distributed,
        RunFolder(cfg.OUTPUT_DIR).claim(),
        _logging_to(cfg.OUTPUT_DIR),
    ):
        plan.log()
        trained_on = next(train(cfg, local_rank, distributed, plan=plan).parameters()).device
        comm.synchronize()
    detector = Detector.load(cfg.OUTPUT_DIR, {"IMPORTS": cfg.IMPORTS}, device=trained_on)
    summary = RunFolder(cfg.OUTPUT_DIR).read_summary()
    detector.results = summary.get("best", summary.get("results")) or {}
    return detector


@contextmanager
def _logging_to(folder: str) -> Iterator[None]:
    """What the caller does after the run stays out of its log."""
    level, handlers = logger.level, set(logger.handlers)
    try:
        setup_logger(logger.name, folder, comm.get_rank())
        yield
    finally:
        logger.setLevel(level)
        for handler in set(logger.handlers) - handlers:
            logger.removeHandler(handler)
            handler.close()
