_BASE_: ../mlperf/retinanet.yaml
SOLVER:
  IMS_PER_BATCH: 4096
TEST:
  IMS_PER_BATCH: 4096
