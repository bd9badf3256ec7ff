_BASE_: ../pascal_voc/e2e_faster_rcnn_R_50_C4_1x_1_gpu_voc.yaml
SOLVER:
  IMS_PER_BATCH: 4
  MAX_ITER: 17500
  BASE_LR: 0.004
  STEPS: [12500]
TEST:
  IMS_PER_BATCH: 4
