# DETR at a cost that a CPU can bear: small images, and only the body's last stage is trained.
_BASE_: ../finetune/detr.yaml
MODEL:
  BACKBONE:
    FREEZE_CONV_BODY_AT: 4
  HUB:
    OPTIONS: [dropout=0.0]
INPUT:
  MIN_SIZE_TRAIN: [384]
  MAX_SIZE_TRAIN: 640
  MIN_SIZE_TEST: 384
  MAX_SIZE_TEST: 640
  SCALE_JITTER: [0.6, 1.1]
DATALOADER:
  NUM_WORKERS: 1
SOLVER:
  IMS_PER_BATCH: 2
  MAX_ITER: 1000
  BACKBONE_LR_FACTOR: 0.4
  WARMUP_ITERS: 20
