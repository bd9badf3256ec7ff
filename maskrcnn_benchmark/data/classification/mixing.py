"""Augmentation of a whole batch where it lies. Shapes: N images, H by W pixels, K classes."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def shift_and_flip(
    pixels: Tensor, padding: int, flip_chances: tuple[float, float], rng: np.random.Generator
) -> Tensor:
    """Reflect `padding` pixels at the edges of [N, H, W, 3], crop back and flip, in one gather."""
    count, height, width, channels = pixels.shape
    places = []
    for side, chance in zip((width, height), flip_chances, strict=True):
        padded = np.pad(np.arange(side), padding, "reflect")
        shown = padded[rng.integers(2 * padding + 1, size=(count, 1)) + np.arange(side)]
        shown = np.where(rng.random((count, 1)) < chance, shown[:, ::-1], shown)
        places.append(torch.from_numpy(shown).to(pixels.device, non_blocking=True))
    columns, rows = places
    rows = rows + height * torch.arange(count, device=pixels.device)[:, None]
    flat = (rows[:, :, None] * width + columns[:, None]).flatten()
    return pixels.reshape(-1, channels).index_select(0, flat).view_as(pixels)


def cutmix(
    pixels: Tensor, labels: Tensor, side: int, classes: int, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Each image takes a square from the one before it. Gives the classes' shares, [N, K]."""
    count, height, width, _ = pixels.shape
    inside = []
    for length in (height, width):
        offsets = np.arange(length) - rng.integers(length - side + 1, size=(count, 1))
        covered = torch.from_numpy((offsets >= 0) & (offsets < side))
        inside.append(covered.to(pixels.device, non_blocking=True))
    square = inside[0][:, :, None, None] & inside[1][:, None, :, None]
    own = F.one_hot(labels, classes).float()
    shares = own.lerp(own.roll(1, 0), side * side / (height * width))
    return torch.where(square, pixels.roll(1, 0), pixels), shares
