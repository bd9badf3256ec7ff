# D-FINE. Its authors fine-tune the small model at twice this rate, in batches of 32.
# The body's rate suits the weights named here. With MODEL.WEIGHT alone, it follows their size.
_BASE_: ../finetune/hub_detector.yaml
MODEL:
  WEIGHT: hf://ustc-community/dfine-small-coco
SOLVER:
  BASE_LR: 0.000125
  BACKBONE_LR_FACTOR: 0.5
  WEIGHT_DECAY: 0.000125
