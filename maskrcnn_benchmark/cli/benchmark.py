"""`maskrcnn benchmark`: time a few steps, and project the whole run."""

import itertools
from argparse import Namespace
from datetime import timedelta
from typing import Any

from maskrcnn_benchmark.cli.runs import configure, launched
from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.build import training_loader
from maskrcnn_benchmark.engine.assembly import Run
from maskrcnn_benchmark.engine.hooks.mlperf_timing import benchmark_of
from maskrcnn_benchmark.engine.hooks.monitor import Monitor
from maskrcnn_benchmark.engine.loop import Trainer
from maskrcnn_benchmark.engine.steps.build import (
    is_own_loader,
    largest_size,
    synthetic_batch,
    warm_up,
)
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.weights.own_model import may_bring_model

_UNTIMED = 3
# Images of an epoch, and the usual epochs to the target at NVIDIA's batch sizes.
_MLPERF_RUNS = {"maskrcnn": (117_300, 14), "retinanet": (1_170_301, 4), "resnet": (1_281_167, 35)}


def run(arguments: Namespace) -> None:
    if arguments.steps < 1:
        raise InputError(f"--steps is {arguments.steps}. Time at least one step.")
    config = configure(arguments)
    config.OUTPUT_DIR = ""
    if arguments.synthetic:  # Nothing is learned, and nothing can diverge.
        config.SOLVER.BASE_LR = 0.0
        if not may_bring_model(config):
            config.MODEL.WEIGHT = ""
    with launched(config, arguments.local_rank, "") as distributed:
        run = Run.of(config, arguments.local_rank, distributed)
        cfg = run.cfg
        if arguments.synthetic:
            count = max(cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size(), 1)
            images, targets = synthetic_batch(cfg, count, largest_size(cfg))
            batches: Any = itertools.repeat((images.to(run.device), targets.to(run.device)))
            run.choose_step()
        else:
            run.feed(loader := training_loader(cfg, distributed, 0, cfg.SEED))
            cfg.SOLVER.MAX_EPOCHS, loader.end = 0.0, _UNTIMED + arguments.steps
            batches = iter(loader)
            if is_own_loader(loader):
                warm_up(cfg, run.step)
        for steps in (_UNTIMED, arguments.steps):
            hooks = [Monitor(cfg.SOLVER.LOG_PERIOD, "")]
            trainer = Trainer(run.step, run.scheduler, batches, steps, cfg.SEED, hooks)
            trainer.run()
        if comm.is_main_process():
            _report(cfg, trainer)


def _report(cfg: Config, trainer: Trainer) -> None:
    rate = trainer.images * comm.get_world_size() / trainer.train_seconds
    each, waiting = (t / trainer.iteration for t in (trainer.train_seconds, trainer.data_seconds))
    print(f"{rate:.2f} images/s; {each:.4f} s a step, {waiting:.4f} s of it waiting for data")
    if cfg.MLPERF.LOG:
        images, epochs = _MLPERF_RUNS[benchmark_of(cfg)]
        length, seconds = f"{epochs} epochs of {images:,} images", epochs * images / rate
    elif cfg.SOLVER.MAX_EPOCHS:
        return print("SOLVER.MAX_EPOCHS needs real data to project the whole run.")
    else:
        length, seconds = f"{cfg.SOLVER.MAX_ITER:,} steps", cfg.SOLVER.MAX_ITER * each
    print(f"Projected for {length}, without evaluation: {timedelta(seconds=round(seconds))}")
