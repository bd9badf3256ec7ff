"""A whole run, for the command and for Python alike: resolve, build, execute and conclude."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import torch
from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.settings import Request, Settings
from maskrcnn_benchmark.data.checks.findings import accept
from maskrcnn_benchmark.data.formats.entries import identity
from maskrcnn_benchmark.data.given_data import Data
from maskrcnn_benchmark.data.loading.build import training_loader, write_labels
from maskrcnn_benchmark.data.record import DataRecord, record_of
from maskrcnn_benchmark.engine.arguments import Overrides, as_words
from maskrcnn_benchmark.engine.assembly import Run
from maskrcnn_benchmark.engine.detector import Detector
from maskrcnn_benchmark.engine.distributed import process_group
from maskrcnn_benchmark.engine.evaluator import Evaluator, build_evaluator, build_final_evaluator
from maskrcnn_benchmark.engine.hooks.mlperf_timing import MLPerfRun
from maskrcnn_benchmark.engine.hooks.validation import EarlyStopping
from maskrcnn_benchmark.engine.thresholds import store_thresholds
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import classes_of_model, describe
from maskrcnn_benchmark.reporting.outcome import log_outcome
from maskrcnn_benchmark.reporting.report import report_on_run
from maskrcnn_benchmark.runs.plan import Plan
from maskrcnn_benchmark.runs.recipe import plan_for_data
from maskrcnn_benchmark.runs.resume import Command, EarlierRun
from maskrcnn_benchmark.runs.settings import Resolution, resolve
from maskrcnn_benchmark.utils import comm, env, slurm  # noqa: F401  (`env` is a site's start-up)
from maskrcnn_benchmark.utils.devices import deterministic, select_device
from maskrcnn_benchmark.utils.logger import setup_logger
from maskrcnn_benchmark.utils.miscellaneous import save_config
from maskrcnn_benchmark.weights.changes import Change, Changes
from maskrcnn_benchmark.weights.run_folder import RunFolder

logger = logging.getLogger("maskrcnn_benchmark")


def train(cfg: Config, local_rank: int, distributed: bool, skip_test: bool = False) -> nn.Module:
    """Train or resume in OUTPUT_DIR, then score on DATASETS.TEST. Returns the model.

    If `distributed`, the process group must exist. A finished run is left as it is.
    """
    return carry_out(Plan(Request(base=cfg)), local_rank, distributed, skip_test)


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
    cfg = plan.cfg
    if describe(cfg).classifies:
        raise InputError("fit returns a detector. Train a classifier with `maskrcnn train`.")
    if not (cfg.OUTPUT_DIR and cfg.SAVE_CHECKPOINTS):
        raise InputError(
            "fit returns the saved model, so it needs OUTPUT_DIR and SAVE_CHECKPOINTS."
        )
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    folder = RunFolder(cfg.OUTPUT_DIR)
    with (
        process_group(cfg.MODEL.DEVICE, local_rank, cfg.OUTPUT_DIR) as distributed,
        folder.claim(),
        _logging_to(cfg.OUTPUT_DIR),
    ):
        trained_on = next(carry_out(plan, local_rank, distributed).parameters()).device
        comm.synchronize()
    detector = Detector.load(cfg.OUTPUT_DIR, {"IMPORTS": cfg.IMPORTS}, device=trained_on)
    summary = folder.read_summary()
    detector.results = summary.get("best", summary.get("results")) or {}
    return detector


def carry_out(plan: Plan, local_rank: int, distributed: bool, skip_test: bool = False) -> nn.Module:
    """Do the run that a plan asks for, as `train` does. Returns the model."""
    with ExitStack() as stack:
        stack.enter_context(RunFolder(plan.cfg.OUTPUT_DIR).claim())
        if plan.cfg.DETERMINISTIC:
            stack.enter_context(deterministic())
        if not logger.handlers:
            setup_logger(logger.name, plan.cfg.OUTPUT_DIR, comm.get_rank())
        clock = stack.enter_context(closing(MLPerfRun(plan.cfg))) if plan.cfg.MLPERF.LOG else None
        run, earlier, changes = _start(plan, local_rank, distributed)
        is_over = False
        if earlier and earlier.is_finished and not earlier.is_lengthened(changes, run.cfg):
            earlier.refuse_changes_after_end(changes)
            is_over = True
        changes.pop("MODEL.WEIGHT", None)  # A resumed run does not read it.
        _record_start(run, plan.command, changes)

        if clock:
            clock.start(run.cfg, run.choose_step())
        evaluator = _attach_data(run, distributed, is_new=earlier is None, skip_test=skip_test)
        if clock and evaluator:
            clock.describe(run.cfg, run.loader, evaluator.sets[0].loader)
        record = run.record_data(evaluator)
        if earlier:
            earlier.refuse_changes_too_late(changes, len(run.loader))
            _compare_data(run, earlier, record, is_over)
        if earlier and is_over and comm.broadcast(earlier.is_concluded()):
            _recall_outcome(run.cfg, earlier, evaluator)
            return run.model

        refuse_replacing_data(run.cfg)
        keeps_files = run.cfg.OUTPUT_DIR and comm.is_main_process()
        if keeps_files:
            _prepare_folder(run, record, is_new=earlier is None)
        final_test = bool(run.cfg.DATASETS.TEST) and not skip_test
        run.execute(evaluator, final_test, first_hooks=[clock] if clock else [])
        if keeps_files:
            _conclude(run.cfg, evaluator)
    return run.model


def start_run(settings: Config | Settings, local_rank: int = 0, distributed: bool = False) -> Run:
    """Resolve the settings and build their run, which has no data yet and has written nothing."""
    if isinstance(settings, Config):
        settings = Settings.of(settings)
    device = select_device(settings.cfg.MODEL.DEVICE, local_rank if distributed else None)
    return _build(resolve(settings), device, distributed)


def _start(
    plan: Plan, local_rank: int, distributed: bool
) -> tuple[Run, EarlierRun | None, Changes]:
    """Resolve, show and build a plan's run. Also returns the run it resumes, and what changes."""
    accept("The data", plan.findings)
    if plan.request.stored or plan.command is None:
        plan.request.warn_of_sizes()
    device = select_device(plan.cfg.MODEL.DEVICE, local_rank if distributed else None)
    resolution = resolve(plan.settings)
    logger.info("%s", plan.describe(resolution.settings))
    run = _build(resolution, device, distributed)
    earlier = resolution.earlier
    return run, earlier.without_tensors() if earlier else None, resolution.changes


