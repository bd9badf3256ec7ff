"""`maskrcnn train --data`, as a function."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from maskrcnn_benchmark.engine.distributed.ranks import process_group
from maskrcnn_benchmark.engine.recipes import plan_for_data
from maskrcnn_benchmark.engine.run_folder import claim
from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.predicting.detector import Detector, Overrides, as_words
from maskrcnn_benchmark.utils import comm, env  # noqa: F401  (`env` runs a site's start-up code)
from maskrcnn_benchmark.utils.logger import setup_logger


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
        _logging_to(cfg.OUTPUT_DIR) as logger,
    ):
        logger.info("%s", plan)
        trained_on = next(train(cfg, local_rank, distributed).parameters()).device
        comm.synchronize()
    detector = Detector.load(cfg.OUTPUT_DIR, device=trained_on)
    summary = json.loads(Path(cfg.OUTPUT_DIR, "summary.json").read_bytes())
    detector.results = summary.get("results") or {}
    return detector


@contextmanager
def _logging_to(folder: str) -> Iterator[logging.Logger]:
    """What the caller does after the run stays out of its log."""
    logger = logging.getLogger("maskrcnn_benchmark")
    level, handlers = logger.level, set(logger.handlers)
    try:
        yield setup_logger(logger.name, folder, comm.get_rank())
    finally:
        logger.setLevel(level)
        for handler in set(logger.handlers) - handlers:
            logger.removeHandler(handler)
            handler.close()
