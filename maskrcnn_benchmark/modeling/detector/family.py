"""What a family of models is. Shapes: N images, A boxes an image, C classes.

A family is a subclass of `Network` in META_ARCHITECTURES. Its `describe` gives the `Outputs` of a
config without building anything, so data, scoring and recipes ask for a task, never for a family.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import ADOPTED, ORIGINAL_PASTING, conventions_of
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers.pyramid_pooling import Maps
from maskrcnn_benchmark.modeling.class_layers import ClassLayers
from maskrcnn_benchmark.modeling.detector.recipe import Recipe
from maskrcnn_benchmark.modeling.roi_heads.attached import AttachedHeads
from maskrcnn_benchmark.modeling.suppression import Suppressor, best_pairs, candidates_factor
from maskrcnn_benchmark.structures.bounding_box import BoxList, Pixels
from maskrcnn_benchmark.structures.box_batch import BoxBatch, Rois, clip_boxes, take
from maskrcnn_benchmark.structures.image_list import (
    FeatureMaps,
    ImageBatch,
    ImageList,
    InputFormat,
    rescale,
    sizes_of,
    to_image_list,
)
from maskrcnn_benchmark.structures.model_info import ModelInfo, set_info
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.fast_path import FastPath, has_fast_path, overridden

BOXES = "bbox"
PROPOSALS = "box_proposal"
CLASSIFICATION = "classification"


@dataclass(frozen=True)
class Outputs:
    """What a model outputs, and the config keys that control it."""

    class_key: str | None
    """The config key that counts the classes, for a detector with the background among them."""
    task: str = BOXES
    masks: bool = False
    keypoints: int = 0
    """The number of keypoints of each object."""
    threshold_key: str = "MODEL.ROI_HEADS.SCORE_THRESH"
    """The config key of the score that a detection must exceed."""
    nms_key: str = "MODEL.ROI_HEADS.NMS"
    """The config key of the IoU at which a detection suppresses a weaker one of its class."""
    limit_key: str = "MODEL.ROI_HEADS.DETECTIONS_PER_IMG"
    """The config key of the most detections in one image."""
    guessed_class_keys: tuple[str, ...] = ()
    """For a model that does not describe itself: further keys that may count its classes."""
    candidates_keys: tuple[str, ...] = ()
    """The config keys that limit the candidates, such as proposals, that detections come from."""
    candidates: int = 1000
    """The limit on candidates if no key sets it: by default that of `select`. 0 is none."""
    rotated: bool = False
    """Whether detections have rotated boxes too."""
    attached: tuple[str, ...] = ()
    """The names of the heads that `build_detection_model` adds to the family's own."""

    @property
    def classifies(self) -> bool:
        """Whether the model classifies whole images, and so finds no objects."""
        return self.task == CLASSIFICATION

    @property
    def tasks(self) -> tuple[str, ...]:
        """What the model is scored on. The last task ranks models."""
        given = {
            self.task: True,
            "segm": self.masks,
            "keypoints": self.keypoints > 0,
            "obb": self.rotated,
        }
        return tuple(task for task, is_given in given.items() if is_given)

    def class_count(self, cfg: Config) -> int | None:
        """The classes that the model has room for, without the background."""
        counts = [attrgetter(key)(cfg) for key in self.class_settings(0)]
        return max(counts) - self._background_count if counts else None

    def class_settings(self, classes: int) -> dict[str, int]:
        """The settings that give the model this many classes, without the background."""
        keys = (self.class_key, *self.guessed_class_keys) if self.class_key else ()
        return dict.fromkeys(keys, classes + self._background_count)

    @property
    def _background_count(self) -> int:
        """1 if `class_key` counts the background as a class, and otherwise 0."""
        return 0 if self.classifies else 1