def _build(resolution: Resolution, device: torch.device, distributed: bool) -> Run:
    """Build the run of these resolved settings, and keep their origins for its checkpoints."""
    run = Run.build(
        resolution.settings.cfg,
        resolution.source,
        resolution.checkpoint,
        resumes=resolution.earlier is not None,
        device=device,
        distributed=distributed,
    )
    run.arguments["origins"] = resolution.origins
    return run


def _record_start(run: Run, command: Command | None, changes: Changes) -> None:
    """Keep the user's command, and the settings that change at this step, for the checkpoints."""
    if command is not None:
        others = [other for other in run.arguments.get("commands", []) if other != command]
        run.arguments["commands"] = [*others, command]
    for key, change in changes.items():
        _record_change(run, key, change)


def _record_change(run: Run, key: str, change: Change) -> None:
    """Add a setting's change at this step to the history that checkpoints keep."""
    entry = {"iteration": run.iteration, "key": key, "old": change.old, "new": change.new}
    run.arguments.setdefault("changes", []).append(entry)


def _attach_data(run: Run, distributed: bool, is_new: bool, skip_test: bool) -> Evaluator | None:
    """Give the run its training and test data. Returns the evaluator for validation, if any."""
    classes = classes_of_model(run.model)
    record = record_of(run.model)
    run.feed(
        training_loader(run.cfg, distributed, run.iteration, run.cfg.SEED, classes, record, is_new)
    )
    cfg = run.cfg
    scores_test_sets = cfg.DATASETS.TEST and (cfg.SOLVER.EVALUATIONS or not skip_test)
    evaluator = None
    if scores_test_sets or cfg.PER_EPOCH_EVAL or cfg.SOLVER.TEST_PERIOD:
        evaluator = build_evaluator(cfg, run.model, run.device, distributed)
    if not skip_test:
        run.final_evaluator = build_final_evaluator(cfg, run.model, run.device, distributed)
    return evaluator


