_BASE_: ../e2e_mask_rcnn_R_50_FPN_1x.yaml
MODEL:
  ROI_BOX_HEAD:
    NUM_CLASSES: 11
INPUT:
  MIN_SIZE_TRAIN: [800, 832, 864, 896, 928, 960, 992, 1024, 1024]
  MAX_SIZE_TRAIN: 2048
  MIN_SIZE_TEST: 1024
  MAX_SIZE_TEST: 2048
DATASETS:
  TRAIN: [cityscapes_poly_instance_train]
  TEST: [cityscapes_poly_instance_val]
SOLVER:
  IMS_PER_BATCH: 8
  MAX_ITER: 24000
  BASE_LR: 0.01
  STEPS: [18000]
OUTPUT_DIR: runs/cityscapes_poly
