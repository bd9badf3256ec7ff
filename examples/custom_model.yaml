_BASE_: quickstart
IMPORTS: [custom_model.py]
MODEL:
  BACKBONE:
    CONV_BODY: Plain-FPN
  ROI_HEADS:
    EXTRA: [fill]
  FILL:
    LOSS_WEIGHT: 0.5
