"""`maskrcnn train`, and how a command joins its ranks."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from maskrcnn_benchmark import __version__
from maskrcnn_benchmark.cli.summary_copy import check_summary_copy, copy_summary
from maskrcnn_benchmark.config import Config, cfg, publish
from maskrcnn_benchmark.config.settings import Request
from maskrcnn_benchmark.engine.distributed import process_group
from maskrcnn_benchmark.errors import InputError, TrainingError
from maskrcnn_benchmark.runs.plan import Plan
from maskrcnn_benchmark.runs.recipe import plan_for_data
from maskrcnn_benchmark.runs.train import carry_out
from maskrcnn_benchmark.utils import comm, env  # noqa: F401  (`env` runs a site's start-up code)
from maskrcnn_benchmark.utils.logger import escaped, setup_logger
from maskrcnn_benchmark.weights.run_folder import RunFolder


def request_of(arguments: Namespace) -> Request:
    """The command's config file and overrides, over any keys that a site has added to `cfg`."""
    return Request(arguments.config_file, arguments.opts, base=cfg.clone())


@contextmanager
def launched(config: Config, local_rank: int, log_folder: str) -> Iterator[bool]:
    """Join the other ranks and start the log. Yields whether there are others."""
    folder = RunFolder(log_folder)
    with process_group(config.MODEL.DEVICE, local_rank) as distributed, folder.claim():
        logger = setup_logger("maskrcnn_benchmark", log_folder, comm.get_rank())
        logger.info(
            "maskrcnn_benchmark %s, torch %s, %d rank(s)",
            __version__,
            torch.__version__,
            comm.get_world_size(),
        )
        try:
            yield distributed
        except (InputError, TrainingError) as error:
            if log_folder and comm.is_main_process():
                with (
                    suppress(OSError),
                    open(folder.log, "a", encoding="utf-8") as log,
                ):
                    print(f"error: {escaped(error)}", file=log)
            raise


def train(arguments: Namespace) -> None:
    """Train or resume the run that --data or the config describes, then test it."""
    if arguments.amp:
        arguments.opts += ["DTYPE", "float16"]
    if arguments.max_steps:
        arguments.opts += ["SOLVER.MAX_ITER", arguments.max_steps]
    if arguments.skip_checkpoint:
        arguments.opts += ["SAVE_CHECKPOINTS", False]
    if arguments.data:
        plan = plan_for_data(arguments.data, arguments.config_file, arguments.opts)
    else:
        plan = Plan(request_of(arguments))
    config = plan.cfg
    publish(config)
    if not config.DATASETS.TRAIN:
        raise InputError(
            "There is nothing to train on. Give --data, --config-file or DATASETS.TRAIN."
        )
    copy = Path(arguments.json_summary).expanduser() if arguments.json_summary else None
    if copy:
        check_summary_copy(copy, config.OUTPUT_DIR)
    with launched(config, arguments.local_rank, config.OUTPUT_DIR) as distributed:
        carry_out(plan, arguments.local_rank, distributed, arguments.skip_test)
        if copy and comm.is_main_process():
            copy_summary(RunFolder(config.OUTPUT_DIR).summary, copy)
