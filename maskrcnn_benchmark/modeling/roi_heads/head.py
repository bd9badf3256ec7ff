"""What the RoI heads share: a feature extractor, a predictor, and the choice to keep padding."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers.prepared import is_preparing
from maskrcnn_benchmark.modeling.assignment import wants_padding
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import Rois
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.fast_path import has_fast_path

_ROI_MULTIPLE = 64
"""A GPU predicts on a multiple of this many RoIs, since cuDNN plans anew for each number."""
_lowest_annotated = ContextVar("lowest_annotated", default=0.0)


@contextmanager
def annotating_from(score: float) -> Iterator[None]:
    """A block in which the masks and keypoints of detections below `score` mean nothing.

    The detections themselves stay, since limits and doubt are judged by all their scores.
    """
    token = _lowest_annotated.set(score)
    try:
        yield
    finally:
        _lowest_annotated.reset(token)


class RoiHead(nn.Module):
    """The base of heads that pool features for each RoI and predict from them.

    `padding` is MODEL.ROI_HEADS.PADDING: "keep", "drop", or "auto", which keeps it on CUDA.
    """

    def __init__(self, feature_extractor: nn.Module, predictor: nn.Module, padding: str) -> None:
        """Keep the parts, and note whether both have a fast path and no batch norm."""
        super().__init__()
        self.feature_extractor = feature_extractor
        self.predictor = predictor
        self.padding = padding
        # Padding must not reach batch statistics, or code that expects BoxLists.
        has_batch_norm = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in self.modules())
        self.has_fast_parts = (
            has_fast_path(feature_extractor) and has_fast_path(predictor) and not has_batch_norm
        )

    def keeps_padding(self, device: torch.device) -> bool:
        """Whether the head trains on padded RoIs on `device`, so that its shapes are fixed."""
        return wants_padding(self.padding, device) and self.has_fast_parts

    def extract(self, features: Sequence[Tensor], rois: Rois) -> Tensor:
        """Each RoI's features, from the backbone's maps. A user's extractor gets BoxLists."""
        if has_fast_path(self.feature_extractor):
            x = self.feature_extractor(features, rois)
            return x if has_fast_path(self.predictor) else x.contiguous()
        return self.feature_extractor([level.contiguous() for level in features], rois.boxlists())


class Host(NamedTuple):
    """What a head needs to know of the stage that gives it its RoIs."""

    padding: str
    """MODEL.ROI_HEADS.PADDING."""
    most_positives: int
    """The most RoIs of an image that show objects in training."""
    extractor: nn.Module | None = None
    """The box head's feature extractor, which the head may share."""


