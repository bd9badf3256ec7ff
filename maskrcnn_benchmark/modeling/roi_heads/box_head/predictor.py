"""The box head's last layers."""

from functools import partial

from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.modeling.blocks import initialised, small_normal
from maskrcnn_benchmark.modeling.registry import ROI_BOX_PREDICTOR


class BoxPredictor(nn.Module):
    """From vectors, or the means of maps, to logits [R, classes] and codes [R, 4 * box_classes]."""

    def __init__(self, in_channels: int, classes: int, box_classes: int) -> None:
        super().__init__()
        self.cls_score = initialised(nn.Linear(in_channels, classes), small_normal)
        tiny_normal = partial(nn.init.normal_, std=0.001)
        self.bbox_pred = initialised(nn.Linear(in_channels, 4 * box_classes), tiny_normal)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.mean((2, 3)) if x.dim() == 4 else x
        return self.cls_score(x), self.bbox_pred(x)


@ROI_BOX_PREDICTOR.register("FastRCNNPredictor")
@ROI_BOX_PREDICTOR.register("FPNPredictor")
def _build(cfg: Config, in_channels: int) -> BoxPredictor:
    classes = cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES
    return BoxPredictor(in_channels, classes, 2 if cfg.MODEL.CLS_AGNOSTIC_BBOX_REG else classes)
