# RF-DETR, with or without masks. Its authors fine-tune at LW-DETR's rates, with a shorter average.
_BASE_: ../finetune/lw_detr.yaml
MODEL:
  WEIGHT: hf://Roboflow/rf-detr-medium
SOLVER:
  EMA_DECAY: 0.993
