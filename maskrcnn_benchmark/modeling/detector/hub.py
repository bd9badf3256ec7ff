"""The query-based detectors of transformers: DETR, RT-DETR, D-FINE, DEIMv2, LW-DETR and RF-DETR.

transformers computes the predictions. Losses, matching and detections are in `modeling.hub`.
"""

import inspect
import math
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib.metadata import version
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.assignment import wants_padding
from maskrcnn_benchmark.modeling.class_layers import ClassLayers, ClassRows
from maskrcnn_benchmark.modeling.detector.family import DetectionNetwork, Outputs
from maskrcnn_benchmark.modeling.detector.query_based import QueryBased
from maskrcnn_benchmark.modeling.hub.capturing import WithoutWaiting, bypass_caches
from maskrcnn_benchmark.modeling.hub.denoising import Denoising, decode_with_denoising
from maskrcnn_benchmark.modeling.hub.fusing import fuse
from maskrcnn_benchmark.modeling.hub.kinds import KINDS, build_network, segments, stored_description
from maskrcnn_benchmark.modeling.hub.losses import Predictions, counts_its_matches, mean_over_ranks
from maskrcnn_benchmark.modeling.hub.masks import MaskLosses, factors, within_boxes
from maskrcnn_benchmark.modeling.hub.matching import Truth, corners
from maskrcnn_benchmark.modeling.hub.recipe import HubRecipe
from maskrcnn_benchmark.modeling.registry import META_ARCHITECTURES
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import BoxBatch, clip_boxes, take
from maskrcnn_benchmark.structures.fields import QUERY_FEATURES
from maskrcnn_benchmark.structures.image_list import FeatureMaps, ImageBatch, ImageList, sizes_of
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.devices import without_cudnn_attention
from maskrcnn_benchmark.utils.fast_path import has_fast_path
from maskrcnn_benchmark.utils.symbols import shapes_are_fixed

HUB_DETECTOR = "HubDetector"

_PRIOR = 0.01
_MASK_SIDE = 56
_BODY = re.compile(r"\.(backbone|conv_encoder)\.(model|backbone)\.")
_BLOCK = re.compile(r"\.layers?\.(\d+)\.")
_SCORES = re.compile(r"(class_embed(\.\d+)?|enc_score_head|class_labels_classifier)$")
_PREDICTION_FIELDS = {
    "enc_topk_logits": "encoder_logits",
    "enc_topk_bboxes": "encoder_boxes",
    "denoising": "denoising",
    "predicted_corners": "edges",
    "initial_reference_points": "references",
}


def _return_arguments(*arguments: object, **named: object) -> tuple[None, object, None]:
    """A stand-in for transformers' loss function, which returns its own arguments.

    They become the `loss_dict` of the network's output.
    """
    return None, (arguments, named), None


def _stage(name: str) -> int:
    """The stage of a convolutional body that holds the parameter `name`. The stem is 0.

    The name may follow timm's or transformers' naming.
    """
    found = re.search(r"\.(layer|stages[._])(\d)\.", name)
    if not found:
        return 0
    return int(found[2]) if found[1] == "layer" else int(found[2]) + 1


def _take_bands(network: nn.Module, bands: int) -> None:
    """Give each convolution that reads RGB a fresh, trainable weight for this many channels."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d) and module.in_channels == 3:
            module.in_channels = bands
            module.weight = nn.Parameter(
                torch.empty(len(module.weight), bands, *module.kernel_size)
            )
            module.reset_parameters()
        if getattr(module, "num_channels", None) == 3:  # Embeddings check their input by it.
            vars(module)["num_channels"] = bands


def _maps_in(output: object) -> list[Tensor]:
    """The maps [N, C, H, W] among an encoder's results, which may pair them with masks."""
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.dim() == 4]


def _float(value: Any) -> Any:
    """A half-precision tensor in float32, and any other value as it is."""
    is_half = isinstance(value, Tensor) and value.element_size() < 4
    return value.float() if is_half else value


