_BASE_: e2e_faster_rcnn_R_50_C4_1x.yaml
MODEL:
  MASK_ON: True
