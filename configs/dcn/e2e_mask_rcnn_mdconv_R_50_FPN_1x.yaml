_BASE_: ../dcn/e2e_mask_rcnn_dconv_R_50_FPN_1x.yaml
MODEL:
  RESNETS:
    WITH_MODULATED_DCN: True
