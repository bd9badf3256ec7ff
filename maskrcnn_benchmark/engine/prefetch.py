"""Bring batches to the device: on a GPU, one step ahead and on a stream of their own."""

import copy
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import torch

from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.image_list import ImageBatch, ImageList
from maskrcnn_benchmark.structures.targets import Targets

BatchIterable = Iterable[Sequence[Any]]
"""Any source of batches, each (images, targets) or (images, targets, indices in the data set)."""
BatchTargets = Targets | Sequence[BoxList] | torch.Tensor
"""A batch's ground truth: padded tensors, a BoxList for each image, or a classifier's labels."""
DeviceBatch = tuple[ImageList, BatchTargets, Sequence[int] | None]
"""Images and targets on the device, and their indices in the data set if the loader gives them."""

_STEPS_AHEAD = 2


def _move(value: Any, device: torch.device) -> Any:
    """Move a value, or each item of a list, to the device. What has no `to` stays as it is."""
    if isinstance(value, list | tuple):
        return [_move(item, device) for item in value]
    if isinstance(value, torch.Tensor | ImageBatch | Targets):
        return value.to(device, non_blocking=device.type == "cuda")
    return value.to(device) if hasattr(value, "to") else value


def _upload_on_side_stream(
    images: ImageBatch, targets: Targets, device: torch.device, side: torch.cuda.Stream
) -> tuple[ImageBatch, Targets]:
    """Upload a batch while the step before still runs, and copy it into the main stream's memory.

    Freed memory is reused at once on the stream that allocated it, so the uploads must not get
    out. `record_stream` would allow that, but after a failed capture torch 2.11 and 2.12 never
    free a tensor that had it.
    """
    main = torch.cuda.current_stream(device)
    with torch.cuda.stream(side):
        images = _move(images, device)
        targets = _move(targets, device)
    main.wait_stream(side)
    copied_images = copy.copy(images)
    copied_targets = targets.map(torch.clone)
    copied_images.pixels = images.pixels.clone()
    copied_images.sizes = images.sizes.clone()
    side.wait_stream(main)  # The next upload reuses this one's memory.
    return copied_images, copied_targets


def on_device(batches: BatchIterable, device: torch.device) -> Generator[DeviceBatch, None, None]:
    """Yield each batch with its images and targets moved to the device."""
    side = torch.cuda.Stream(device) if device.type == "cuda" else None
    for images, targets, *rest in batches:
        indices = rest[0] if rest else None
        is_raw = isinstance(images, ImageBatch) and images.normalised is None
        if side is not None and is_raw and isinstance(targets, Targets):
            # No name holds the result, so its memory is free as soon as the caller drops it.
            yield *_upload_on_side_stream(images, targets, device, side), indices
        else:
            yield _move(images, device), _move(targets, device), indices


class HostThrottle:
    """Keeps the host at most two steps ahead of a GPU, which always leaves the GPU work to do.

    Batches then cannot pile up, and the host's clock measures the steps.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: deque[torch.cuda.Event] = deque()

    def step(self) -> None:
        """Mark the end of a step on the GPU, and wait until the step before it is done."""
        if self._device.type == "cuda":
            self._events.append(torch.cuda.current_stream(self._device).record_event())
            if len(self._events) >= _STEPS_AHEAD:
                self._events.popleft().synchronize()
