_BASE_: e2e_mask_rcnn_R_50_FPN_1x.yaml
SOLVER:
  TEST_PERIOD: 2500
