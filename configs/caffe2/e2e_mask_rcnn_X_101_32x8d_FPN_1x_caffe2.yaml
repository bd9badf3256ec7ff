_BASE_: ../caffe2/e2e_mask_rcnn_R_50_FPN_1x_caffe2.yaml
MODEL:
  WEIGHT: catalog://Caffe2Detectron/COCO/36761843/e2e_mask_rcnn_X-101-32x8d-FPN_1x
  BACKBONE:
    CONV_BODY: R-101-FPN
  RESNETS:
    NUM_GROUPS: 32
    WIDTH_PER_GROUP: 8
    STRIDE_IN_1X1: False
