_BASE_: ../caffe2/e2e_mask_rcnn_X_101_32x8d_FPN_1x_caffe2.yaml
MODEL:
  WEIGHT: catalog://Caffe2Detectron/COCO/37129812/e2e_mask_rcnn_X-152-32x8d-FPN-IN5k_1.44x
  BACKBONE:
    CONV_BODY: R-152-FPN
