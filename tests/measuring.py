"""Masks, images and GeoTIFF tags for which other libraries' measurements are recorded."""

import numpy as np

SIZE = (96, 64)
_Y, _X = np.mgrid[: SIZE[1], : SIZE[0]]


def ellipse(x, y, long, short, degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    along, across = (_X - x) * cos + (_Y - y) * sin, (_Y - y) * cos - (_X - x) * sin
    return (along / long) ** 2 + (across / short) ** 2 <= 1


MASKS = np.stack(
    [
        ellipse(20.3, 18.6, 15, 6, 30),
        ellipse(66, 20, 17, 11, -70) & ~ellipse(68, 18, 5, 4, 0),
        ellipse(2, 58, 9, 12, 10) | ellipse(24, 50, 4, 3, 0),
        (_X - _Y == 2) & (_X > 40) & (_X < 58),
    ]
)
"""A tilted ellipse, a ring, two parts of which the image's corner cuts one, and a diagonal."""
BANDS = np.dstack([(_X * 311 + _Y**2 * 7 + 5000 * n) % 60_000 for n in range(5)]).astype("u2")


def geo_tags(transform, keys):
    """tifffile's `extratags` for a matrix of 16 numbers, or a pair of a scale and a tie point."""
    directory = [1, 1, 0, len(keys), *(n for key in keys for n in (key, 0, 1, keys[key]))]
    numbers = {34264: transform} if len(transform) == 16 else dict(zip((33550, 33922), transform))
    tags = [(code, "d", len(values), values) for code, values in numbers.items()]
    return [*tags, (34735, "H", len(directory), directory)]


_UTM = {1024: 1, 1025: 1, 3072: 32633, 3076: 9001}
_NORTH_UP = (0.5, 0.25, 0), (4, 8, 0, 500_000, 4_100_000, 0)
_TURNED = (0.4, 0.3, 0, 500_000, 0.3, -0.4, 0, 4_100_000, *[0] * 7, 1)
MAPS = {
    "utm": geo_tags(_NORTH_UP, _UTM),
    "points": geo_tags(_NORTH_UP, _UTM | {1025: 2}),
    "turned": geo_tags(_TURNED, _UTM | {1025: 2}),
    "feet": geo_tags(_NORTH_UP, _UTM | {3072: 2263, 3076: 9003}),
    "web": geo_tags(_NORTH_UP, _UTM | {3072: 3857}),
    "degrees": geo_tags(((1e-5, 1e-5, 0), (0, 0, 0, 13.4, 52.5, 0)), {1024: 2, 2048: 4326}),
}
