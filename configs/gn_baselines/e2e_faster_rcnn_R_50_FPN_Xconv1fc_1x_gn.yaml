_BASE_: ../gn_baselines/e2e_faster_rcnn_R_50_FPN_1x_gn.yaml
MODEL:
  ROI_BOX_HEAD:
    FEATURE_EXTRACTOR: FPNXconv1fcFeatureExtractor
