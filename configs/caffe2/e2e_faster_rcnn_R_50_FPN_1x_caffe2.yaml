_BASE_: ../e2e_faster_rcnn_R_50_FPN_1x.yaml
MODEL:
  WEIGHT: catalog://Caffe2Detectron/COCO/35857345/e2e_faster_rcnn_R-50-FPN_1x
DATASETS:
  TRAIN: []
SOLVER:
  MAX_ITER: 40000
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.0005
  STEPS: [30000]
