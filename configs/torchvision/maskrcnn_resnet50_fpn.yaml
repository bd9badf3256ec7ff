_BASE_: ../torchvision/fasterrcnn_resnet50_fpn.yaml
MODEL:
  WEIGHT: torchvision://maskrcnn_resnet50_fpn
  MASK_ON: True
  ROI_MASK_HEAD:
    FEATURE_EXTRACTOR: MaskRCNNFPNFeatureExtractor
    RESOLUTION: 28
    POOLER_SCALES: [0.25, 0.125, 0.0625, 0.03125]
    POOLER_SAMPLING_RATIO: 2
    SHARE_BOX_FEATURE_EXTRACTOR: False
