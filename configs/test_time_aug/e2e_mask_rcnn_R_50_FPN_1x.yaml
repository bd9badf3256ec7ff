_BASE_: ../e2e_mask_rcnn_R_50_FPN_1x.yaml
TEST:
  BBOX_AUG:
    ENABLED: True
    H_FLIP: True
    SCALES: [400, 500, 600, 700, 900, 1000, 1100, 1200]
    MAX_SIZE: 2000
    SCALE_H_FLIP: True
