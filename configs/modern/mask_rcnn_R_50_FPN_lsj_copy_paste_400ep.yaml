# The same with copy-paste. Not trained to the end here.
_BASE_: ../modern/mask_rcnn_R_50_FPN_lsj_400ep.yaml
INPUT:
  COPY_PASTE_PROB_TRAIN: 1
DATALOADER:
  NUM_WORKERS: 8
