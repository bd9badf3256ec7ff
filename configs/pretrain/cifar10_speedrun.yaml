# The CIFAR-10 speed run, after hlb-CIFAR10. Not trained on the whole of CIFAR-10 here.
DTYPE: auto
MODEL:
  META_ARCHITECTURE: Classifier
  BACKBONE:
    CONV_BODY: SpeedyNet
  SPEEDY:
    WIDTHS: [32, 64, 256, 512]
  CLASSIFIER:
    NUM_CLASSES: 10
    POOLING: max
    BIAS: False
    LOGIT_SCALE: 0.1111111111
    LABEL_SMOOTHING: 0.2
INPUT:
  FIXED_SIZE: [32, 32]
  MIN_SIZE_TEST: 32
  TO_BGR255: False
  PIXEL_MEAN: [0.4914, 0.4822, 0.4465]
  PIXEL_STD: [0.247, 0.2435, 0.2616]
  PAD_AND_CROP: 2
  CUTMIX_SIZE: 3
  CUTMIX_START: 0.5
DATASETS:
  TRAIN: [datasets/cifar-10-batches-py]
  TEST: [datasets/cifar-10-batches-py]
DATALOADER:
  ON_DEVICE: True
SOLVER:
  IMS_PER_BATCH: 512
  REFERENCE_BATCH: 512
  MAX_ITER: 1000
  MOMENTUM: 0.85
  NESTEROV: True
  LR_SCHEDULE: one_cycle
  PEAK_AT: 0.23
  END_LR_FACTOR: 0.025
  # The loss here is the batch's mean. For its sum, these are a rate of 1.76 / 512
  # and a decay of 1.08 x 6.45e-4 x 512, with 58 times that rate and a 58th of that decay for biases.
  BASE_LR: 1.76
  WEIGHT_DECAY: 6.966e-4
  BIAS_LR_FACTOR: 58
  WEIGHT_DECAY_BIAS: 1.20103e-5
  # Set EMA_DECAY 0.95 to average the last fifth of the run.
  EMA_PERIOD: 5
  EMA_START: 0.8
TEST:
  IMS_PER_BATCH: 1000
  FLIP_AVERAGE: True
