"""Tell from the boxes whether photos with an EXIF quarter turn were labelled upright or as stored.

Some tools show a photo upright, but write down the size of its stored pixels.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.checks.findings import examples
from maskrcnn_benchmark.data.media.images import turned_size
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError

Rebuild = Callable[[Collection[int | str]], AnnotationTable]
"""The table again, with the width and height of the images with these ids swapped."""

_PROBES = 256
_SLACK_PIXELS = 1.5
_SLACK_SHARE = 0.02
_RARE = 0.1
"""Up to this share of the images, as in COCO, a stated size is believed without evidence."""


def orient(table: AnnotationTable, rebuild: Rebuild, states_sizes: bool = True) -> AnnotationTable:
    """Give each photo with an EXIF quarter turn the size, upright or stored, that its boxes fit.

    Data whose boxes do not tell is refused. `states_sizes` says whether the annotations gave the
    sizes. Otherwise the table has the upright sizes, which were read from the images.
    """
    fits_as_is, fits_swapped = _fits(table)
    favours_as_is = fits_as_is & ~fits_swapped
    favours_swapped = fits_swapped & ~fits_as_is
    oblong = table.sizes[:, 0] != table.sizes[:, 1]
    probes = _spaced(oblong)
    doubted = _doubted(table, np.union1d(probes, _spaced(favours_swapped)), states_sizes)
    is_common = doubted[probes].sum() > _RARE * len(probes)
    if (is_common and states_sizes) or (doubted & favours_swapped).any():
        doubted = _doubted(table, np.flatnonzero(oblong), states_sizes)

    def names(rows: NDArray[np.bool_]) -> list[str]:
        """The file names of the images that the mask `rows` [I] selects."""
        return [table.file_names[row] for row in np.flatnonzero(rows)]

    favours_as_is &= doubted
    favours_swapped &= doubted
    undecided = doubted & ~favours_as_is & ~favours_swapped & (np.diff(table.object_starts) > 0)
    if undecided.any() and favours_as_is.any() and favours_swapped.any():
        raise InputError(
            f"{table.source}: some images with an EXIF orientation were labelled upright and "
            f"others as stored (compare {names(favours_swapped)[0]} and "
            f"{names(favours_as_is)[0]}), and the "
            f"boxes of {examples(names(undecided))} do not tell which. Remove the tag from those "
            "that were labelled as stored, and give the others their upright width and height."
        )
    if (
        undecided.any()
        and states_sizes
        and is_common
        and not (favours_as_is | favours_swapped).any()
    ):
        raise InputError(
            f"{table.source}: the sizes of {examples(names(undecided))} ignore their EXIF "
            "orientation, and the boxes do not tell whether they were drawn upright. If they "
            "were, swap each width and height. If not, remove the tag from the images."
        )
    swapped = doubted if favours_swapped.any() and not favours_as_is.any() else favours_swapped
    upright = names(swapped) if states_sizes else []
    stored = names(doubted & ~swapped if states_sizes else swapped)
    if swapped.any():
        table = rebuild({table.image_ids[row] for row in np.flatnonzero(swapped)})
    repairs = (
        *(f"size ignores the EXIF orientation but boxes follow it, turned: {n}" for n in upright),
        *(f"labels ignore the EXIF orientation, image used as stored: {n}" for n in stored),
    )
    return replace(table, repairs=table.repairs + repairs)


def _fits(table: AnnotationTable) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Whether each image's objects fit its size, and that size swapped, both [I]."""
    reach = np.zeros((len(table), 2))
    labelled = np.diff(table.object_starts) > 0
    far_corners = table.boxes[:, :2] + table.boxes[:, 2:]
    reach[labelled] = np.maximum.reduceat(far_corners, table.object_starts[:-1][labelled])
    room = table.sizes + np.maximum(_SLACK_PIXELS, _SLACK_SHARE * table.sizes)
    has_runs = np.diff(table.run_starts[table.object_starts]) > 0  # An RLE has a size of its own.
    return (reach <= room).all(axis=1), (reach <= room[:, ::-1]).all(axis=1) & ~has_runs


def _spaced(chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Up to `_PROBES` evenly spaced indices of the true entries of `chosen`."""
    rows = np.flatnonzero(chosen)
    return rows[:: len(rows) // _PROBES + 1]


def _doubted(
    table: AnnotationTable, rows: NDArray[np.int64], states_sizes: bool
) -> NDArray[np.bool_]:
    """Which of `rows` have a quarter turn, and a size that either ignores it or is a guess, [I]."""
    doubted = np.zeros(len(table), bool)
    for row in rows.tolist():
        size = table.size(row)
        doubted[row] = turned_size(table.image_path(row)) == (size[::-1] if states_sizes else size)
    return doubted
