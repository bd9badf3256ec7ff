"""The original's `do_train`, as an adapter onto the one loop."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.engine.assembly import Job, Parts, label_model
from maskrcnn_benchmark.engine.evaluator import TestSet, evaluator_for
from maskrcnn_benchmark.engine.ranks import select_device
from maskrcnn_benchmark.engine.stepping import build_step
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.seeds import draw_seed


def reduce_loss_dict(loss_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each loss's mean over the ranks."""
    return comm.reduce_dict(loss_dict)


def do_train(
    cfg: Config,
    model: nn.Module,
    data_loader: Any,
    data_loader_val: Any,
    optimizer: Optimizer,
    scheduler: Any,
    checkpointer: Any,
    device: torch.device | str,
    checkpoint_period: int,
    test_period: int,
    arguments: dict[str, Any],
) -> None:
    """Train from `arguments["iteration"]` up to `len(data_loader)` steps."""
    device = select_device(str(device))
    parts = Parts(cfg, model, optimizer, scheduler, checkpointer, device, arguments)
    label_model(cfg, model, data_loader)
    evaluator = None
    if data_loader_val is not None and test_period > 0:
        evaluator = evaluator_for(cfg, [TestSet("validation", data_loader_val)], device)
    seed = getattr(data_loader, "seed", cfg.SEED if cfg.SEED >= 0 else draw_seed())
    step = build_step(cfg, model, optimizer, device, data_loader)
    periods: dict[str, Any] = {"checkpoint_period": checkpoint_period, "test_period": test_period}
    Job(parts, step, data_loader, seed, evaluator=evaluator, **periods).run()
