_BASE_: ../torchvision/fasterrcnn_resnet50_fpn.yaml
MODEL:
  WEIGHT: torchvision://keypointrcnn_resnet50_fpn
  KEYPOINT_ON: True
  ROI_BOX_HEAD:
    NUM_CLASSES: 2
  ROI_KEYPOINT_HEAD:
    RESOLUTION: 56
    POOLER_SCALES: [0.25, 0.125, 0.0625, 0.03125]
    POOLER_SAMPLING_RATIO: 2
    SHARE_BOX_FEATURE_EXTRACTOR: False
INPUT:
  MIN_SIZE_TRAIN: [640, 672, 704, 736, 768, 800]
DATASETS:
  TRAIN: [keypoints_coco_2017_train]
  TEST: [keypoints_coco_2017_val]
