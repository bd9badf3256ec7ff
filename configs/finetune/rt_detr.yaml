# RT-DETR and RT-DETRv2, at their authors' rates.
# The body's rate suits the weights named here. With MODEL.WEIGHT alone, it follows their size.
_BASE_: ../finetune/hub_detector.yaml
MODEL:
  WEIGHT: hf://PekingU/rtdetr_v2_r18vd
SOLVER:
  BACKBONE_LR_FACTOR: 1
