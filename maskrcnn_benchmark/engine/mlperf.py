"""The two callbacks that MLPerf's reference script gives to `do_train`."""

from collections.abc import Callable
from typing import Any

from torch import nn

from maskrcnn_benchmark.engine.hooks.validation import meets
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.imports import import_extra


def mlperf_log_epoch_start(iteration: int, iters_per_epoch: int) -> None:
    """Log `epoch_start` to mllog's own logger if this step, counted from zero, begins an epoch."""
    if iteration % iters_per_epoch == 0 and comm.is_main_process():
        log = import_extra("mlperf_logging.mllog", "mlperf").get_mllogger()
        log.start("epoch_start", metadata={"epoch_num": iteration // iters_per_epoch + 1})


def mlperf_test_early_exit(
    iteration: int,
    iters_per_epoch: int,
    tester: Callable[..., Any],
    model: nn.Module,
    distributed: bool,
    min_bbox_map: float,
    min_segm_map: float,
) -> bool:
    """After an epoch's last step, score with `tester`. All ranks learn if the targets are met."""
    if iteration == 0 or (iteration + 1) % iters_per_epoch:
        return False
    found = tester(model=model, distributed=distributed)
    model.train()
    targets = {"bbox": min_bbox_map, "segm": min_segm_map}
    met = comm.is_main_process() and meets({"": found[0][0].results}, targets)
    return comm.broadcast(met)
