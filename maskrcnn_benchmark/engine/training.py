"""A whole run: `train` from a config, and `fit` from a folder of labelled images."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import torch
from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.build import training_loader
from maskrcnn_benchmark.engine.assembly import Run
from maskrcnn_benchmark.engine.distributed import process_group
from maskrcnn_benchmark.engine.evaluator import build_evaluator
from maskrcnn_benchmark.engine.recipes import plan_for_data
from maskrcnn_benchmark.engine.run_folder import claim, set_aside_earlier_run
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.mlperf.timing import MLPerfRun
from maskrcnn_benchmark.modeling.detector import classes_of_model, describe
from maskrcnn_benchmark.predicting.detector import Detector, Overrides, as_words
from maskrcnn_benchmark.reporting.history import read_summary
from maskrcnn_benchmark.reporting.report import report_on_run
from maskrcnn_benchmark.utils import comm, env  # noqa: F401  (`env` runs a site's start-up code)
from maskrcnn_benchmark.utils.devices import deterministic
from maskrcnn_benchmark.utils.logger import setup_logger
from maskrcnn_benchmark.utils.miscellaneous import save_config

logger = logging.getLogger("maskrcnn_benchmark")


def train(cfg: Config, local_rank: int, distributed: bool, skip_test: bool = False) -> nn.Module:
    """Train or resume in OUTPUT_DIR, then score on DATASETS.TEST. Returns the model.

    If `distributed`, the process group must exist.
    """
    with ExitStack() as stack:
        stack.enter_context(claim(cfg.OUTPUT_DIR))
        if cfg.DETERMINISTIC:
            stack.enter_context(deterministic())
        if not logger.handlers:
            setup_logger(logger.name, cfg.OUTPUT_DIR, comm.get_rank())
        timed = stack.enter_context(closing(MLPerfRun(cfg))) if cfg.MLPERF.LOG else None
        run = Run.of(cfg, local_rank, distributed)
        cfg, solver = run.cfg, run.cfg.SOLVER
        if cfg.SAVE_CHECKPOINTS and not run.checkpointer.has_checkpoint():
            set_aside_earlier_run(cfg.OUTPUT_DIR, cfg.MODEL.WEIGHT)
        if timed:
            timed.start(cfg, run.choose_step())
        classes = classes_of_model(run.model)
        run.feed(training_loader(cfg, distributed, run.iteration, cfg.SEED, classes))

        final_test, evaluator = bool(cfg.DATASETS.TEST) and not skip_test, None
        repeatedly = solver.EVALUATIONS and cfg.DATASETS.TEST
        if final_test or repeatedly or cfg.PER_EPOCH_EVAL or solver.TEST_PERIOD:
            evaluator = build_evaluator(cfg, run.model, run.device, distributed)
        if timed and evaluator:
            timed.describe(cfg, run.loader, evaluator.sets[0].loader)
        if cfg.OUTPUT_DIR:
            save_config(cfg, os.path.join(cfg.OUTPUT_DIR, "config.yml"))
        run.execute(evaluator, final_test, first_hooks=[timed] if timed else [])
        if cfg.OUTPUT_DIR and comm.is_main_process():
            report_on_run(cfg)
    return run.model


def fit(
    data: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    config_file: str | os.PathLike[str] | None = None,
    minutes: float | None = None,
    device: str | torch.device | None = None,
    overrides: Overrides = (),
) -> Detector:
    """Train on the labelled images in `data`, or resume the run in `output`.

    Returns the final model, with the run's scores in `results`.
    """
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
        process_group(cfg.MODEL.DEVICE, local_rank) as distributed,
        claim(cfg.OUTPUT_DIR),
        _logging_to(cfg.OUTPUT_DIR),
    ):
        plan.log()
        trained_on = next(train(cfg, local_rank, distributed).parameters()).device
        comm.synchronize()
    detector = Detector.load(cfg.OUTPUT_DIR, {"IMPORTS": cfg.IMPORTS}, device=trained_on)
    detector.results = read_summary(cfg.OUTPUT_DIR).get("results") or {}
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
