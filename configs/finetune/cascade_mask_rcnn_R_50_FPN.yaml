# Fine-tuning a Cascade Mask R-CNN from detectron2's COCO weights, in their architecture.
_BASE_: ../finetune/mask_rcnn_R_50_FPN.yaml
MODEL:
  WEIGHT: detectron2://Misc/cascade_mask_rcnn_R_50_FPN_3x
  CASCADE_ON: True
  ROI_BOX_HEAD:
    POOLER_SAMPLING_RATIO: 0
  ROI_MASK_HEAD:
    POOLER_SAMPLING_RATIO: 0
