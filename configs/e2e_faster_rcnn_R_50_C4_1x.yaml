MODEL:
  WEIGHT: catalog://ImageNetPretrained/MSRA/R-50
DATASETS:
  TRAIN: [coco_2014_train, coco_2014_valminusminival]
  TEST: [coco_2014_minival]
SOLVER:
  IMS_PER_BATCH: 8
  MAX_ITER: 180000
  BASE_LR: 0.01
  WEIGHT_DECAY: 0.0001
  STEPS: [120000, 160000]
