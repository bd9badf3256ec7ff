_BASE_: ../mlperf/retinanet.yaml
SOLVER:
  IMS_PER_BATCH: 2048
  BASE_LR: 1.35e-4
TEST:
  IMS_PER_BATCH: 2048
