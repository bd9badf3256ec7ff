# DEIMv2. Its authors train the small model at twice this rate, in batches of 32.
# The body's rate suits the weights named here. With MODEL.WEIGHT alone, it follows their size.
_BASE_: ../finetune/hub_detector.yaml
MODEL:
  WEIGHT: hf://harshaljanjani/DEIMv2_DINOv3_S_COCO_Transformers
SOLVER:
  BASE_LR: 0.00025
  BACKBONE_LR_FACTOR: 0.05
