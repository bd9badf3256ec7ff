_BASE_: ../mlperf/retinanet.yaml
SOLVER:
  IMS_PER_BATCH: 1024
  BASE_LR: 1.1e-4
TEST:
  IMS_PER_BATCH: 1024
