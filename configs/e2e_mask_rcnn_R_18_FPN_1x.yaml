# Not one of the original's: its R-50 recipe on timm's ResNet-18. It has not been trained on COCO.
_BASE_: e2e_mask_rcnn_R_50_FPN_1x.yaml
MODEL:
  WEIGHT: hf://timm/resnet18.a1_in1k
  BACKBONE:
    CONV_BODY: R-18-FPN
