_BASE_: ../gn_baselines/e2e_mask_rcnn_R_50_FPN_Xconv1fc_1x_gn.yaml
MODEL:
  WEIGHT: ""
  BACKBONE:
    FREEZE_CONV_BODY_AT: 0
SOLVER:
  MAX_ITER: 270000
  STEPS: [210000, 250000]