class InputAdapter(nn.Module):
    """Turns a batch of images into the input that the model's weights expect.

    Callers normalise images as the config says, which is `given`. Loaded weights may want another
    format.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, given: InputFormat) -> None:
        """Start with the given input format as the wanted one, and keep its scale and shift."""
        super().__init__()
        self.given = self.wanted = given
        for name, values in zip(("scale", "shift"), given.scale_and_shift(), strict=True):
            self.register_buffer(name, values, persistent=False)

    def adopt(self, conventions: dict[str, Any]) -> None:
        """Take the channel order, mean and deviation that the loaded weights expect."""
        bgr255 = conventions.get("INPUT.TO_BGR255", self.wanted.bgr255)
        mean = tuple(conventions.get("INPUT.PIXEL_MEAN", self.wanted.mean))
        std = tuple(conventions.get("INPUT.PIXEL_STD", self.wanted.std))
        # Channels that the weights never saw keep the values that the config gives them.
        unit = 255.0 ** (int(bgr255) - int(self.given.bgr255))
        mean += tuple(unit * value for value in self.given.mean[len(mean) :])
        std += tuple(unit * value for value in self.given.std[len(std) :])
        self.wanted = replace(self.given, bgr255=bgr255, mean=mean, std=std)
        self.scale, self.shift = (v.to(self.scale) for v in self.wanted.scale_and_shift())

    def forward(self, images: ImageList) -> Tensor:
        """The images as one tensor, normalised in the format that the weights expect."""
        if isinstance(images, ImageBatch) and images.normalised is None:
            return rescale(images.pixels, images.sizes, self.scale, self.shift, self.wanted.bgr255)
        if self.given == self.wanted:
            return images.tensors
        scale, shift = (values.to(self.scale) for values in self.given.scale_and_shift())
        pixels = torch.div(images.tensors.permute(0, 2, 3, 1) - shift, scale)
        flip = self.given.bgr255 != self.wanted.bgr255
        return rescale(pixels, sizes_of(images), self.scale, self.shift, flip)


class Network(FastPath, nn.Module):
    """The base of all families: a model that gives named losses in training, and else predictions.

    A family declares `fast_path = True` if its losses read nothing back from the device, and their
    shapes follow from the batch's shape alone.
    """

    backbone: Any
    recipe = Recipe()
    """How the family is fine-tuned on a user's data."""

    @classmethod
    def describe(cls, cfg: Config) -> Outputs:
        """What the config's model outputs. This builds nothing."""
        raise NotImplementedError(f"{cls.__name__} must define the class method `describe`.")

    def __init__(self, cfg: Config) -> None:
        """Record the model's outputs, conventions and class count, and build its input adapter."""
        super().__init__()
        self.outputs = self.describe(cfg)
        self.conventions = conventions_of(cfg)
        self.class_count = self.outputs.class_count(cfg)
        self.model_info = ModelInfo()
        self.input_adapter = InputAdapter(InputFormat.of(cfg.INPUT))

    @property
    def class_names(self) -> list[str]:
        """The names of labels 1, 2, ... Empty until the training data or the weights name them."""
        return list(self.model_info.classes.names)

    @class_names.setter
    def class_names(self, names: Sequence[str]) -> None:
        set_info(self, classes=replace(self.model_info.classes, names=tuple(names)))

    @property
    def class_ids(self) -> list[int]:
        """The category ids of labels 1, 2, ... in the annotation file."""
        return list(self.model_info.classes.ids)

    @class_ids.setter
    def class_ids(self, ids: Sequence[int]) -> None:
        set_info(self, classes=replace(self.model_info.classes, ids=tuple(ids)))

    def features(self, images: ImageList) -> Sequence[Tensor]:
        """The backbone's maps."""
        return self._maps(self.input_adapter(images))

    def _maps(self, x: Tensor) -> Sequence[Tensor]:
        """The backbone's maps of a normalised batch `x`. A user's backbone gets it contiguous."""
        return self.backbone(x if has_fast_path(self.backbone) else x.contiguous())

    def class_layers(self) -> ClassLayers:
        """The layers whose size follows the classes. A part may declare its own in the same way."""
        return {}

    def adopt(self, conventions: Mapping[str, object]) -> None:
        """Compute as weights with these conventions expect; see `config.conventions`."""
        taken = {k: v for k, v in conventions.items() if k in ADOPTED and k in self.conventions}
        if conventions.get(ORIGINAL_PASTING):
            taken[ORIGINAL_PASTING] = True
        self.conventions.update(taken)
        for module in self.modules():
            adopt = getattr(module, "adopt", None)
            if module is not self and callable(adopt):
                adopt(taken)

    def depth_in_body(self, parameter_name: str) -> int | None:
        """A parameter's power of SOLVER.LAYER_DECAY, or None outside the pretrained body."""
        return 0 if parameter_name.startswith("backbone.body.") else None

    def has_unused_parameters(self) -> bool:
        """Whether a step may leave some parameters without a gradient."""
        return False

    def most_objects(self) -> int | None:
        """The most objects of one image that the architecture can find, if it has a limit."""
        return None

    def calibrate(self, sample: Callable[[int], ImageList]) -> None:
        """Before the first step, fit any layer that needs `sample(count)` training images."""

    def has_fixed_shapes(self, device: torch.device) -> bool:
        """Whether the training step may be compiled and captured on `device`."""
        declaring = (part for part in self.modules() if isinstance(part, FastPath))
        return all(map(has_fast_path, (self.backbone, *declaring)))

    def convolution_shapes(self, batch_shapes: float, device: torch.device) -> float:
        """How many input shapes a convolution meets in training on batches of this many shapes."""
        return batch_shapes if self.has_fixed_shapes(device) else math.inf

    def advice(self, cfg: Config, images: int) -> str:
        """A warning about training on this many `images` in one device's pass, or nothing."""
        return ""

    def export_obstacle(self) -> str:
        """Why the model cannot become an ONNX file, followed by a remedy. Empty if it can."""
        return ""


