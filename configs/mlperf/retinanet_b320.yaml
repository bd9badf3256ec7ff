_BASE_: ../mlperf/retinanet.yaml
SOLVER:
  IMS_PER_BATCH: 320
TEST:
  IMS_PER_BATCH: 320
