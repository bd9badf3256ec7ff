"""Label Studio's brush masks: runs over the image's RGBA values, row by row, packed into bits.

The header holds the number of values (32 bits), the width of a value (5) and four widths of a
run's length (4 each). A run holds whether it repeats one value (1), which width its length has (2),
its length, and its value or values. Widths and lengths are stored less one.
"""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.checks.limits import MAX_PIXELS
from maskrcnn_benchmark.data.rle import Window, bounding_box, lengths_of, window_of

_CHANNELS = 4
_LENGTH_WIDTHS = (3, 4, 8, 16)
_LONGEST = 2 ** _LENGTH_WIDTHS[-1]


def decode(data: Sequence[int], size: tuple[int, int]) -> Window:
    """Decode a brush mask of an image of `size` (width, height), cropped to its bounds.

    Malformed data raises ValueError.

    A stroke has a smooth edge, so a pixel counts if its alpha is over half the highest.
    """
    lengths, values = _runs(data, size)
    # A pixel belongs to the run that holds its last value, the alpha.
    ends = np.minimum(lengths.cumsum() // _CHANNELS, size[0] * size[1])
    has_alpha = np.diff(ends, prepend=0) > 0
    starts = np.concatenate([[0], ends[has_alpha][:-1]])
    alphas = values[has_alpha]
    is_inside = 2 * alphas > alphas.max()
    changes = starts[np.diff(is_inside, prepend=False)]
    run_ends = np.append(changes, size[0] * size[1])
    # These runs follow the rows, so they are those of the transposed mask.
    _, _, rows, columns = bounding_box(run_ends, size[0])
    if rows * columns > MAX_PIXELS:
        raise ValueError(f"it spans over {MAX_PIXELS:,} pixels")
    mask, top, left = window_of(run_ends, size[0])
    return Window(mask.T, left, top)


def _runs(
    data: Sequence[int], size: tuple[int, int]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The length and the value of each run. A value that is not repeated is a run of one."""
    bits = f"{int.from_bytes(bytes(data), 'big'):0{8 * len(data)}b}"
    position = 0

    def take(width: int) -> int:
        """Consume the next `width` bits as an unsigned number."""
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
    lengths: list[int] = []
    values: list[int] = []
    while count > 0:
        repeats = take(1)
        length = take(length_widths[take(2)]) + 1
        if repeats:
            lengths.append(length)
            values.append(take(value_width))
        else:
            lengths += [1] * length
            values += [take(value_width) for _ in range(length)]
        count -= length
    return np.array(lengths), np.array(values)


def encode(window: Window, size: tuple[int, int]) -> list[int]:
    """Encode a mask, in an image of `size` (width, height), as the bytes of a brush's `rle`."""
    lengths = lengths_of(Window(window.mask.T, window.y0, window.x0), size[::-1]) * _CHANNELS
    fields = [f"{lengths.sum():032b}", f"{8 - 1:05b}"]
    fields += [f"{width - 1:04b}" for width in _LENGTH_WIDTHS]
    for is_inside, length in zip(cycle((False, True)), lengths.tolist()):
        value = 255 if is_inside else 0
        for left in range(length, 0, -_LONGEST):
            stored = min(left, _LONGEST) - 1
            choice = next(n for n, width in enumerate(_LENGTH_WIDTHS) if stored < 2**width)
            fields.append(f"1{choice:02b}{stored:0{_LENGTH_WIDTHS[choice]}b}{value:08b}")
    packed: list[int] = np.packbits(np.frombuffer("".join(fields).encode(), np.uint8) & 1).tolist()
    return packed
