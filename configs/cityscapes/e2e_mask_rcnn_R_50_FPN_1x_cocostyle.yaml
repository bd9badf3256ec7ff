_BASE_: ../e2e_mask_rcnn_R_50_FPN_1x.yaml
MODEL:
  ROI_BOX_HEAD:
    NUM_CLASSES: 9
DATASETS:
  TRAIN: [cityscapes_fine_instanceonly_seg_train_cocostyle]
  TEST: [cityscapes_fine_instanceonly_seg_val_cocostyle]
SOLVER:
  MAX_ITER: 24000
  BASE_LR: 0.01
  STEPS: [18000]
