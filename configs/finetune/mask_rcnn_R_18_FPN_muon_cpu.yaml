# The small recipe with Muon, which teaches fresh heads in far fewer steps. The body's rate suits
# these weights, which are ten times as large as most. Its last stage is the dearest to train.
# All classes share one box and one mask, so that every object teaches them.
_BASE_: ../finetune/mask_rcnn_R_18_FPN_cpu.yaml
MODEL:
  FREEZE: [backbone.body.layer4]
  CLS_AGNOSTIC_BBOX_REG: True
  RPN:
    BOX_LOSS: giou
  ROI_MASK_HEAD:
    CLS_AGNOSTIC: True
    START_AT_CHANCE: True
SOLVER:
  OPTIMIZER: muon
  BASE_LR: 0.002
  BACKBONE_LR_FACTOR: 1
