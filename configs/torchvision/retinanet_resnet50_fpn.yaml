# torchvision's COCO weights. Labels are COCO's own category ids, ten of which are unused.
_BASE_: ../retinanet/retinanet_R-50-FPN_P5_1x.yaml
MODEL:
  WEIGHT: torchvision://retinanet_resnet50_fpn
  BOX_CONVENTION: continuous
  ANCHOR_STYLE: torchvision
  RESNETS:
    STRIDE_IN_1X1: False
  RETINANET:
    NUM_CLASSES: 91
    BACKGROUND_CHANNEL: True
    BBOX_REG_WEIGHTS: [1, 1, 1, 1]
    BBOX_REG_BETA: 0
    BBOX_REG_WEIGHT: 1
    LOSS_PER_IMAGE: True
    NMS_TH: 0.5
INPUT:
  TO_BGR255: False
  PIXEL_MEAN: [0.485, 0.456, 0.406]
  PIXEL_STD: [0.229, 0.224, 0.225]
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
TEST:
  DETECTIONS_PER_IMG: 300
