_BASE_: e2e_faster_rcnn_R_50_FPN_1x.yaml
MODEL:
  KEYPOINT_ON: True
  ROI_BOX_HEAD:
    NUM_CLASSES: 2
  ROI_KEYPOINT_HEAD:
    SHARE_BOX_FEATURE_EXTRACTOR: False
    POOLER_SAMPLING_RATIO: 2
    POOLER_SCALES: [0.25, 0.125, 0.0625, 0.03125]
    RESOLUTION: 56
INPUT:
  MIN_SIZE_TRAIN: [640, 672, 704, 736, 768, 800]
DATASETS:
  TRAIN: [keypoints_coco_2014_train, keypoints_coco_2014_valminusminival]
  TEST: [keypoints_coco_2014_minival]
