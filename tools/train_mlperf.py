"""`maskrcnn train`, timed and logged as an MLPerf run whatever the config's name."""

import sys

from maskrcnn_benchmark.cli import main
from maskrcnn_benchmark.config import cfg
from maskrcnn_benchmark.engine.mlperf import mlperf_log_epoch_start, mlperf_test_early_exit
from maskrcnn_benchmark.engine.training import train

__all__ = ["mlperf_log_epoch_start", "mlperf_test_early_exit", "train"]

if __name__ == "__main__":
    cfg.PER_EPOCH_EVAL = True
    cfg.MLPERF.LOG = True
    cfg.TEST.BACKGROUND = True
    cfg.DATALOADER.EPOCH_ROUNDING = "mlperf"
    main(["train", *sys.argv[1:]])
