_BASE_: ../e2e_mask_rcnn_R_50_FPN_1x.yaml
MODEL:
  RESNETS:
    STAGE_WITH_DCN: [False, True, True, True]
