# A timm backbone under FPN, with AdamW and the GIoU loss. Not trained to the end here.
_BASE_: ../e2e_mask_rcnn_R_50_FPN_1x.yaml
DTYPE: auto
MODEL:
  WEIGHT: hf://timm/convnext_tiny.fb_in1k
  BOX_CONVENTION: continuous
  ROI_ALIGN_ALIGNED: True
  BACKBONE:
    CONV_BODY: timm/convnext_tiny
  TIMM:
    OPTIONS: [drop_path_rate=0.4]
  RPN:
    STRADDLE_THRESH: -1
    FPN_POST_NMS_PER_BATCH: False
    FPN_POST_NMS_TOP_N_TRAIN: 1000
  ROI_BOX_HEAD:
    BOX_LOSS: giou
    BOX_LOSS_WEIGHT: 5
INPUT:
  MIN_SIZE_TRAIN: [640, 672, 704, 736, 768, 800]
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
SOLVER:
  OPTIMIZER: adamw
  BASE_LR: 0.0001
  BIAS_LR_FACTOR: 1
  WEIGHT_DECAY: 0.05
  CLIP_GRAD_NORM: 0
  MAX_ITER: 270000
  STEPS: [210000, 250000]
  WARMUP_FACTOR: 0.001
