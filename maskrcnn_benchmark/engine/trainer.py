"""The `do_train` of the original and of its forks, as adapters onto the one loop."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from maskrcnn_benchmark.config import Config, default_config
from maskrcnn_benchmark.config.scaling import rescaled
from maskrcnn_benchmark.data.loading.interface import (
    SizedBatches,
    as_evaluation_loader,
    as_training_loader,
)
from maskrcnn_benchmark.engine.assembly import Run
from maskrcnn_benchmark.engine.evaluator import TestSet, evaluator_for
from maskrcnn_benchmark.engine.loop import Hook, StepRecord, Trainer
from maskrcnn_benchmark.engine.mlperf import mlperf_log_epoch_start, mlperf_test_early_exit
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.devices import select_device
from maskrcnn_benchmark.utils.seeds import draw_seed
from maskrcnn_benchmark.weights.checkpointer import Checkpointer
from maskrcnn_benchmark.weights.run_folder import RunFolder
from maskrcnn_benchmark.weights.storage import Checkpoint

Callback = Callable[..., object] | None
"""A script's function that is called with `iteration=`, counted from zero."""


def reduce_loss_dict(loss_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each loss's mean over the ranks."""
    return comm.reduce_dict(loss_dict)


class _Callbacks(Hook):
    """Calls a script's callbacks around each step. If `end` returns true, the run ends."""

    def __init__(self, start: Callback, end: Callback) -> None:
        self.start = start
        self.end = end

    def before_step(self, trainer: Trainer) -> None:
        """Call the script's `start` callback."""
        if self.start is not None:
            self.start(iteration=trainer.iteration)

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        """Call the script's `end` callback, which may end the run, and restore training mode."""
        if self.end is not None and self.end(iteration=record.iteration - 1):
            trainer.status = "target_reached"
        if not trainer.model.training:  # A callback has tested it.
            trainer.model.train()


def _config_first(
    cfg: Config | None,
    model: nn.Module,
    data_loader: SizedBatches,
    data_loader_val: SizedBatches | None,
    optimizer: Optimizer,
    scheduler: LRScheduler,
    checkpointer: Checkpointer,
    device: torch.device | str,
    checkpoint_period: int,
    test_period: int,
    arguments: Checkpoint,
    per_iter_start_callback_fn: Callback = None,
    per_iter_end_callback_fn: Callback = None,
    *,
    use_amp: bool = False,
) -> bool | None:
    """Train from `arguments["iteration"]` up to `len(data_loader)` steps.

    With a callback for the end of each step, returns whether that stopped the run.
    """
    cfg = rescaled(cfg or getattr(checkpointer, "cfg", None) or default_config())
    loader = as_training_loader(data_loader)
    seed = cfg.SEED if cfg.SEED >= 0 else draw_seed()
    if loader.seed is not None:
        seed = loader.seed
    given_as_arguments = {
        "SOLVER.CHECKPOINT_PERIOD": checkpoint_period,
        "SOLVER.TEST_PERIOD": max(test_period, 0),
        "SEED": seed,
        "PER_EPOCH_EVAL": False,  # A script does that in its callback.
        "MODEL.CLASS_NAMES": (),  # They are those of the starting weights.
    }
    if use_amp or hasattr(optimizer, "amp_scaling"):
        given_as_arguments["DTYPE"] = "float16"
    cfg = cfg.replaced(given_as_arguments)
    cfg.freeze()
    run = Run(
        cfg=cfg,
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        checkpointer=checkpointer,
        device=select_device(str(device)),
        arguments=arguments,
    )
    given = filter(None, (per_iter_start_callback_fn, per_iter_end_callback_fn))
    known = mlperf_log_epoch_start, mlperf_test_early_exit
    run.has_callbacks = any(getattr(call, "func", call) not in known for call in given)
    run.feed(loader)
    evaluator = None
    if data_loader_val is not None and test_period > 0:
        validation = TestSet("validation", as_evaluation_loader(data_loader_val))
        evaluator = evaluator_for(run.cfg, [validation], run.device)
    callbacks = _Callbacks(per_iter_start_callback_fn, per_iter_end_callback_fn)
    with RunFolder(run.folder).claim():
        run.record_data(evaluator)
        status = run.execute(evaluator, last_hooks=[callbacks])
    return None if per_iter_end_callback_fn is None else status == "target_reached"


def _model_first(
    model: nn.Module,
    data_loader: SizedBatches,
    optimizer: Optimizer,
    scheduler: LRScheduler,
    checkpointer: Checkpointer,
    device: torch.device | str,
    checkpoint_period: int,
    arguments: Checkpoint,
    *more: Any,
    **named: Any,
) -> bool | None:
    """`do_train` in the older order of arguments, which starts with the model.

    MLPerf's reference goes on with two callbacks, and NVIDIA's example with `use_amp`.
    """
    names = ["per_iter_start_callback_fn", "per_iter_end_callback_fn"]
    if more and isinstance(more[0], bool):
        names = ["use_amp", "cfg", "dllogger", "per_iter_end_callback_fn", "nhwc"]
    named |= dict(zip(names[: len(more)], more, strict=True))
    cfg = named.pop("cfg", None)
    named = {name: value for name, value in named.items() if name not in ("dllogger", "nhwc")}
    return _config_first(
        cfg=cfg,
        model=model,
        data_loader=data_loader,
        data_loader_val=None,
        optimizer=optimizer,
        scheduler=scheduler,
        checkpointer=checkpointer,
        device=device,
        checkpoint_period=checkpoint_period,
        test_period=0,
        arguments=arguments,
        **named,
    )


@functools.wraps(_config_first, assigned=("__doc__",))
def do_train(*args: Any, **kwargs: Any) -> bool | None:
    """Train a script's model, with the arguments of the original or of any of its forks."""
    is_model_first = isinstance(args[0], nn.Module) if args else "test_period" not in kwargs
    if is_model_first:
        return _model_first(*args, **kwargs)
    return _config_first(*args, **kwargs)