class DetectionNetwork(Network):
    """The base of detectors, which predict a BoxList with `scores` and `labels` for each image.

    A family defines `describe`, `losses` and `candidates`. Test-time views are merged between
    `candidates` and `finish`.
    """

    features_field: str | None = None
    """The field in which the family gives each detection a feature vector [R, D], if it does.

    Without one, `Detector.predict(features=True)` pools the vectors from the backbone's maps.
    """
    heads_read_pixels = False
    """Whether `features` gives `Maps`, which also hold the pixels that they were made of."""

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        keys = attrgetter(self.outputs.threshold_key, self.outputs.nms_key, self.outputs.limit_key)
        self.min_score, nms_threshold, limit = keys(cfg)
        self.suppressor = Suppressor(nms_threshold, limit)
        self.pixels = Pixels(cfg.MODEL.BOX_CONVENTION)
        self.attached: AttachedHeads | None = None

    def attach_heads(self, cfg: Config, outputs: Outputs) -> None:
        """Add the heads that `outputs` names, for the tasks that the family has no head for."""
        was_training = self.training
        with torch.no_grad():
            seen = self.eval().blank_maps()
        self.train(was_training)
        channels = [level.shape[1] for level in seen.maps]
        self.attached = AttachedHeads(cfg, outputs.attached, seen.pixels.shape[1], channels)
        self.outputs = outputs

    def blank_maps(self) -> FeatureMaps:
        """The backbone's maps of one small blank image, which show their channels."""
        pixels = torch.zeros(1, self.input_adapter.given.channels, 128, 128)
        return FeatureMaps(pixels, self._maps(pixels))

    def features(self, images: ImageList) -> Sequence[Tensor]:
        pixels = self.input_adapter(images)
        maps = self._maps(pixels)
        if self.attached is not None:
            images.seen = FeatureMaps(pixels, maps)
        return Maps(maps, pixels) if self.heads_read_pixels else maps

    def forward(
        self,
        images: ImageList | Tensor | Sequence[Tensor],
        targets: Sequence[BoxList] | None = None,
    ) -> list[BoxList] | dict[str, Tensor]:
        """The named losses in training, and otherwise each image's detections."""
        batch = to_image_list(images)
        if not self.training:
            found = self.detect(batch)
            if self.attached is None:
                return found
            return self.attached.annotate(self._take_maps(batch), found)
        if targets is None:
            raise ValueError("A model in training needs targets. To predict, call its `eval()`.")
        packed = self.pack(targets)
        losses = self.losses(batch, packed)
        if self.attached is None:
            return losses
        return {**losses, **self.attached.losses(self._take_maps(batch), packed)}

    def _take_maps(self, images: ImageList) -> FeatureMaps:
        """Take from the images the maps that this call's backbone made of them."""
        seen = images.seen
        if seen is None:
            raise InputError(
                f"{type(self).__name__} does not call `self.features(images)`, so no heads can be "
                "attached to its maps. Call that, or set MODEL.HEADS.ATTACH False."
            )
        images.seen = None
        return seen

    def has_fixed_shapes(self, device: torch.device) -> bool:
        heads_are_fixed = self.attached is None or self.attached.has_fixed_shapes(device)
        return heads_are_fixed and super().has_fixed_shapes(device)

    def losses(self, images: ImageList, targets: Targets) -> dict[str, Tensor]:
        """The batch's training losses, as scalars by name."""
        raise NotImplementedError(f"{type(self).__name__} must define `losses`.")

    def detect(self, images: ImageList) -> list[BoxList]:
        """Each image's detections, in the pixels of the network's input."""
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
        is_whole = not overridden(self, DetectionNetwork) & {"forward", "detect"}
        return is_whole and self.attached is None

    def select(self, images: ImageList, boxes: Tensor, scores: Tensor, most: int = 1000) -> Rois:
        """Each image's `most` best pairs of box and class that score enough, as candidates.

        `boxes` are [N, A, 4] and `scores` [N, A, C], where column `c` is the label `c + 1`.
        """
        rows, columns, scores = best_pairs(scores, most * candidates_factor())
        sizes = sizes_of(images)
        fields = {"scores": scores, "labels": columns + 1}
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
        """Raise InputError if `target` lacks a field that is needed, or has an unknown label."""
        outputs = self.outputs
        classes = self.class_count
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