@META_ARCHITECTURES.register(HUB_DETECTOR)
class HubDetector(QueryBased, DetectionNetwork):
    """A query-based detector of transformers.

    `network` is transformers' model, under its own names. Its class `c` is the label `c + 1`.
    """

    fast_path = True
    recipe = HubRecipe()
    features_field = QUERY_FEATURES

    @classmethod
    def describe(cls, cfg: Config) -> Outputs:
        model = cfg.MODEL
        has_mask_head = not model.HUB.CONFIG or segments(stored_description(cfg))
        return Outputs(
            "MODEL.HUB.NUM_CLASSES",
            masks=model.MASK_ON and has_mask_head,
            threshold_key="MODEL.HUB.SCORE_THRESH",
            nms_key="MODEL.HUB.MERGING_NMS",
            limit_key="MODEL.HUB.DETECTIONS_PER_IMG",
            candidates=0,
        )

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        options = cfg.MODEL.HUB
        description = stored_description(cfg)
        self.kind = KINDS[description["model_type"]]
        self.is_segmenter = segments(description)
        self.own_masks = self.outputs.masks
        """Whether the network's own mask head is on. An attached one does not count."""
        self.network = build_network(description, options.OPTIONS, options.NUM_CLASSES - 1)
        self.config = self.network.config
        self.releases = {"transformers": version("transformers")}
        """The releases of the libraries that name its layers. Checkpoints store them."""
        self.fixed_size = tuple(cfg.INPUT.FIXED_SIZE)
        self.pad_to = tuple(options.PAD_TO)
        self.padding = cfg.MODEL.ROI_HEADS.PADDING
        self.multiple = self.kind.multiple(self.config)
        self._check_sizes()
        if self.is_segmenter and self.own_masks:
            self.network.get_mask_logits = MethodType(factors, self.network)
        elif self.is_segmenter:
            for name, parameter in self.network.named_parameters():
                parameter.requires_grad &= name.startswith("model.")
        for name, parameter in self.named_parameters():
            if _BODY.search(name) and not self._transformer_blocks:
                parameter.requires_grad = _stage(name) >= cfg.MODEL.BACKBONE.FREEZE_CONV_BODY_AT
        if self.input_adapter.given.bands:
            _take_bands(self.network, self.input_adapter.given.bands)
        self.active.loss_function = _return_arguments
        fuse(self.network)
        bypass_caches(self.network)
        self.denoises = getattr(self.config, "num_denoising", 0) > 0
        if self.denoises:
            decoder = self.network.model.decoder
            decoder.forward = MethodType(decode_with_denoising, decoder)
        for name in self.class_layers():
            layer = self.get_submodule(name)
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.01)
                nn.init.constant_(layer.bias, math.log(_PRIOR / (1 - _PRIOR)))
                if name.endswith("classifier"):  # Its last row stands for no object.
                    nn.init.zeros_(layer.bias[-1])

    @property
    def active(self) -> Any:
        """The network without a mask head that is turned off."""
        return self.network.model if self.is_segmenter and not self.own_masks else self.network

    @property
    def _transformer_blocks(self) -> int:
        """The number of blocks in the body, if it is a ViT. A convolutional body has none."""
        return getattr(self.config.backbone_config, "num_hidden_layers", 0)

    def _check_sizes(self) -> None:
        """Raise InputError unless the network can take the configured input size."""
        key = "MODEL.HUB.PAD_TO" if self.pad_to else "INPUT.FIXED_SIZE"
        size = self.pad_to or self.fixed_size
        square = self.kind.is_square
        is_odd = len(size) not in (0, 2) or any(side % self.multiple for side in size)
        if is_odd or (square and len(set(size)) != 1):
            equal = "equal and " if square else ""
            raise InputError(
                f"{key} is {size}, but this {self.kind.title} model needs a width and a height "
                f"that are {equal}multiples of {self.multiple}."
            )

    def class_layers(self) -> ClassLayers:
        """The layers that score classes or embed them, and which row belongs to which class."""
        return {
            name: ClassRows(
                background_last=name.endswith(("classifier", "denoising_class_embed")),
                is_relative=name.endswith("classifier"),
            )
            for name, layer in self.named_modules(remove_duplicate=False)
            if _SCORES.search(name) and isinstance(layer, nn.Linear | nn.Embedding)
        }

    def depth_in_body(self, parameter_name: str) -> int | None:
        """A parameter's power of SOLVER.LAYER_DECAY, or None if it is outside the pretrained body.

        In a ViT, that is the number of blocks from it to the body's end.
        """
        if not _BODY.search(parameter_name):
            return None
        blocks = self._transformer_blocks
        if block := _BLOCK.search(parameter_name):
            return max(blocks - int(block[1]), 0)
        return blocks + 1 if blocks and "embeddings" in parameter_name else 0

    def has_fixed_shapes(self, device: torch.device) -> bool:
        """Whether the training step may be captured on `device`."""
        heads_are_fixed = self.attached is None or self.attached.has_fixed_shapes(device)
        is_padded = wants_padding(self.padding, device) and heads_are_fixed
        return is_padded and has_fast_path(self) and not self.graph_obstacle()

    def graph_obstacle(self) -> str:
        """Why this model's step cannot be captured, whatever its padding. Empty if it can."""
        if not (self.pad_to or self.fixed_size):
            return f"this {self.kind.title} model has no fixed input size, INPUT.FIXED_SIZE"
        if counts_its_matches(self.config) and comm.get_world_size() > 1:
            return f"the ranks share the number of {self.kind.title}'s matches during the pass"
        return ""

    def owns_hook(self, hook: Callable[..., object]) -> bool:
        """Whether `hook` is one of those by which transformers collects its layers' outputs."""
        return getattr(hook, "__module__", "").startswith("transformers.")

    def convolution_shapes(self, batch_shapes: float, device: torch.device) -> float:
        """How many input shapes a convolution meets in training on batches of this many shapes."""
        return 1 if self._has_one_size else batch_shapes

    @property
    def _has_one_size(self) -> bool:
        """Whether every batch is padded to the same height and width."""
        return bool(self.pad_to or (self.fixed_size and not self.kind.reads_padding))

    def has_unused_parameters(self) -> bool:
        """Always True: a step may leave some parameters without a gradient."""
        return True

    def most_objects(self) -> int | None:
        """The number of queries, each of which finds at most one object."""
        return self.config.num_queries

    def _inputs(self, images: ImageList) -> tuple[Tensor, Tensor | None, Tensor]:
        """The network's input, its padding mask, and the frames that its boxes are shares of.

        The frames are heights and widths [N, 2]. The mask is None if the network does not read one.
        """
        x = self.input_adapter(images)
        frames = sizes_of(images)
        mask = None
        height, width = self._frame(images, x)
        may_be_padded = self.pad_to or shapes_are_fixed() or not torch.compiler.is_exporting()
        if self.kind.reads_padding and may_be_padded:
            rows = torch.arange(height, device=x.device)[:, None] < frames[:, 0, None, None]
            mask = rows & (torch.arange(width, device=x.device) < frames[:, 1, None, None])
        if self.pad_to or not self.kind.reads_padding:
            sides = [torch.scalar_tensor(side, device=x.device) for side in (height, width)]
            frames = torch.stack(sides).expand(len(x), 2)
            x = F.pad(x, (0, width - x.shape[3], 0, height - x.shape[2]))
        return x, mask, frames

    @property
    def _encoder(self) -> nn.Module:
        """The part of the network that turns pixels into maps."""
        inner = self.network.model.model if self.is_segmenter else self.network.model
        return inner.conv_encoder if hasattr(inner, "conv_encoder") else inner.backbone

    def blank_maps(self) -> FeatureMaps:
        side = -(-128 // self.multiple) * self.multiple
        pixels = torch.zeros(1, self.input_adapter.given.channels, side, side)
        takes_mask = "pixel_mask" in inspect.signature(self._encoder.forward).parameters
        mask = [torch.ones(1, side, side)] if takes_mask else []
        return FeatureMaps(pixels, _maps_in(self._encoder(pixels, *mask)))

    @contextmanager
    def _recording_maps(self, images: ImageList) -> Iterator[None]:
        """A block in which this thread's pass leaves the encoder's maps with the `images`."""
        thread = threading.get_ident()

        def record(_: nn.Module, arguments: tuple[Tensor, ...], output: object) -> None:
            if threading.get_ident() == thread:
                images.seen = FeatureMaps(arguments[0], _maps_in(output))

        with (
            nullcontext() if self.attached is None else self._encoder.register_forward_hook(record)
        ):
            yield

    def _run(self, x: Tensor, mask: Tensor | None, **named: object) -> Any:
        """Call transformers' network. With `labels`, its output holds the inputs of the losses."""
        denoising_varies = "denoising" in named and not wants_padding(self.padding, x.device)
        lengths_vary = x.is_cuda and (denoising_varies or not self._has_one_size)
        try:
            with without_cudnn_attention() if lengths_vary else nullcontext():
                return self.active(x, mask, **named)
        except RuntimeError as error:
            if "out of range" not in str(error):
                raise
            raise InputError(
                f"Images of {x.shape[3]}x{x.shape[2]} are too small for {self.config.num_queries} "
                "queries. Raise INPUT.FIXED_SIZE."
            ) from error

    def _frame(self, images: ImageList, x: Tensor) -> tuple[int, int]:
        """The height and width of the network's input. Images that jitter shrank stay small."""
        if self.kind.reads_padding and not self.pad_to:
            return x.shape[2], x.shape[3]
        least = self.pad_to or (self.fixed_size if isinstance(images, ImageBatch) else ()) or (0, 0)
        height, width = (
            torch.sym_max((side + self.multiple - 1) // self.multiple * self.multiple, bound)
            for side, bound in zip(x.shape[2:], reversed(least), strict=True)
        )
        side = torch.sym_max(height, width)
        return (side, side) if self.kind.is_square else (height, width)

    def _truth(self, targets: Targets, frames: Tensor) -> Truth:
        """The objects as the losses take them, with boxes that are shares of the `frames`."""
        start = targets.boxes[..., :2]
        end = targets.boxes[..., 2:] + self.pixels.extent
        centred = torch.cat([(start + end) / 2, end - start], 2)
        shares = (centred / frames.flip(1).repeat(1, 2)[:, None]).to(self.network.dtype)
        valid = targets.valid
        mean_count = targets.mean_count
        if mean_count is None:
            mean_count = mean_over_ranks(targets.counts.sum().to(shares))
        return Truth(
            labels=(targets.labels - 1).clamp(min=0) * valid,
            boxes=torch.where(valid[..., None], shares, 0.5),
            counts=targets.counts,
            mean_count=mean_count.to(shares),
            unlabelled=targets.unlabelled(self.config.num_labels),
        )

    def losses(self, images: ImageList, targets: Targets) -> dict[str, Tensor]:
        """The losses of this kind of detector, by name, computed in float32."""
        x, mask, frames = self._inputs(images)
        is_padded = wants_padding(self.padding, x.device)
        truth = self._truth(targets, frames)
        # Given no objects, transformers makes no denoising queries of its own.
        given: dict[str, object] = {"labels": [{"class_labels": truth.labels[0, :0]}]}
        if self.training and self.denoises:
            embedding = self.network.model.denoising_class_embed
            denoising = Denoising(truth, embedding, self.config, is_padded)
            if denoising.length:
                given["denoising"] = denoising
        with self._recording_maps(images), WithoutWaiting() if is_padded else nullcontext():
            (logits, _, _, boxes, *rest), named = self._run(x, mask, **given).loss_dict
        fields = {
            field: _float(named[name])
            for name, field in _PREDICTION_FIELDS.items()
            if name in named
        }
        with torch.autocast(logits.device.type, enabled=False):
            if self.own_masks:
                masks, _, layer_logits, layer_boxes, layer_masks, *encoder, encoder_masks = rest
                further = [*layer_masks[:-1], encoder_masks] if self.config.auxiliary_loss else []
                layers = [masks, *further]
                fields["masks"] = MaskLosses(layers, targets, x.shape[2], self.config, is_padded)
                rest = [None, layer_logits, layer_boxes, *encoder]
            found = Predictions(*map(_float, (logits, boxes, *rest[1:])), **fields)
            return self.kind.criterion(found, truth, self.config)

    def detect(self, images: ImageList) -> list[BoxList]:
        """Each image's detections, which are its best queries. There is no NMS.

        They also have `query_features`, and may have `mask` and masks of the whole image,
        `mask_logits`.
        """
        x, mask, frames = self._inputs(images)
        with self._recording_maps(images):
            output = self._run(x, mask)
        logits = output.logits.float()
        sizes = sizes_of(images)
        count, classes = logits.shape[1:]
        limit = self.suppressor.limit if self.suppressor.limit > 0 else count
        if logits.shape[2] > (self.class_count or 0):  # One class a query, or none.
            scores, labels = logits.softmax(2)[..., :-1].max(2)
            scores, queries = scores.topk(min(limit, count))
            labels = take(labels, queries)
        else:
            scores, places = logits.sigmoid().flatten(1).topk(min(limit, count * classes))
            queries = places // classes
            labels = places % classes
        shares = corners(take(output.pred_boxes.float(), queries))
        extents = frames.flip(1).repeat(1, 2)[:, None]
        boxes = shares * extents - shares.new_tensor([0, 0, 1, 1]) * self.pixels.extent
        boxes = clip_boxes(boxes, sizes[:, None], self.pixels)
        fields = {"scores": scores, "labels": labels + 1, "queries": queries}
        fields[QUERY_FEATURES] = take(output.last_hidden_state.float(), queries)
        rois = BoxBatch(boxes, scores > self.min_score, fields, sizes, self.pixels).flatten()
        detections = rois.select(rois.valid, None)[0].boxlists()
        for image, found in enumerate(detections):
            queries = found.extra_fields.pop("queries")
            if self.own_masks:
                masks = output.pred_masks.logits(image, queries)
                found.add_field(
                    "mask", within_boxes(masks, found.bbox / extents[image], _MASK_SIDE)
                )
                if self.fixed_size and not self.pad_to:
                    found.add_field("mask_logits", masks)
        return detections
