_BASE_: ../e2e_faster_rcnn_R_50_FPN_1x.yaml
MODEL:
  WEIGHT: catalog://ImageNetPretrained/MSRA/R-50-GN
  RESNETS:
    STRIDE_IN_1X1: False
    STEM_FUNC: StemWithGN
    TRANS_FUNC: BottleneckWithGN
  FPN:
    USE_GN: True
  ROI_BOX_HEAD:
    USE_GN: True
