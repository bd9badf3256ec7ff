"""Bring batches to the device: on a GPU, one step ahead and on a stream of their own."""

import copy
from collections import deque
from collections.abc import Generator, Iterable
from typing import Any

import torch

from maskrcnn_benchmark.structures.image_list import ImageBatch
from maskrcnn_benchmark.structures.targets import Targets

_STEPS_AHEAD = 2


def _move(value: Any, device: torch.device) -> Any:
    if isinstance(value, list | tuple):
        return [_move(item, device) for item in value]
    if isinstance(value, torch.Tensor | ImageBatch | Targets):
        return value.to(device, non_blocking=device.type == "cuda")
    return value.to(device) if hasattr(value, "to") else value


def _staged(
    images: ImageBatch, targets: Targets, device: torch.device, side: torch.cuda.Stream
) -> tuple[ImageBatch, Targets]:
    """Upload on `side`, which overlaps the step before, and copy into the main stream's memory.

    Freed memory is reused at once on the stream that allocated it, so the uploads must not get
    out. `record_stream` would allow that, but after a failed capture torch 2.11 and 2.12 never
    free a tensor that had it.
    """
    main = torch.cuda.current_stream(device)
    with torch.cuda.stream(side):
        images, targets = _move(images, device), _move(targets, device)
    main.wait_stream(side)
    own_images, own_targets = copy.copy(images), targets.map(torch.clone)
    own_images.pixels, own_images.sizes = images.pixels.clone(), images.sizes.clone()
    side.wait_stream(main)  # The next upload reuses this one's memory.
    return own_images, own_targets


def on_device(batches: Iterable[Any], device: torch.device) -> Generator[Any, None, None]:
    """Yield (images, targets, indices). A loader that gives no indices gets None."""
    side = torch.cuda.Stream(device) if device.type == "cuda" else None
    for images, targets, *rest in batches:
        indices = rest[0] if rest else None
        is_raw = isinstance(images, ImageBatch) and images.normalised is None
        if side is not None and is_raw and isinstance(targets, Targets):
            yield *_staged(images, targets, device, side), indices
        else:
            yield _move(images, device), _move(targets, device), indices


class Pace:
    """Keeps the host at most two steps ahead of a GPU, which always leaves the GPU work to do.

    Batches then cannot pile up, and the host's clock measures the steps.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: deque[Any] = deque()

    def step(self) -> None:
        if self._device.type == "cuda":
            self._events.append(torch.cuda.current_stream(self._device).record_event())
            if len(self._events) >= _STEPS_AHEAD:
                self._events.popleft().synchronize()
