# The speed run at a sixth of the arithmetic. `--data` with a time budget chooses it on a CPU.
_BASE_: ../pretrain/cifar10_speedrun.yaml
MODEL:
  SPEEDY:
    WIDTHS: [16, 32, 96, 192]
SOLVER:
  IMS_PER_BATCH: 128
  LOG_PERIOD: 100
  CHECKPOINT_PERIOD: 250
TEST:
  IMS_PER_BATCH: 128
