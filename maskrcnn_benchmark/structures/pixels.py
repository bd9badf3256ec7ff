"""The two ways to read a box's corners. Every `+ 1` in the project comes from here."""

import enum


class Pixels(enum.Enum):
    """The value of `MODEL.BOX_CONVENTION`."""

    INCLUSIVE = "inclusive"
    """Corners are pixel indices: a box from 0 to 9 is ten wide. The original's convention."""

    CONTINUOUS = "continuous"
    """Corners are positions: a box from 0 to 10 is ten wide."""

    @property
    def extent(self) -> float:
        """What to add to `x2 - x1` to get a width, and to take from `W` to get the last x."""
        return 1.0 if self is Pixels.INCLUSIVE else 0.0


FLIP_LEFT_RIGHT = 0
FLIP_TOP_BOTTOM = 1


def flipped_axis(method: int) -> int:
    """The coordinate that `method` mirrors: 0 for x, 1 for y."""
    if method not in (FLIP_LEFT_RIGHT, FLIP_TOP_BOTTOM):
        raise NotImplementedError(
            f"Transposing takes FLIP_LEFT_RIGHT (0) or FLIP_TOP_BOTTOM (1), not {method!r}."
        )
    return int(method)
