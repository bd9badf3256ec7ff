# The small recipe for CPUs: an ImageNet ResNet-18 under thin heads, which learn from scratch.
_BASE_: ../finetune/mask_rcnn_R_50_FPN_cpu.yaml
MODEL:
  WEIGHT: hf://timm/resnet18.a1_in1k
  FALLBACK_WEIGHT: ""
  BACKBONE:
    CONV_BODY: R-18-FPN
  RESNETS:
    NORM: BN
    BACKBONE_OUT_CHANNELS: 64
  RPN:
    ANCHOR_SIZES: [16, 32, 64, 128, 256]
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 128
  ROI_BOX_HEAD:
    MLP_HEAD_DIM: 256
  ROI_MASK_HEAD:
    CONV_LAYERS: [64, 64, 64, 64]
  ROI_KEYPOINT_HEAD:
    CONV_LAYERS: [96, 96, 96, 96]
INPUT:
  CROP_SIZE: [256, 256]
  COPY_PASTE_PROB_TRAIN: 0.5
SOLVER:
  IMS_PER_BATCH: 4
  MAX_ITER: 2000
  BASE_LR: 0.001
  EVALUATIONS: 5
  PATIENCE: 3
