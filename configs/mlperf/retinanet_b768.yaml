_BASE_: ../mlperf/retinanet.yaml
SOLVER:
  IMS_PER_BATCH: 768
  BASE_LR: 1.3e-4
TEST:
  IMS_PER_BATCH: 768
