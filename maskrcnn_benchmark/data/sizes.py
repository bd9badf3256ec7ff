"""The size that an image is resized to."""

from collections.abc import Sequence


def resized_size(width: int, height: int, min_size: int, max_size: int | None) -> tuple[int, int]:
    """The (width, height) whose short side is `min_size`, or less if `max_size` demands it.

    The short side is rounded first and the long side follows from it, so the long side can pass
    `max_size` a little, as it does in the original. A `min_size` of 0 keeps the size.
    """
    if not min_size:
        return width, height
    short, long = sorted((width, height))
    if max_size is not None and long / short * min_size > max_size:
        min_size = round(max_size * short / long)
        if min_size == 0:  # A sliver: one pixel across would be too long.
            return (1, max_size) if width < height else (max_size, 1)
    stretched = int(min_size * long / short)
    return (min_size, stretched) if width < height else (stretched, min_size)


def padded(sides: Sequence[int], multiple: int) -> tuple[int, int]:
    """Both `sides`, rounded up to a `multiple` if that is positive."""
    first, second = (-(-side // max(multiple, 1)) * max(multiple, 1) for side in sides)
    return first, second
