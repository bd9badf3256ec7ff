_BASE_: ../caffe2/e2e_faster_rcnn_R_50_C4_1x_caffe2.yaml
MODEL:
  WEIGHT: catalog://Caffe2Detectron/COCO/35858791/e2e_mask_rcnn_R-50-C4_1x
  MASK_ON: True
