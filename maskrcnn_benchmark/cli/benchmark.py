"""`maskrcnn benchmark`: time a few steps, and project the whole run."""

import itertools
from argparse import Namespace
from collections.abc import Iterator, Sequence
from datetime import timedelta

from maskrcnn_benchmark.cli.runs import launched, request_of
from maskrcnn_benchmark.config import Config, publish
from maskrcnn_benchmark.config.settings import Origin
from maskrcnn_benchmark.data.loading.build import training_loader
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
from maskrcnn_benchmark.runs.train import start_run
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.weights.own_model import may_bring_model

_WARM_UP_STEPS = 3
# Images of an epoch, and the usual epochs to the target at NVIDIA's batch sizes.
_MLPERF_RUNS = {"maskrcnn": (117_300, 14), "retinanet": (1_170_301, 4), "resnet": (1_281_167, 35)}


def run(arguments: Namespace) -> None:
    """Time some training steps after a warm-up. Nothing is saved."""
    if arguments.steps < 1:
        raise InputError(f"--steps is {arguments.steps}. Time at least one step.")
    request = request_of(arguments)
    request.warn_of_sizes()
    for_timing: dict[str, object] = {"OUTPUT_DIR": ""}
    if arguments.synthetic:  # Nothing is learned, and nothing can diverge.
        for_timing["SOLVER.BASE_LR"] = 0.0
        if not may_bring_model(request.settings):
            for_timing["MODEL.WEIGHT"] = ""
    settings = request.settings.imposed(for_timing, Origin.DERIVED)
    publish(settings.cfg)
    with launched(settings.cfg, arguments.local_rank, "") as distributed:
        run = start_run(settings, arguments.local_rank, distributed)
        cfg = run.cfg
        if arguments.synthetic:
            count = max(cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size(), 1)
            images, targets = synthetic_batch(cfg, count, largest_size(cfg))
            batches: Iterator[Sequence[object]] = itertools.repeat(
                (images.to(run.device), targets.to(run.device))
            )
            run.choose_step()
        else:
            loader = training_loader(cfg, distributed, 0, cfg.SEED)
            run.feed(loader)
            cfg = run.cfg.replaced({"SOLVER.MAX_EPOCHS": 0.0})  # MAX_ITER now holds their steps.
            loader.end = _WARM_UP_STEPS + arguments.steps
            batches = iter(loader)
            if is_own_loader(loader):
                warm_up(cfg, run.step)
        for steps in (_WARM_UP_STEPS, arguments.steps):
            hooks = [Monitor(cfg.SOLVER.LOG_PERIOD, "")]
            trainer = Trainer(run.step, run.scheduler, batches, steps, cfg.SEED, hooks)
            trainer.run()
        if comm.is_main_process():
            _print_speed(cfg, trainer)


def _print_speed(cfg: Config, trainer: Trainer) -> None:
    """Print the measured speed, and how long the whole run would take at that speed."""
    rate = trainer.images * comm.get_world_size() / trainer.train_seconds
    per_step = trainer.train_seconds / trainer.iteration
    waiting = trainer.data_seconds / trainer.iteration
    print(f"{rate:.2f} images/s; {per_step:.4f} s a step, {waiting:.4f} s of it waiting for data")
    if cfg.MLPERF.LOG:
        images, epochs = _MLPERF_RUNS[benchmark_of(cfg)]
        length = f"{epochs} epochs of {images:,} images"
        seconds = epochs * images / rate
    elif cfg.SOLVER.MAX_EPOCHS:
        print("SOLVER.MAX_EPOCHS needs real data to project the whole run.")
        return
    else:
        length = f"{cfg.SOLVER.MAX_ITER:,} steps"
        seconds = cfg.SOLVER.MAX_ITER * per_step
    print(f"Projected for {length}, without evaluation: {timedelta(seconds=round(seconds))}")
