# Fine-tuning a ResNet-18 on a GPU, under narrower heads than a ResNet-50's.
_BASE_: ../finetune/mask_rcnn_R_50_FPN_muon.yaml
MODEL:
  WEIGHT: hf://timm/resnet18.a1_in1k
  FALLBACK_WEIGHT: ""
  BACKBONE:
    CONV_BODY: R-18-FPN
  RESNETS:
    BACKBONE_OUT_CHANNELS: 128
  ROI_BOX_HEAD:
    MLP_HEAD_DIM: 512
  ROI_MASK_HEAD:
    CONV_LAYERS: [128, 128, 128, 128]
  ROI_KEYPOINT_HEAD:
    CONV_LAYERS: [256, 256, 256, 256]
