_BASE_: ../mlperf/retinanet.yaml
SOLVER:
  IMS_PER_BATCH: 512
TEST:
  IMS_PER_BATCH: 512
