_BASE_: ../e2e_mask_rcnn_R_50_FPN_1x.yaml
MODEL:
  ROI_BOX_HEAD:
    NUM_CLASSES: 21
DATASETS:
  TRAIN: [voc_2012_train_cocostyle]
  TEST: [voc_2012_val_cocostyle]
SOLVER:
  MAX_ITER: 24000
  BASE_LR: 0.01
  STEPS: [18000]
