# LW-DETR, at its authors' rates. The body's is 1.5 times 0.7 squared, less for lower blocks.
# The body's rate suits the weights named here. With MODEL.WEIGHT alone, it follows their size.
_BASE_: ../finetune/hub_detector.yaml
MODEL:
  WEIGHT: hf://AnnaZhang/lwdetr_small_60e_coco
  HUB:
    OPTIONS: [dropout=0.0]  # The published configs have 0.1, which the authors do not use.
SOLVER:
  BACKBONE_LR_FACTOR: 0.735
  LAYER_DECAY: 0.8
  LR_FACTORS: [decoder=0.7]
  EMA_DECAY: 0.9997
