# Fine-tuning a ResNet-18 on a GPU, with the large recipe's images and batches.
# The fresh heads learn with Muon as they do on a CPU. The body's lower rate suits any weights.
_BASE_: ../finetune/mask_rcnn_R_50_FPN.yaml
MODEL:
  WEIGHT: hf://timm/resnet18.a1_in1k
  FALLBACK_WEIGHT: ""
  BACKBONE:
    CONV_BODY: R-18-FPN
  RESNETS:
    NORM: BN
    BACKBONE_OUT_CHANNELS: 128
  RPN:
    BOX_LOSS: giou
  ROI_BOX_HEAD:
    MLP_HEAD_DIM: 512
  ROI_MASK_HEAD:
    CONV_LAYERS: [128, 128, 128, 128]
    START_AT_CHANCE: True
  ROI_KEYPOINT_HEAD:
    CONV_LAYERS: [256, 256, 256, 256]
SOLVER:
  OPTIMIZER: muon
  BASE_LR: 0.002
  BACKBONE_LR_FACTOR: 0.25
