_BASE_: e2e_faster_rcnn_R_50_FPN_1x.yaml
MODEL:
  WEIGHT: catalog://ImageNetPretrained/MSRA/R-101
  BACKBONE:
    CONV_BODY: R-101-FPN
