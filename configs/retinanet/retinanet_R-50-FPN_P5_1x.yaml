_BASE_: ../retinanet/retinanet_R-50-FPN_1x.yaml
MODEL:
  RETINANET:
    USE_C5: False
