_BASE_: ../retinanet/retinanet_R-101-FPN_1x.yaml
MODEL:
  RETINANET:
    USE_C5: False
