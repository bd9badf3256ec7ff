# The speed run at a sixth of the arithmetic. `--data` with a time budget chooses it on a CPU.
_BASE_: ../pretrain/cifar10_speedrun.yaml
MODEL:
  SPEEDY:
    WIDTHS: [16, 32, 96, 192]
SOLVER:
  IMS_PER_BATCH: 128
  MAX_ITER: 4000
  WEIGHT_DECAY: 0.0891648
  WEIGHT_DECAY_BIAS: 0.0015373241
  LOG_PERIOD: 100
  CHECKPOINT_PERIOD: 1000
TEST:
  IMS_PER_BATCH: 128
