# RT-DETR and RT-DETRv2, at their authors' rates.
_BASE_: ../finetune/hub_detector.yaml
MODEL:
  WEIGHT: hf://PekingU/rtdetr_v2_r18vd
SOLVER:
  BACKBONE_LR_FACTOR: 0.1
