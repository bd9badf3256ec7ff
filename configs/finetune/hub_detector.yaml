# What the Hub detectors' recipes share: AdamW and a gradient norm of 0.1, as all their authors have.
# The weights bring the architecture, the pixel format and the image size.
DTYPE: auto
MODEL:
  META_ARCHITECTURE: HubDetector
  BACKBONE:
    FREEZE_CONV_BODY_AT: 0
INPUT:
  SCALE_JITTER: [0.6, 1.4]
  BRIGHTNESS: 0.2
  CONTRAST: 0.2
  SATURATION: 0.2
  FAST_TRAIN: True
DATALOADER:
  KEEP_EMPTY_IMAGES: True
  CACHE_MEGABYTES: 1000
SOLVER:
  OPTIMIZER: adamw
  LR_SCHEDULE: cosine
  IMS_PER_BATCH: 8
  MAX_ITER: 3000
  BASE_LR: 0.0001
  BIAS_LR_FACTOR: 1
  WEIGHT_DECAY: 0.0001
  WARMUP_ITERS: 100
  WARMUP_FACTOR: 0.01
  CLIP_GRAD_NORM: 0.1
  EMA_DECAY: 0.9999
  EVALUATIONS: 10
  PATIENCE: 5
  CHECKPOINT_PERIOD: 500
  KEEP_CHECKPOINTS: 2
