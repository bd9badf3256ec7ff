# DETR at a cost that a CPU can bear: small images, and only the body's last stage is trained.
# The weights keep their own size for testing, at which they find far more of the small objects.
_BASE_: ../finetune/detr.yaml
MODEL:
  BACKBONE:
    FREEZE_CONV_BODY_AT: 4
  HUB:
    OPTIONS: [dropout=0.0]
INPUT:
  MIN_SIZE_TRAIN: [512]
  MAX_SIZE_TRAIN: 864
  SCALE_JITTER: [0.5, 1.0]
DATALOADER:
  NUM_WORKERS: 1
SOLVER:
  IMS_PER_BATCH: 2
  MAX_ITER: 1000
  BACKBONE_LR_FACTOR: 0.4
  WARMUP_ITERS: 20
  EVALUATIONS: 5
