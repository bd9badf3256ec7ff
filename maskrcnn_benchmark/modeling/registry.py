"""Components by the names that configs use. Each comment gives what an entry is called with."""

from maskrcnn_benchmark.utils.registry import Registry

# (cfg)
META_ARCHITECTURES = Registry()
BACKBONES = Registry()

# (cfg, in_channels, num_anchors)
RPN_HEADS = Registry()

# (cfg, in_channels)
ROI_HEADS = Registry()
ROI_BOX_FEATURE_EXTRACTORS = Registry()
ROI_BOX_PREDICTOR = Registry()
ROI_MASK_FEATURE_EXTRACTORS = Registry()
ROI_MASK_PREDICTOR = Registry()
ROI_KEYPOINT_FEATURE_EXTRACTORS = Registry()
ROI_KEYPOINT_PREDICTOR = Registry()
