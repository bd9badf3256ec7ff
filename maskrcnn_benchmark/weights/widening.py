"""Fit RGB weights to a model of more channels, by widening their first convolution."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.roi_heads.mask_head.refiner import MaskRefiner
from maskrcnn_benchmark.structures.image_list import InputFormat
from maskrcnn_benchmark.weights.storage import Checkpoint


def band_shares(cfg: Config, checkpoint: Checkpoint) -> list[float]:
    """INPUT.CHANNEL_SHARES in the order of the weights' input. Empty for a model without bands."""
    bands = InputFormat.of(cfg.INPUT).bands
    if not bands:
        return []
    shares = list(cfg.INPUT.CHANNEL_SHARES) or [1.0] * bands
    if len(shares) != bands:
        raise InputError(
            f"INPUT.CHANNEL_SHARES has {len(shares)} values. Give one for each of the {bands} "
            "INPUT.CHANNELS, or none."
        )
    if checkpoint.get("conventions", {}).get("INPUT.TO_BGR255", cfg.INPUT.TO_BGR255):
        shares[:3] = reversed(shares[:3])
    return shares


def widened(saved: Tensor, wanted: Tensor, shares: Sequence[float]) -> Tensor:
    """Widen a saved convolution of RGB to the channels of `wanted`. Any other tensor is returned.

    The channels divide the filters' response to grey by their `shares`, so an image whose channels
    are all alike gives what its grey picture gave. The first three also keep some of the response
    to colour. Without shares, the further channels start without effect.
    """
    if wanted.dim() != 4 or wanted.shape[1] <= 3 or saved.shape != wanted[:, :3].shape:
        return saved
    if len(shares) != wanted.shape[1]:
        return torch.cat([saved, saved.new_zeros(wanted[:, 3:].shape)], dim=1)
    parts = saved.new_tensor(shares) / sum(shares)
    grey = saved.sum(1, keepdim=True)
    weight = grey * parts[:, None, None]
    weight[:, :3] += parts[:3].min() * (3 * saved - grey)
    return weight


def unfit_refiners(model: nn.Module, state: Mapping[str, Tensor]) -> set[str]:
    """The keys of the model's mask refiners that the saved `state` has for other channels.

    Such a refiner starts fresh, since it reads the pixels in more layers than the first.
    """
    keys: set[str] = set()
    for name, module in model.named_modules():
        saved = state.get(f"{name}.stem.weight") if isinstance(module, MaskRefiner) else None
        if saved is not None and saved.shape != module.get_parameter("stem.weight").shape:
            keys.update(module.state_dict(prefix=f"{name}."))
    return keys
