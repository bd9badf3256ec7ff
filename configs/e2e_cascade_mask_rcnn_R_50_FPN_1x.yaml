# Cascade Mask R-CNN: three box heads, whose positives have IoUs of 0.5, 0.6 and 0.7.
_BASE_: e2e_mask_rcnn_R_50_FPN_1x.yaml
MODEL:
  CASCADE_ON: True
