"""Choose which of a page's channels a model sees. None is dropped unless the user chose so."""

from collections.abc import Sequence

import numpy as np

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.media.page import EVERYTHING, MOST_ARRAY_CHANNELS, Layout, Page
from maskrcnn_benchmark.errors import InputError

Channels = tuple[int, ...]
"""INPUT.CHANNELS: the numbers of some channels, from 1. Empty is the picture's colours."""

_OPAQUE = (1, 255, 2**16 - 1)
_SAMPLED_PIXELS = 2**22


def channels_of(cfg: Config) -> Channels:
    """The config's INPUT.CHANNELS. More than a model can take are refused."""
    channels = tuple(cfg.INPUT.CHANNELS)
    if len(channels) > MOST_ARRAY_CHANNELS:
        raise InputError(
            f"INPUT.CHANNELS names {len(channels)} channels. Choose at most {MOST_ARRAY_CHANNELS}."
        )
    return channels


def raster_channels(channels: Sequence[int]) -> int:
    """How many channels an image has once these are read. Up to three become RGB."""
    return max(len(channels), 3)


def shown_channels_of(cfg: Config) -> tuple[int, ...]:
    """The indices, among the channels that the model sees, of those that pictures show."""
    channels = channels_of(cfg) or (1, 2, 3)
    shown = tuple(cfg.INPUT.SHOWN_CHANNELS)
    if len(shown) > 3 or not set(shown) <= set(channels):
        raise InputError(
            f"INPUT.SHOWN_CHANNELS is {shown}. Choose one to three of the channels that the model "
            f"sees, which are {channels}."
        )
    return tuple(map(channels.index, shown))


def count_bands(page: Page) -> int:
    """How many bands a page has, without any transparency. A grey or RGB picture has none."""
    if page.layout == Layout.COLOURS or has_plain_alpha(page):
        return 0
    if page.calls_last_alpha and _looks_like_alpha(page):
        return page.channels - 1
    return page.channels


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
    example = tuple(range(1, min(page.channels, 4) + 1))
    raise InputError(
        f"The image {page.name} has {page.channels} channels that are not just a picture's "
        "colours. Choose those that the model takes with INPUT.CHANNELS, counting from 1, such as "
        f'INPUT.CHANNELS "({page.channels},)" or "{example}". A new detector takes up to '
        f"{MOST_ARRAY_CHANNELS}, and a trained one as many as it learned from."
    )


def has_plain_alpha(page: Page) -> bool:
    """Whether the page is a grey or RGB picture, followed by its transparency."""
    if page.layout == Layout.WITH_ALPHA_OR_BAND:
        return _looks_like_alpha(page)
    return page.layout == Layout.WITH_ALPHA


def _looks_like_alpha(page: Page) -> bool:
    """Whether the last channel is constant, or mostly opaque where it is not zero."""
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
