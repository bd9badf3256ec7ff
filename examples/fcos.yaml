# FCOS on timm's ImageNet ResNet-18, with the schedule and augmentation of the small CPU recipe.
_BASE_: finetune/mask_rcnn_R_18_FPN_cpu
IMPORTS: [fcos.py]
MODEL:
  META_ARCHITECTURE: FCOS
  MASK_ON: False  # --data attaches a mask head where the data has masks
  BACKBONE:
    CONV_BODY: R-18-FPN-RETINANET  # a pyramid from stride 8 to 128
  RETINANET:
    USE_C5: False
  GROUP_NORM:
    NUM_GROUPS: 8
  FCOS:
    NUM_CONVS: 2
  ROI_HEADS:
    SCORE_THRESH: 0.05
    NMS: 0.5
INPUT:
  COPY_PASTE_PROB_TRAIN: 0.0
