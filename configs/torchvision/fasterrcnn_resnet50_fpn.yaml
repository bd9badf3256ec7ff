# torchvision's COCO weights. Labels are COCO's own category ids, ten of which are unused.
_BASE_: ../e2e_faster_rcnn_R_50_FPN_1x.yaml
MODEL:
  WEIGHT: torchvision://fasterrcnn_resnet50_fpn
  BOX_CONVENTION: continuous
  ANCHOR_STYLE: torchvision
  RESNETS:
    STRIDE_IN_1X1: False
  RPN:
    STRADDLE_THRESH: -1
    FPN_POST_NMS_PER_BATCH: False
    MIN_SIZE: 0.001
  ROI_HEADS:
    MIN_SIZE: 0.01
  ROI_BOX_HEAD:
    NUM_CLASSES: 91
INPUT:
  TO_BGR255: False
  PIXEL_MEAN: [0.485, 0.456, 0.406]
  PIXEL_STD: [0.229, 0.224, 0.225]
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
