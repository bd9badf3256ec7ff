"""A batch's proposals as padded tensors, and the flat RoIs that heads pool.

Shapes: N images, P slots an image, R RoIs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import overload

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from maskrcnn_benchmark.structures.bounding_box import BoxList, Pixels, boxlist_type
from maskrcnn_benchmark.utils.symbols import greater, lesser, shapes_are_fixed


def take(values: Tensor, slots: Tensor) -> Tensor:
    """`values[n, slots[n, q]]` for `values` [N, P, ...] and `slots` [N, Q]."""
    index = slots.reshape(slots.shape + (1,) * (values.dim() - 2))
    return values.gather(1, index.expand(slots.shape + values.shape[2:]))


def clip_boxes(boxes: Tensor, sizes: Tensor, pixels: Pixels) -> Tensor:
    """Clip `boxes` [..., 4] to images of heights and widths `sizes` [..., 2]."""
    last = sizes.flip(-1) - pixels.extent
    return torch.minimum(boxes.clamp(min=0), torch.cat([last, last], dim=-1))


def box_sides(boxes: Tensor, pixels: Pixels) -> Tensor:
    """The widths and heights [..., 2] of `boxes` [..., 4]."""
    return boxes[..., 2:] - boxes[..., :2] + pixels.extent


def box_iou(first: Tensor, second: Tensor, pixels: Pixels) -> Tensor:
    """The IoU [...] of boxes [..., 4] whose shapes broadcast. Two empty boxes have 0."""
    start = torch.maximum(first[..., :2], second[..., :2])
    end = torch.minimum(first[..., 2:], second[..., 2:])
    shared = (end - start + pixels.extent).clamp(min=0).prod(-1)
    union = box_sides(first, pixels).prod(-1) + box_sides(second, pixels).prod(-1) - shared
    return shared / torch.where(union > 0, union, 1.0)


@dataclass(eq=False)
class BoxBatch(Sequence[BoxList]):
    """Each image's boxes, padded to P slots. `valid` says which slots hold one.

    To a script, it is a sequence of BoxLists that hold the valid slots.
    """

    boxes: Tensor  # [N, P, 4]
    valid: Tensor  # [N, P]
    fields: dict[str, Tensor]  # each [N, P, ...]
    sizes: Tensor  # [N, 2] height, width
    pixels: Pixels

    @staticmethod
    def of(boxlists: Sequence[BoxList]) -> "BoxBatch":
        """Pack the boxes of BoxLists, without their fields. A `BoxBatch` passes through."""
        if isinstance(boxlists, BoxBatch):
            return boxlists
        boxes = [boxlist.convert("xyxy").bbox for boxlist in boxlists]
        valid = [torch.ones_like(image[:, 0], dtype=torch.bool) for image in boxes]
        sizes = torch.tensor([[b.size[1], b.size[0]] for b in boxlists]).to(boxes[0])
        return BoxBatch(
            boxes=pad_sequence(boxes, batch_first=True),
            valid=pad_sequence(valid, batch_first=True),
            fields={},
            sizes=sizes,
            pixels=boxlists[0].pixels,
        )

    def take(self, slots: Tensor) -> "BoxBatch":
        """The boxes and fields at each image's `slots` [N, Q]."""
        fields = {name: take(values, slots) for name, values in self.fields.items()}
        boxes = take(self.boxes, slots)
        valid = take(self.valid, slots)
        return BoxBatch(boxes, valid, fields, self.sizes, self.pixels)

    def best(self, field: str, count: int) -> "BoxBatch":
        """Each image's `count` valid slots that are highest in `field`, best first."""
        keys = self.fields[field].masked_fill(~self.valid, -torch.inf)
        return self.take(keys.topk(lesser(count, keys.shape[1])).indices)

    def flatten(self) -> "Rois":
        """All slots of all images as one list of RoIs, padding included."""
        count, slots = self.valid.shape
        position = torch.arange(count * slots, device=self.valid.device)
        per_image = greater(slots, 1)
        images = position // per_image
        ranks = position % per_image
        fields = {name: values.flatten(0, 1) for name, values in self.fields.items()}
        boxes = self.boxes.flatten(0, 1)
        valid = self.valid.flatten()
        return Rois(boxes, valid, images, ranks, fields, self.sizes, self.pixels)

    def __len__(self) -> int:
        """The number of images."""
        return len(self.valid)

    @overload
    def __getitem__(self, item: int) -> BoxList: ...

    @overload
    def __getitem__(self, item: slice) -> list[BoxList]: ...

    def __getitem__(self, item: int | slice) -> BoxList | list[BoxList]:
        """The valid boxes of one image as a `BoxList`, or a list of those for a slice."""
        if isinstance(item, slice):
            return list(self)[item]
        height, width = self.sizes[item].long().tolist()
        slots = self.valid[item].nonzero()[:, 0]
        boxlist = boxlist_type(self.pixels)(self.boxes[item, slots], (width, height))
        boxlist.extra_fields = {name: values[item, slots] for name, values in self.fields.items()}
        return boxlist


