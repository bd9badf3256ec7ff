# Fine-tuning on a GPU from a backbone alone. The fresh heads learn with Muon, as they do on a CPU.
_BASE_: ../finetune/mask_rcnn_R_50_FPN.yaml
MODEL:
  WEIGHT: hf://timm/resnet50.a1_in1k
  RESNETS:
    NORM: BN
  RPN:
    BOX_LOSS: giou
  ROI_MASK_HEAD:
    START_AT_CHANCE: True
  HEADS:
    TRAIN_MAPS: True
SOLVER:
  OPTIMIZER: muon
  BASE_LR: 0.002
  BACKBONE_LR_FACTOR: 0.25
