"""Choose which of a page's channels a model sees. None is dropped unless the user chose so."""

import numpy as np

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.media.page import EVERYTHING, Layout, Page
from maskrcnn_benchmark.errors import InputError

Channels = tuple[int, ...]
"""INPUT.CHANNELS: the numbers of one to three channels, from 1. Empty is the picture's colours."""

_OPAQUE = (1, 255, 2**16 - 1)
_SAMPLED_PIXELS = 2**22


def channels_of(cfg: Config) -> Channels:
    """The config's INPUT.CHANNELS. More than three are refused."""
    channels = tuple(cfg.INPUT.CHANNELS)
    if len(channels) > 3:
        raise InputError(
            f'INPUT.CHANNELS is {channels}. Choose one to three, such as "{channels[:3]}".'
        )
    return channels


def choose_channels(page: Page, wanted: Channels) -> list[int]:
    """The indices, from 0, of the page's channels to read: those `wanted`, or else its colours.

    A page whose channels are not just colours and transparency is refused unless some are `wanted`.
    """
    if wanted:
        if max(wanted) > page.channels:
            raise InputError(
                f"The image {page.name} has {page.channels} channel(s), but INPUT.CHANNELS is "
                f"{tuple(wanted)}. Give images like those that the model learned from, or change "
                "that key."
            )
        return [number - 1 for number in wanted]
    if page.layout == Layout.COLOURS:
        return list(range(page.channels))
    if has_plain_alpha(page):
        return list(range(page.channels - 1))
    example = tuple(range(1, min(page.channels, 3) + 1))
    raise InputError(
        f"The image {page.name} has {page.channels} channels that are not just a picture's "
        "colours. Choose one to three for the model with INPUT.CHANNELS, counting from 1, such as "
        f'INPUT.CHANNELS "({page.channels},)" or "{example}".'
    )


def has_plain_alpha(page: Page) -> bool:
    """Whether the last channel is transparency: constant, or mostly opaque where it is not zero."""
    if page.layout != Layout.WITH_ALPHA_OR_BAND:
        return page.layout == Layout.WITH_ALPHA
    width, height = page.size
    window = EVERYTHING
    if page.is_windowed and width * height > _SAMPLED_PIXELS:
        reach = _SAMPLED_PIXELS // width // 2
        window = slice(height // 2 - reach, height // 2 + reach), slice(None)
    alpha = np.nan_to_num(page.read([page.channels - 1], window))
    most = alpha.max()
    if most == alpha.min():
        return True
    is_mostly_full = 2 * np.count_nonzero(alpha == most) > np.count_nonzero(alpha)
    return most in _OPAQUE and bool(is_mostly_full)