@dataclass(eq=False)
class Rois:
    """The RoIs of all images in one list. Invalid ones pool to zero and count in no loss."""

    boxes: Tensor  # [R, 4]
    valid: Tensor  # [R]
    images: Tensor  # [R] the index of the RoI's image
    ranks: Tensor  # [R] the RoI's place within its image
    fields: dict[str, Tensor]  # each [R, ...]
    sizes: Tensor  # [N, 2] height, width
    pixels: Pixels

    @staticmethod
    def of(boxlists: "Rois | Sequence[BoxList]") -> "Rois":
        """The boxes of BoxLists as RoIs, without fields or padding. A `Rois` passes through."""
        if isinstance(boxlists, Rois):
            return boxlists
        rois = BoxBatch.of(boxlists).flatten()
        return rois.select(rois.valid, None)[0]

    def select(self, wanted: Tensor, slots: int | None) -> tuple["Rois", Tensor]:
        """The `wanted` RoIs, and the rows that they had.

        With `slots`, there are that many whatever the data: too few are padded, and of too many
        each image loses its last. None drops all padding, the one step whose shape varies.
        Within `fixing_shapes`, None keeps every row.
        """
        if slots is None and shapes_are_fixed():
            rows = torch.arange(len(wanted), device=wanted.device)
        elif slots is None:
            rows = wanted.nonzero()[:, 0]
        else:
            rows = torch.where(wanted, self.ranks, len(wanted)).argsort(stable=True)[:slots]
        return replace(self, valid=wanted).take(rows), rows

    def take(self, rows: Tensor) -> "Rois":
        """The RoIs at the indices `rows`, with their fields."""
        return Rois(
            boxes=self.boxes[rows],
            valid=self.valid[rows],
            images=self.images[rows],
            ranks=self.ranks[rows],
            fields={name: values[rows] for name, values in self.fields.items()},
            sizes=self.sizes,
            pixels=self.pixels,
        )

    def by_image(self, *columns: Tensor) -> list[tuple[Tensor, ...]]:
        """Each image's rows of the `columns` [R, ...]. The RoIs must be in the images' order."""
        if len(self.sizes) == 1:
            return [columns]
        counts = torch.bincount(self.images, minlength=len(self.sizes)).tolist()
        return list(zip(*(column.split(counts) for column in columns), strict=True))

    def boxlists(self) -> list[BoxList]:
        """The RoIs and their fields as one BoxList for each image.

        The RoIs must be in the images' order, and without padding unless shapes are fixed.
        """
        columns = dict(self.fields)
        if shapes_are_fixed():
            for name in sorted(columns.keys() & {"scores", "labels"}):
                columns[name] = columns[name].masked_fill(~self.valid, 0)
        parts = self.by_image(self.boxes, *columns.values())
        boxlists = []
        for (boxes, *fields), (height, width) in zip(parts, self.sizes.long().tolist()):
            boxlist = boxlist_type(self.pixels)(boxes, (width, height))
            boxlist.extra_fields = dict(zip(self.fields, fields, strict=True))
            boxlists.append(boxlist)
        return boxlists
