"""Label Studio's brush masks: runs over the image's RGBA values, row by row, packed into bits.

The header holds the number of values (32 bits), the width of a value (5) and four widths of a
run's length (4 each). A run holds whether it repeats one value (1), which width its length has (2),
its length, and its value or values. Widths and lengths are stored less one.
"""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.rle import Window, lengths_of

_CHANNELS = 4
_LENGTH_WIDTHS = (3, 4, 8, 16)
_LONGEST = 2 ** _LENGTH_WIDTHS[-1]


def decode(data: Sequence[int], size: tuple[int, int]) -> NDArray[np.bool_]:
    """The pixels that are not transparent, [H, W]. A fault raises ValueError."""
    bits = f"{int.from_bytes(bytes(data), 'big'):0{8 * len(data)}b}"
    position = 0

    def take(width: int) -> int:
        nonlocal position
        position += width
        if position > len(bits):
            raise ValueError("its rle is cut short")
        return int(bits[position - width : position], 2)

    count = take(32)
    if count != size[0] * size[1] * _CHANNELS:
        raise ValueError(f"its rle is not that of a {size[0]}x{size[1]} image")
    value_width = take(5) + 1
    length_widths = [take(4) + 1 for _ in range(4)]
    values = bytearray()
    while len(values) < count:
        repeats, length = take(1), take(length_widths[take(2)]) + 1
        if repeats:
            values += bytes([take(value_width) > 0]) * length
        else:
            values += bytes(take(value_width) > 0 for _ in range(length))
    return np.frombuffer(values, bool, count).reshape(size[1], size[0], _CHANNELS)[..., -1]


def encode(window: Window, size: tuple[int, int]) -> list[int]:
    """The bytes of a mask in an image of `size` (width, height)."""
    lengths = lengths_of(Window(window.mask.T, window.y0, window.x0), size[::-1]) * _CHANNELS
    fields = [f"{lengths.sum():032b}{8 - 1:05b}", *(f"{w - 1:04b}" for w in _LENGTH_WIDTHS)]
    for is_inside, length in zip(cycle((False, True)), lengths.tolist()):
        for left in range(length, 0, -_LONGEST):
            stored = min(left, _LONGEST) - 1
            choice = next(n for n, width in enumerate(_LENGTH_WIDTHS) if stored < 2**width)
            fields.append(f"1{choice:02b}{stored:0{_LENGTH_WIDTHS[choice]}b}{255 * is_inside:08b}")
    packed: list[int] = np.packbits(np.frombuffer("".join(fields).encode(), np.uint8) & 1).tolist()
    return packed
