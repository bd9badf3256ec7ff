"""`maskrcnn benchmark`: time a few steps, and project the whole run."""

import itertools
from argparse import Namespace
from datetime import timedelta
from typing import Any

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

_UNTIMED = 3
# Images of an epoch, and the usual epochs to the target at NVIDIA's batch sizes.
_MLPERF_RUNS = {"maskrcnn": (117_300, 14), "retinanet": (1_170_301, 4), "resnet": (1_281_167, 35)}


def run(arguments: Namespace) -> None:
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
            batches: Any = itertools.repeat((images.to(run.device), targets.to(run.device)))
            run.choose_step()
        else:
            loader = training_loader(cfg, distributed, 0, cfg.SEED)
            run.feed(loader)
            cfg = run.cfg.replaced({"SOLVER.MAX_EPOCHS": 0.0})  # MAX_ITER now holds their steps.
            loader.end = _UNTIMED + arguments.steps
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