def _compare_data(run: Run, earlier: EarlierRun, record: DataRecord, is_over: bool) -> None:
    """Refuse other training data. On other test data, let the best model be chosen anew."""
    if record.differs(earlier.record, "training"):
        raise earlier.other_data_error("training")
    if not record.differs(earlier.record, "testing"):
        return
    if is_over:
        raise InputError(
            f"The run in {earlier.folder} has finished, and was scored on other images or "
            f"labels. To score it on these, use `maskrcnn test {earlier.folder} --data PATH`."
        )
    logger.warning("The test data has changed, so the best model is chosen anew")
    run.arguments["trainer"]["hooks"].pop(EarlyStopping.state_key, None)
    old = f"{earlier.settings['DATASETS.TEST']}, fingerprint {earlier.record.testing[:8]}"
    new = f"{run.cfg.DATASETS.TEST}, fingerprint {record.testing[:8]}"
    _record_change(run, "DATASETS.TEST", Change(old, new))


def refuse_replacing_data(cfg: Config) -> None:
    """Refuse a run whose file of class names has the path of its data's annotations."""
    labels = str(RunFolder(cfg.OUTPUT_DIR).labels)
    entries = (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST)
    if cfg.OUTPUT_DIR and identity(labels) in map(identity, entries):
        raise InputError(f"The run would replace the data's {labels}. Choose another OUTPUT_DIR.")


def _prepare_folder(run: Run, record: DataRecord, is_new: bool) -> None:
    """Clear the run's folder of what is out of date, and write its settings, classes and record."""
    cfg = run.cfg
    folder = RunFolder(cfg.OUTPUT_DIR)
    if is_new:
        folder.set_aside_earlier_run(run.checkpointer.source, cfg.SAVE_CHECKPOINTS)
    # An old summary describes the run before it was resumed or lengthened.
    folder.summary.unlink(missing_ok=True)
    save_config(cfg, folder.config)
    write_labels(cfg, run.loader.dataset)
    record.write(cfg.OUTPUT_DIR)


def _conclude(cfg: Config, evaluator: Evaluator | None) -> None:
    """After the last step: store the suggested thresholds, write the report, log the scores."""
    if evaluator and cfg.SAVE_CHECKPOINTS:
        store_thresholds(cfg.OUTPUT_DIR, evaluator)
    report_on_run(cfg)
    log_outcome(cfg)


def _recall_outcome(cfg: Config, earlier: EarlierRun, evaluator: Evaluator | None) -> None:
    """Say that the run is complete and how it scored. If its report is missing, write that."""
    logger.info(
        "This run is already complete, after %d steps. To train anew, choose another "
        "OUTPUT_DIR; to go on, %s.",
        earlier.iteration,
        earlier.how_to_lengthen(),
    )
    if not comm.is_main_process():
        return
    folder = RunFolder(cfg.OUTPUT_DIR)
    if folder.report.exists():
        log_outcome(cfg)
    else:
        _conclude(cfg, evaluator)


@contextmanager
def _logging_to(folder: str) -> Iterator[None]:
    """Log to the run's folder for a while, so that what the caller does later stays out of it."""
    level = logger.level
    handlers = set(logger.handlers)
    try:
        setup_logger(logger.name, folder, comm.get_rank())
        yield
    finally:
        logger.setLevel(level)
        for handler in set(logger.handlers) - handlers:
            logger.removeHandler(handler)
            handler.close()
