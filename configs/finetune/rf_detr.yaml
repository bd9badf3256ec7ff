# RF-DETR, with or without masks. Its authors fine-tune at LW-DETR's rates, with a shorter average.
# In all sizes but the base one, the body's rate decays once more.
_BASE_: ../finetune/lw_detr.yaml
MODEL:
  WEIGHT: hf://Roboflow/rf-detr-medium
SOLVER:
  BACKBONE_LR_FACTOR: 0.588
  EMA_DECAY: 0.993
