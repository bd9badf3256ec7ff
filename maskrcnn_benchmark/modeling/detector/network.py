"""What detectors and classifiers share: a backbone, and the conventions of its weights."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import ADOPTED
from maskrcnn_benchmark.modeling.backbone import build_backbone
from maskrcnn_benchmark.modeling.inputs import InputAdapter
from maskrcnn_benchmark.structures.image_batch import InputFormat
from maskrcnn_benchmark.structures.image_list import ImageList
from maskrcnn_benchmark.utils.ownership import is_built_in


class Network(nn.Module):
    conventions: dict[str, Any]

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.input_adapter = InputAdapter(InputFormat.of(cfg.INPUT))
        self.backbone: Any = build_backbone(cfg)
        self.built_in_backbone = is_built_in(self.backbone)

    def adopt(self, conventions: dict[str, Any]) -> None:
        """Compute as weights with these conventions expect; see `config.conventions`."""
        taken = {k: v for k, v in conventions.items() if k in ADOPTED and k in self.conventions}
        self.conventions.update(taken)
        for module in self.modules():
            if module is not self and callable(adopt := getattr(module, "adopt", None)):
                adopt(taken)

    def features(self, images: ImageList) -> Sequence[Tensor]:
        return self._maps(self.input_adapter(images))

    def _maps(self, x: Tensor) -> Sequence[Tensor]:
        return self.backbone(x if self.built_in_backbone else x.contiguous())
