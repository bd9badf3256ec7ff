# MLPerf Training's RetinaNet on Open Images, at the reference's batch of 256.
_BASE_: ../torchvision/retinanet_resnet50_fpn.yaml
DTYPE: auto
PER_EPOCH_EVAL: True
MLPERF:
  LOG: True
  DIVISION: closed
  MIN_BBOX_MAP: 0.34
MODEL:
  WEIGHT: hf://timm/resnext50_32x4d.tv_in1k
  FROZEN_BN_EPS: 1e-5
  RESNETS:
    NUM_GROUPS: 32
    WIDTH_PER_GROUP: 4
  RETINANET:
    NUM_CLASSES: 265
    BACKGROUND_CHANNEL: False
INPUT:
  FIXED_SIZE: [800, 800]
  ANTIALIAS: False
DATASETS:
  TRAIN: [datasets/openimages/train/labels/openimages-mlperf.json]
  TEST: [datasets/openimages/validation/labels/openimages-mlperf.json]
DATALOADER:
  ASPECT_RATIO_GROUPING: False
  KEEP_CROWDS: True
  KEEP_EMPTY_IMAGES: True
  EPOCH_ROUNDING: down
  NUM_WORKERS: 8
SOLVER:
  OPTIMIZER: adam
  IMS_PER_BATCH: 256
  BASE_LR: 1e-4
  BIAS_LR_FACTOR: 1
  WEIGHT_DECAY: 0
  CLIP_GRAD_NORM: 0
  STEPS: []
  MAX_EPOCHS: 26
  WARMUP_EPOCHS: 1
  WARMUP_FACTOR: 0.001
TEST:
  IMS_PER_BATCH: 256
  BACKGROUND: True