class InstanceHead(RoiHead):
    """A head that learns from the RoIs that show objects, and annotates detections."""

    dropped: Tensor
    """Positives that found no slot, since the counter was last cleared."""

    def __init__(self, extractor: nn.Module, predictor: nn.Module, host: Host, slots: int) -> None:
        """Build a head that trains on up to `slots` positives an image where padding is kept.

        The `extractor` may be the `host`'s, whose output is then reused in training.
        """
        super().__init__(extractor, predictor, host.padding)
        self.shared = extractor is host.extractor
        self.slots_per_image = slots
        self.register_buffer("dropped", torch.zeros((), dtype=torch.long), persistent=False)

    def losses(
        self,
        features: Sequence[Tensor],
        box_features: Tensor | None,
        samples: Rois,
        targets: Targets,
    ) -> dict[str, Tensor]:
        """The head's losses on the `samples`. `box_features` are a box head's, if there is one."""
        raise NotImplementedError

    def annotate_all(self, features: Sequence[Tensor], rois: Rois, found: list[BoxList]) -> None:
        """Add the head's field to each image's detections in `found`. `rois` are the same boxes."""
        raise NotImplementedError

    def annotate(self, features: Sequence[Tensor], rois: Rois, found: list[BoxList]) -> None:
        """`annotate_all`, with the work that `annotating_from` leaves, and padded for a GPU.

        A detection that is passed over gets the field of the last one before it that is not.
        """
        rows = self.rows_to_annotate(rois)
        if rows is None:
            return self.annotate_all(features, rois, found)
        wanted = rois.take(rows)
        parts = replace(wanted, fields={}).boxlists()
        self.annotate_all(features, wanted, parts)
        is_wanted = torch.zeros_like(rois.valid).index_fill(0, rows, True)
        numbers = is_wanted.cumsum(0).split([len(boxes) for boxes in found])
        for boxes, part, number in zip(found, parts, numbers, strict=True):
            for name, values in part.extra_fields.items():
                boxes.add_field(name, values[number - number[:1]])

    def rows_to_annotate(self, rois: Rois) -> Tensor | None:
        """The detections that need the head's work, with the last repeated to pad them for a GPU.

        None means all of them, as they are.
        """
        if not is_preparing() or len(rois.boxes) == 0:
            return None
        lowest = _lowest_annotated.get()
        is_padded = self.keeps_padding(rois.boxes.device)
        if not (lowest or is_padded):
            return None
        starts_image = rois.images.diff(prepend=rois.images[:1] - 1) > 0
        rows = (starts_image | (rois.fields["scores"].float() >= lowest)).nonzero()[:, 0]
        if is_padded:
            rows = torch.cat([rows, rows[-1:].expand(-len(rows) % _ROI_MULTIPLE)])
        return rows

    def select(self, samples: Rois, selected: Tensor) -> tuple[Rois, Tensor]:
        """The `samples` where `selected` is true, and the rows that they had.

        Where padding is kept, their number is fixed, and any beyond it are counted in `dropped`.
        """
        padded = self.keeps_padding(selected.device)
        slots = self.slots_per_image * len(samples.sizes) if padded else None
        if slots is not None and slots < len(selected):
            self.dropped.add_((selected.sum() - slots).clamp(min=0))
        return samples.select(selected, slots)

    def extract_selected(
        self,
        features: Sequence[Tensor],
        box_features: Tensor | None,
        samples: Rois,
        selected: Tensor,
    ) -> tuple[Tensor, Rois]:
        """The features [R, C, H, W] and the RoIs of the `samples` where `selected` is true."""
        rois, rows = self.select(samples, selected)
        if self.shared and box_features is not None:
            x = box_features.index_select(0, rows)
        else:
            x = self.extract(features, rois)
        return self._require_maps(x), rois

    def extract(self, features: Sequence[Tensor], rois: Rois) -> Tensor:
        """Each RoI's feature maps [R, C, H, W], from the backbone's maps."""
        return self._require_maps(super().extract(features, rois))

    def _require_maps(self, x: Tensor) -> Tensor:
        """Return `x`, or raise InputError if a shared extractor gave vectors in place of maps."""
        if self.shared and x.dim() != 4 and has_fast_path(self.predictor):
            raise InputError(
                "The box head's feature extractor gives vectors, but masks and keypoints need "
                "maps. Set SHARE_BOX_FEATURE_EXTRACTOR of their head to False."
            )
        return x


def check_resolution(section: str, given: int, logits: Tensor) -> None:
    """Raise InputError unless `logits` have the side `given` in MODEL.`section`.RESOLUTION."""
    if logits.shape[-2:] != (given, given):
        side = logits.shape[-1]
        raise InputError(
            f"MODEL.{section}.RESOLUTION is {given}, but the head predicts {side}x{side}. "
            f"Set it to {side}, or change POOLER_RESOLUTION."
        )


def fresh_heads(model: nn.Module, fresh: Collection[str]) -> list[InstanceHead]:
    """The model's heads whose predictors have some of the `fresh` tensors, and so give noise."""
    return [
        module
        for name, module in model.named_modules()
        if isinstance(module, InstanceHead)
        and any(key.startswith(f"{name}.predictor.") for key in fresh)
    ]


def take_dropped(model: nn.Module) -> int:
    """Read and reset the count of positives that found no slot in the model's heads."""
    heads = [module for module in model.modules() if isinstance(module, InstanceHead)]
    total = sum(int(head.dropped) for head in heads)
    for head in heads:
        head.dropped.zero_()
    return total


class ExtraHead(nn.Module):
    """The base of a user's RoI head, which learns from the box head's samples.

    In its methods, `features` are the backbone's maps, and each list has one BoxList for each
    image.
    """

    def losses(
        self, features: Sequence[Tensor], samples: list[BoxList], targets: Sequence[BoxList]
    ) -> dict[str, Tensor]:
        """The head's losses, by name.

        `samples` are the box head's, with `labels` (0 is background) and `matched_idxs`.
        """
        raise NotImplementedError

    def annotate(self, features: Sequence[Tensor], detections: list[BoxList]) -> None:
        """Add fields to the detections."""
