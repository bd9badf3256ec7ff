# The stem has a channel for each mean. RGB weights fit too: the new channel starts at zero.
_BASE_: quickstart
IMPORTS: [rgbd.py]
DATASETS:
  TRAIN: [rgbd]
  TEST: [rgbd]
INPUT:
  PIXEL_MEAN: [0.5, 0.5, 0.5, 0.5]
  PIXEL_STD: [0.25, 0.25, 0.25, 0.25]
