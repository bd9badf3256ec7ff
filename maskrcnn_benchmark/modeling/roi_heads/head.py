"""What the RoI heads share: a feature extractor, a predictor, and the choice to keep padding."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.assignment import wants_padding
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import Rois
from maskrcnn_benchmark.utils.fast_path import has_fast_path


class RoiHead(nn.Module):
    def __init__(self, feature_extractor: nn.Module, predictor: nn.Module, padding: str) -> None:
        """`padding` is "keep", "drop", or "auto", which keeps it on CUDA."""
        super().__init__()
        self.feature_extractor, self.predictor, self.padding = feature_extractor, predictor, padding
        # Padding must not reach batch statistics, or code that expects BoxLists.
        live_norm = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in self.modules())
        self.standard = (
            has_fast_path(feature_extractor) and has_fast_path(predictor) and not live_norm
        )

    def keeps_padding(self, device: torch.device) -> bool:
        return wants_padding(self.padding, device) and self.standard

    def extract(self, features: Sequence[Tensor], rois: Rois) -> Tensor:
        if has_fast_path(self.feature_extractor):
            x = self.feature_extractor(features, rois)
            return x if has_fast_path(self.predictor) else x.contiguous()
        return self.feature_extractor([level.contiguous() for level in features], rois.boxlists())


class InstanceHead(RoiHead):
    """A head that learns from the box head's positives, and annotates its detections."""

    dropped: Tensor
    """Positives that found no slot, since the counter was last cleared."""

    def __init__(
        self, extractor: nn.Module, predictor: nn.Module, box: RoiHead, slots: int
    ) -> None:
        """An `extractor` may be the `box` head's, whose output is then reused in training."""
        super().__init__(extractor, predictor, box.padding)
        self.shared, self.slots_per_image = extractor is box.feature_extractor, slots
        self.register_buffer("dropped", torch.zeros((), dtype=torch.long), persistent=False)

    def extract_wanted(
        self, features: Sequence[Tensor], box_features: Tensor, samples: Rois, wanted: Tensor
    ) -> tuple[Tensor, Rois]:
        padded = self.keeps_padding(wanted.device)
        slots = self.slots_per_image * len(samples.sizes) if padded else None
        rois, rows = samples.select(wanted, slots)
        if slots is not None and slots < len(wanted):
            self.dropped.add_((wanted.sum() - slots).clamp(min=0))
        x = box_features.index_select(0, rows) if self.shared else self.extract(features, rois)
        return self._maps(x), rois

    def extract(self, features: Sequence[Tensor], rois: Rois) -> Tensor:
        return self._maps(super().extract(features, rois))

    def _maps(self, x: Tensor) -> Tensor:
        if self.shared and x.dim() != 4 and has_fast_path(self.predictor):
            raise InputError(
                "The box head's feature extractor gives vectors, but masks and keypoints need "
                "maps. Set SHARE_BOX_FEATURE_EXTRACTOR of their head to False."
            )
        return x


def check_resolution(section: str, given: int, logits: Tensor) -> None:
    if logits.shape[-2:] != (given, given):
        side = logits.shape[-1]
        raise InputError(
            f"MODEL.{section}.RESOLUTION is {given}, but the head predicts {side}x{side}. "
            f"Set it to {side}, or change POOLER_RESOLUTION."
        )


def take_dropped(model: nn.Module) -> int:
    """The positives that found no slot in any of the model's heads, since this was last asked."""
    heads = [module for module in model.modules() if isinstance(module, InstanceHead)]
    total = sum(int(head.dropped) for head in heads)
    for head in heads:
        head.dropped.zero_()
    return total


class ExtraHead(nn.Module):
    """`features` are the backbone's maps. Each list has one BoxList for each image."""

    def losses(
        self, features: Sequence[Tensor], samples: list[BoxList], targets: Sequence[BoxList]
    ) -> dict[str, Tensor]:
        """`samples` are the box head's, with `labels` (0 is background) and `matched_idxs`."""
        raise NotImplementedError

    def annotate(self, features: Sequence[Tensor], detections: list[BoxList]) -> None:
        """Add fields to the detections."""
