"""The two mirrorings of an image, numbered as Pillow numbers them."""

FLIP_LEFT_RIGHT = 0
FLIP_TOP_BOTTOM = 1


def flipped_axis(method: int) -> int:
    """The coordinate that `method` mirrors: 0 for x, 1 for y."""
    if method not in (FLIP_LEFT_RIGHT, FLIP_TOP_BOTTOM):
        raise NotImplementedError(
            f"Transposing takes FLIP_LEFT_RIGHT (0) or FLIP_TOP_BOTTOM (1), not {method!r}."
        )
    return int(method)
