"""A classifier over any backbone, to pre-train it."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.modeling.backbone import build_backbone
from maskrcnn_benchmark.modeling.backbone.resnet import ResNet
from maskrcnn_benchmark.modeling.backbone.speedy import Whitening
from maskrcnn_benchmark.modeling.class_layers import ClassLayers, ClassRows
from maskrcnn_benchmark.modeling.detector.family import CLASSIFICATION, Network, Outputs
from maskrcnn_benchmark.modeling.detector.recipe import Recipe
from maskrcnn_benchmark.modeling.make_layers import initialised, small_normal
from maskrcnn_benchmark.modeling.registry import META_ARCHITECTURES
from maskrcnn_benchmark.structures.image_list import ImageList, to_image_list

_BACKBONE_CONVENTIONS = ("INPUT.", "MODEL.RESNETS.", "MODEL.FROZEN_BN_EPS")
_WHITENING_PIXELS = 5_000_000


class ClassifierRecipe(Recipe):
    """A classifier is trained by the config that the user names."""

    budget_configs = {"pretrain/cifar10_speedrun": "pretrain/cifar10_speedrun_cpu"}


@META_ARCHITECTURES.register("Classifier")
class Classifier(Network):
    """An image classifier: it gives its loss in training, and otherwise logits [N, K].

    Labels count from 0. It pools each of the backbone's maps and averages them, so a pyramid is
    trained too.
    """

    fast_path = True
    recipe = ClassifierRecipe()

    @classmethod
    def describe(cls, cfg: Config) -> Outputs:
        """What a classifier outputs, and the key that counts its classes."""
        return Outputs("MODEL.CLASSIFIER.NUM_CLASSES", CLASSIFICATION)

    def __init__(self, cfg: Config) -> None:
        """Build the backbone and the linear class layer, and initialise a ResNet's weights anew."""
        super().__init__(cfg)
        self.backbone = build_backbone(cfg, last_map=True)
        options = cfg.MODEL.CLASSIFIER
        self.pooling = options.POOLING
        self.logit_scale = options.LOGIT_SCALE
        self.smoothing = options.LABEL_SMOOTHING
        self.flip_average = cfg.TEST.FLIP_AVERAGE
        self.loss_scale = cfg.SOLVER.IMS_PER_BATCH if options.SUM_LOSS else 1
        self.whitening_images = _WHITENING_PIXELS // math.prod(cfg.INPUT.FIXED_SIZE) + 1
        linear = nn.Linear(self.backbone.out_channels, options.NUM_CLASSES, options.BIAS)
        self.class_logits = initialised(linear, small_normal)
        body = getattr(self.backbone, "body", None)
        if isinstance(body, ResNet):
            for name, weight in body.named_parameters():
                if weight.dim() == 4 and ".offset." not in name:
                    nn.init.kaiming_normal_(weight, nonlinearity="relu")
        self.conventions = {
            k: v for k, v in self.conventions.items() if k.startswith(_BACKBONE_CONVENTIONS)
        }
        for norm in self.modules():
            if isinstance(norm, nn.modules.batchnorm._BatchNorm):  # A detector may freeze it.
                self.conventions["MODEL.FROZEN_BN_EPS"] = norm.eps

    def class_layers(self) -> ClassLayers:
        """The last layer has a row for each class."""
        return {"class_logits": ClassRows()}

    def calibrate(self, sample: Callable[[int], ImageList]) -> None:
        """Fit any whitening layer that is not fitted yet to `sample(count)` training images."""
        for layer in self.modules():
            if isinstance(layer, Whitening) and not layer.fitted:
                layer.fit(self.input_adapter(sample(self.whitening_images)))

    def _logits(self, x: Tensor) -> Tensor:
        """The class logits [N, K] of normalised images `x`."""
        pool = F.adaptive_max_pool2d if self.pooling == "max" else F.adaptive_avg_pool2d
        pooled = torch.stack([pool(level, 1).flatten(1) for level in self._maps(x)]).mean(0)
        return self.class_logits(pooled).float() * self.logit_scale

    def forward(
        self, images: ImageList | Tensor, targets: Tensor | None = None
    ) -> Tensor | dict[str, Tensor]:
        """The named loss in training, and otherwise the logits.

        `targets` are labels [N], or each class's share [N, K].
        """
        x = self.input_adapter(to_image_list(images))
        logits = self._logits(x)
        if not self.training:
            return (logits + self._logits(x.flip(3))) / 2 if self.flip_average else logits
        if targets is None:
            raise ValueError("A model in training needs targets. To predict, call its `eval()`.")
        mean = F.cross_entropy(logits, targets, label_smoothing=self.smoothing)
        return {"loss_class": mean * self.loss_scale}
