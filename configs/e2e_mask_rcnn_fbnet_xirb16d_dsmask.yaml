_BASE_: e2e_mask_rcnn_fbnet.yaml
MODEL:
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 512
  FBNET:
    ARCH: xirb16d_dsmask
    DET_HEAD_LAST_SCALE: -1.0
