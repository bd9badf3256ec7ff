"""Operations on flat arrays that `starts` cuts into pieces, as in the annotation table."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def starts_of(lengths: ArrayLike) -> NDArray[np.int64]:
    """Map lengths [N] to starts [N + 1]."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def take(
    starts: NDArray[np.int64], pieces: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The starts of the chosen pieces once laid end to end, and the indices of their elements."""
    lengths = np.diff(starts)[pieces]
    new_starts = starts_of(lengths)
    elements = np.repeat(starts[pieces] - new_starts[:-1], lengths)
    elements += np.arange(len(elements))
    return new_starts, elements
