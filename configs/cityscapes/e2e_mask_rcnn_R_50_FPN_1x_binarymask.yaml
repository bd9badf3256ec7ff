_BASE_: ../cityscapes/e2e_mask_rcnn_R_50_FPN_1x_poly.yaml
MODEL:
  ROI_BOX_HEAD:
    NUM_CLASSES: 9
INPUT:
  MIN_SIZE_TRAIN: [800]
  MAX_SIZE_TRAIN: 1333
  MIN_SIZE_TEST: 800
  MAX_SIZE_TEST: 1333
DATASETS:
  TRAIN: [cityscapes_mask_instance_train]
  TEST: [cityscapes_mask_instance_val]
SOLVER:
  IMS_PER_BATCH: 16
OUTPUT_DIR: runs/cityscapes_mask
