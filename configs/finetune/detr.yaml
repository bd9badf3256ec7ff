# DETR. Its authors' clipping, frozen stages and backbone rate, with a faster class layer and
# encoder and a slower decoder, which measured better.
_BASE_: ../finetune/hub_detector.yaml
MODEL:
  WEIGHT: hf://facebook/detr-resnet-50
  BACKBONE:
    FREEZE_CONV_BODY_AT: 2
SOLVER:
  BASE_LR: 0.00005
  BACKBONE_LR_FACTOR: 0.2
  LR_FACTORS: [class_labels_classifier=100, network.model.encoder=4, input_projection=4]
