"""The base of users' own RoI heads."""

from collections.abc import Sequence

from torch import Tensor, nn

from maskrcnn_benchmark.structures.bounding_box import BoxList


class ExtraHead(nn.Module):
    """`features` are the backbone's maps. Each list has one BoxList for each image."""

    def losses(
        self, features: Sequence[Tensor], samples: list[BoxList], targets: Sequence[BoxList]
    ) -> dict[str, Tensor]:
        """`samples` are the box head's, with `labels` (0 is background) and `matched_idxs`."""
        raise NotImplementedError

    def annotate(self, features: Sequence[Tensor], detections: list[BoxList]) -> None:
        """Add fields to the detections."""
