_BASE_: ../caffe2/e2e_faster_rcnn_R_50_FPN_1x_caffe2.yaml
MODEL:
  WEIGHT: catalog://Caffe2Detectron/COCO/35857890/e2e_faster_rcnn_R-101-FPN_1x
  BACKBONE:
    CONV_BODY: R-101-FPN
