# The batch norms are frozen, which suits small batches. NORM: SyncBN trains them.
_BASE_: ../torchvision/maskrcnn_resnet50_fpn.yaml
MODEL:
  WEIGHT: torchvision://maskrcnn_resnet50_fpn_v2
  FROZEN_BN_EPS: 1e-5
  FPN:
    NORM: FrozenBN
  RPN:
    NUM_CONVS: 2
  ROI_BOX_HEAD:
    FEATURE_EXTRACTOR: FPNXconv1fcFeatureExtractor
    NORM: FrozenBN
  ROI_MASK_HEAD:
    NORM: FrozenBN
