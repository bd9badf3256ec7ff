"""The annotation table: what every reader yields and all training and scoring consume.

Shapes: I images, O objects, P polygons, V vertices, U runs, K keypoints an object.
An array named `*_starts` cuts a flat array into pieces: piece `i` is `[starts[i]:starts[i + 1]]`.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Classes:
    """The foreground classes. Label `n` is `names[n - 1]`; label 0 is the background."""

    names: tuple[str, ...]
    ids: tuple[int, ...]
    """Each class's category id in the annotation file."""

    def __len__(self) -> int:
        return len(self.names)


@dataclass(frozen=True, eq=False)
class AnnotationTable:
    """A validated data set as flat arrays. Objects are grouped by image, in file order.

    Coordinates are continuous and in the pixels of the image as stored. An object has
    polygons, runs, or (if it was labelled with a box alone) neither.
    """

    source: Path
    """The annotation file or folder."""
    root: Path
    """The folder that `file_names` are relative to."""
    classes: Classes

    image_ids: list[int | str]
    file_names: list[str]
    sizes: NDArray[np.int32]  # [I, 2] width, height
    object_starts: NDArray[np.int64]  # [I + 1]

    object_ids: NDArray[np.int64]  # [O]
    labels: NDArray[np.int64]  # [O] from 1
    boxes: NDArray[np.float64]  # [O, 4] x, y, width, height; not clipped, so that scores are exact
    areas: NDArray[np.float64]  # [O]
    crowd: NDArray[np.bool_]  # [O] COCO's crowds and VOC's difficult objects
    degenerate: NDArray[np.bool_]  # [O] nothing is left of the box inside the image: never trained on

    polygon_starts: NDArray[np.int64]  # [O + 1] into the polygons
    vertex_starts: NDArray[np.int64]  # [P + 1] into `vertices`; three vertices a polygon or more
    vertices: NDArray[np.float64]  # [V, 2]

    run_starts: NDArray[np.int64]  # [O + 1] into `run_ends`
    run_ends: NDArray[np.int32]  # [U] running sums of an object's column-major RLE counts

    keypoints: NDArray[np.float64]  # [O, K, 3] x, y, visibility; K is 0 without keypoints
    keypoint_names: tuple[str, ...] = ()
    keypoint_flips: tuple[int, ...] = ()
    """For each keypoint, the one that it becomes in a mirror."""

    repairs: tuple[str, ...] = ()
    """What the reader changed or dropped, each naming its image and annotation."""

    def __len__(self) -> int:
        return len(self.image_ids)

    def image_path(self, row: int) -> Path:
        return self.root / self.file_names[row]

    def objects(self, row: int) -> slice:
        """The objects of the image in `row`."""
        return slice(int(self.object_starts[row]), int(self.object_starts[row + 1]))
