"""The bases of all families' networks. Shapes: N images, A boxes an image, C classes."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import ADOPTED, conventions_of
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.class_layers import ClassLayers
from maskrcnn_benchmark.modeling.detector.family import Outputs
from maskrcnn_benchmark.modeling.inputs import InputAdapter
from maskrcnn_benchmark.modeling.suppression import Suppressor, best_pairs
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import BoxBatch, Rois, clip_boxes, take
from maskrcnn_benchmark.structures.image_batch import InputFormat, sizes_of
from maskrcnn_benchmark.structures.image_list import ImageList, to_image_list
from maskrcnn_benchmark.structures.pixels import Pixels
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.fast_path import FastPath, has_fast_path


class Network(FastPath, nn.Module):
    """Returns named losses in training, and otherwise its predictions.

    A family declares `fast_path = True` if its losses read nothing back from the device, and their
    shapes follow from the batch's shape alone.
    """

    backbone: Any

    @classmethod
    def describe(cls, cfg: Config) -> Outputs:
        raise NotImplementedError(f"{cls.__name__} must define the class method `describe`.")

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.outputs, self.conventions = self.describe(cfg), conventions_of(cfg)
        self.class_count = self.outputs.class_count(cfg)
        self.class_names: list[str] = []
        """Empty until the training data or the weights name the classes."""
        self.class_ids: list[int] = []
        self.input_adapter = InputAdapter(InputFormat.of(cfg.INPUT))

    def features(self, images: ImageList) -> Sequence[Tensor]:
        """The backbone's maps."""
        return self._maps(self.input_adapter(images))

    def _maps(self, x: Tensor) -> Sequence[Tensor]:
        return self.backbone(x if has_fast_path(self.backbone) else x.contiguous())

    def class_layers(self) -> ClassLayers:
        """The layers whose size follows the classes. A part may declare its own in the same way."""
        return {}

    def adopt(self, conventions: dict[str, Any]) -> None:
        """Compute as weights with these conventions expect; see `config.conventions`."""
        taken = {k: v for k, v in conventions.items() if k in ADOPTED and k in self.conventions}
        self.conventions.update(taken)
        for module in self.modules():
            if module is not self and callable(adopt := getattr(module, "adopt", None)):
                adopt(taken)

    def calibrate(self, sample: Callable[[int], ImageList]) -> None:
        """Before the first step, fit any layer that needs `sample(count)` training images."""

    def has_fixed_shapes(self, device: torch.device) -> bool:
        """Whether the training step may be compiled and captured on `device`."""
        declaring = (part for part in self.modules() if isinstance(part, FastPath))
        return all(map(has_fast_path, (self.backbone, *declaring)))

    def advice(self, cfg: Config, images: int) -> str:
        """A warning about training on this many `images` in one device's pass, or nothing."""
        return ""

    def export_obstacle(self) -> str:
        """Why the model cannot become an ONNX file, followed by a remedy. Empty if it can."""
        return ""


class DetectionNetwork(Network):
    """Predicts one BoxList for each image, with the fields `scores` and `labels`.

    A family defines `describe`, `losses` and `candidates`. Test-time views are merged between
    `candidates` and `finish`.
    """

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        keys = attrgetter(self.outputs.threshold_key, self.outputs.nms_key, self.outputs.limit_key)
        self.min_score, nms_threshold, limit = keys(cfg)
        self.suppressor = Suppressor(nms_threshold, limit)
        self.pixels = Pixels(cfg.MODEL.BOX_CONVENTION)

    def forward(
        self,
        images: ImageList | Tensor | Sequence[Tensor],
        targets: Sequence[BoxList] | None = None,
    ) -> Any:
        if not self.training:
            return self.detect(to_image_list(images))
        if targets is None:
            raise ValueError("A model in training needs targets. To predict, call its `eval()`.")
        return self.losses(to_image_list(images), self.pack(targets))

    def losses(self, images: ImageList, targets: Targets) -> dict[str, Tensor]:
        raise NotImplementedError(f"{type(self).__name__} must define `losses`.")

    def detect(self, images: ImageList) -> list[BoxList]:
        features = self.features(images)
        return self.finish(features, self.candidates(images, features))

    def candidates(self, images: ImageList, features: Sequence[Tensor]) -> Rois:
        """Boxes with `scores` and `labels` that may become detections, as `select` gives them."""
        raise NotImplementedError(f"{type(self).__name__} must define `candidates`.")

    def finish(self, features: Sequence[Tensor], candidates: Rois) -> list[BoxList]:
        """Each image's detections among the `candidates`."""
        return self.suppressor(candidates).boxlists()

    def offers_candidates(self) -> bool:
        """Whether `candidates` and `finish` do all that a call of the model does."""
        kind, base = type(self), DetectionNetwork
        return kind.forward is base.forward and kind.detect is base.detect

    def select(self, images: ImageList, boxes: Tensor, scores: Tensor, most: int = 1000) -> Rois:
        """Each image's `most` best pairs of box and class that score enough, as candidates.

        `boxes` are [N, A, 4] and `scores` [N, A, C], where column `c` is the label `c + 1`.
        """
        rows, columns, scores = best_pairs(scores, most)
        sizes, fields = sizes_of(images), {"scores": scores, "labels": columns + 1}
        boxes = clip_boxes(take(boxes, rows).float(), sizes[:, None], self.pixels)
        found = BoxBatch(boxes, scores > self.min_score, fields, sizes, self.pixels).flatten()
        return found.select(found.valid, None)[0]

    def pack(self, targets: Sequence[BoxList]) -> Targets:
        """Check a script's BoxLists and pack them. The loader's own batches pass through."""
        if isinstance(targets, Targets):
            return targets
        for target in filter(len, targets):
            self._check(target)
        return Targets.of(targets)

    def _check(self, target: BoxList) -> None:
        outputs, classes = self.outputs, self.class_count
        for field, is_needed in (
            ("labels", classes),
            ("masks", outputs.masks),
            ("keypoints", outputs.keypoints),
        ):
            if is_needed and not target.has_field(field):
                raise InputError(f"This model needs the field {field!r} in every target.")
        if classes:
            lowest, highest = map(int, torch.as_tensor(target.get_field("labels")).aminmax())
            if lowest < 0 or highest > classes:
                raise InputError(
                    f"A target has labels from {lowest} to {highest}, but {outputs.class_key} is "
                    f"{classes + 1}. Number the classes from 1, and set it to one more."
                )
