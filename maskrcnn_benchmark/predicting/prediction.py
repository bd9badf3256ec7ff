"""What a detector found in one image."""

import io
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.formats.drawings import corners
from maskrcnn_benchmark.data.loading.views import overview
from maskrcnn_benchmark.data.media.encoding import PICTURE_QUALITY
from maskrcnn_benchmark.data.media.images import LargeValues, Raster
from maskrcnn_benchmark.data.media.intensities import Values
from maskrcnn_benchmark.data.outlines import Ring, trace
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.detections import to_detections
from maskrcnn_benchmark.predicting.results import Record
from maskrcnn_benchmark.reporting.drawing import TRACK_IDS, draw_detections
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.fields import REFINED, ROTATED, WIDENED, cut_score_of
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.utils.imports import import_extra
from maskrcnn_benchmark.utils.sparse import sparse_zeros

if TYPE_CHECKING:
    import supervision

Selection = str | int | slice | list[int] | NDArray[np.integer | np.bool_] | torch.Tensor

_NOTEBOOK_SIZE = (1024, 1024)
_DRAWN_SIDE = 4096
"""The long side at which an image that is read by window is drawn."""


def labels_of(names: Iterable[str], classes: Classes) -> list[int]:
    """Return the labels of these class names. An unknown name is refused."""
    labels = {name: label for label, name in enumerate(classes.names, 1)}
    try:
        return [labels[name] for name in names]
    except KeyError as error:
        raise InputError(f"There is no class {error}. Name one of {list(labels)}.") from None


class Prediction:
    """N detections, best first, in the pixels of `image`. What the model does not give is None.

    Masks are kept as run lengths, and each is only ever drawn within its own bounds.
    """

    def __init__(
        self,
        image: Raster,
        found: BoxList,
        classes: Classes,
        file_name: str | None = None,
        frame: int | None = None,
    ) -> None:
        """Wrap the detections `found`, which are on the CPU and at the size that the model saw."""
        self.image = image
        self.original: Values | LargeValues | Raster = image
        """All channels [H, W, C] of the image, in the values of its file or array."""
        self.file_name = file_name
        self.frame = frame
        self.time: float | None = None
        """In a video, the seconds since its first frame."""
        self._size = image.shape[1], image.shape[0]
        self._classes = classes
        self.as_seen = found
        """The detections with all their fields, at the size that the model saw."""
        self._found = found.convert("xyxy").resize(self._size)
        self._coco = to_detections(found, self._size, masks=False)
        self.boxes: NDArray[np.float32] = self._found.bbox.numpy()  # [N, 4] x1, y1, x2, y2
        self.scores = self._coco.scores  # [N]
        self.labels = self._coco.labels  # [N] from 1
        self.class_names = [classes.names[label - 1] for label in self.labels]
        self.has_masks = found.has_field("mask")
        self.keypoints: NDArray[np.float32] | None = None  # [N, K, 3] x, y, 1
        if found.has_field("keypoints"):
            self.keypoints = self._found.get_field("keypoints").keypoints.float().numpy()
        self.rotated_boxes: NDArray[np.float32] | None = None
        """[N, 5]: the centre's x and y, the width, the height, and the angle in degrees.
        The width is the longer side, and the angle its direction, clockwise from -90 to 90."""
        if found.has_field(ROTATED):
            self.rotated_boxes = self._found.get_field(ROTATED).parameters().float().numpy()
        self.features: NDArray[np.float32] | None = None  # [N, D]
        if found.has_field("features"):
            self.features = found.get_field("features").numpy()
        self.track_ids: NDArray[np.int64] | None = None
        """[N]: with tracking, the id of each detection's track from 1, or -1 if it is in none."""
        if found.has_field(TRACK_IDS):
            self.track_ids = found.get_field(TRACK_IDS).numpy()
        self._cut_score = cut_score_of(found)

    @property
    def is_cut(self) -> bool:
        """Whether the image filled a limit of the model, so that objects may be missing here."""
        return self._cut_score > 0

    def __getitem__(self, index: Selection) -> Self:
        """Select detections by a number, a slice, indices, booleans or a class's name.

        The result is always a Prediction, even of one detection.
        """
        if isinstance(index, str):
            return self.filter(index)
        if isinstance(index, bool | np.bool_):
            raise InputError(
                "Select with one boolean for each detection, or by name, as in found['cat']."
            )
        if isinstance(index, torch.Tensor):
            index = index.numpy(force=True)
        rows = np.arange(len(self))[index].flatten()
        found = self.as_seen[torch.from_numpy(rows)]
        selected = type(self)(self.image, found, self._classes, self.file_name, self.frame)
        selected.original = self.original
        selected.time = self.time
        selected._cut_score = self._cut_score
        return selected

    def __iter__(self) -> Iterator[Self]:
        """Yield each detection as a prediction of its own."""
        return (self[row] for row in range(len(self)))

    def filter(
        self,
        classes: str | Iterable[str] | None = None,
        threshold: float | Mapping[str, float] = 0,
    ) -> Self:
        """Keep the detections of these classes that score `threshold` or more.

        The threshold is one number for all classes, or a number for each class name.
        """
        lowest = self._lowest_scores(threshold)
        kept = self.passes(threshold)
        if classes is not None:
            names = [classes] if isinstance(classes, str) else classes
            kept &= np.isin(self.labels, labels_of(names, self._classes))
        selected = self[kept]
        if self._cut_score < lowest[1:].min(initial=1):  # What was cut would not have passed.
            selected._cut_score = 0.0
        return selected

    def passes(self, threshold: float | Mapping[str, float]) -> NDArray[np.bool_]:
        """Whether each detection [N] scores as much as `filter` asks with this threshold."""
        return self.scores >= self._lowest_scores(threshold)[self.labels]

    def _lowest_scores(self, threshold: float | Mapping[str, float]) -> NDArray[np.floating]:
        """Return the threshold of each label, starting with the background's."""
        lowest = np.zeros(len(self._classes) + 1, self.scores.dtype)
        if isinstance(threshold, Mapping):
            lowest[labels_of(threshold, self._classes)] = list(threshold.values())
        else:
            lowest[:] = threshold
        return lowest

    @cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """The masks [N, H, W] over the whole image.

        Only the pages of memory that a mask's window touches are in use.
        """
        if not self.has_masks:
            return None
        width, height = self._size
        masks = sparse_zeros((len(self), height, width))
        for mask, window in zip(masks, self.windows(), strict=True):
            mask[window.place] = window.mask
        return masks

    def windows(self) -> Iterator[rle.Window]:
        """Yield each mask cut to its bounds, with their x0 and y0, or else the filled box."""
        return map(self._window, range(len(self)))

    @cached_property
    def areas(self) -> NDArray[np.float64]:
        """The number of pixels [N] in each mask, or without masks the area of each box.

        Here and in `polygons` and `windows`, the box is the rotated one if there is one.
        """
        if not self.has_masks and self.rotated_boxes is not None:
            return self.rotated_boxes[:, 2:4].prod(axis=1, dtype=np.float64)
        if not self.has_masks:
            return self._coco.boxes[:, 2:].prod(axis=1, dtype=np.float64)
        areas = [self._run_lengths(row)[1::2].sum() for row in range(len(self))]
        return np.array(areas, np.float64)

    @cached_property
    def polygons(self) -> list[list[Ring]]:
        """Each detection's outlines [V, 2]: of its mask's parts and holes, or else of its box."""
        if not self.has_masks and self._coco.corners is not None:
            return [[ring] for ring in self._coco.corners.astype(np.float64)]
        if not self.has_masks:
            boxes = self._coco.boxes.tolist()
            return [[np.array(corners(x, y, x + w, y + h))] for x, y, w, h in boxes]
        return list(map(trace, self.windows()))

    def crops(self, padding: int = 0, masked: bool = False, original: bool = False) -> list[Values]:
        """Return a copy of the image in each box and `padding` pixels around it.

        With `masked`, what is outside the mask is black. With `original`, a crop has all the
        channels and the bit depth of the file, in place of the bytes that the model saw.
        """
        if padding < 0:
            raise InputError(f"The padding is {padding}. Give 0 or more pixels.")
        image = self.original if original else self.image
        crops = []
        for row in range(len(self)):
            x0, y0, x1, y1 = self._bounds(row, padding)
            crop = np.array(image[y0:y1, x0:x1])
            if masked:
                mask, left, top = self._window(row)
                rows = slice(max(y0 - top, 0), max(y1 - top, 0))
                columns = slice(max(x0 - left, 0), max(x1 - left, 0))
                part = mask[rows, columns]
                inside = np.zeros(crop.shape[:2], np.bool_)
                inside[rle.Window(part, max(left - x0, 0), max(top - y0, 0)).place] = part
                crop[~inside] = 0
            crops.append(crop)
        return crops

    def _bounds(self, row: int, padding: int = 0) -> list[int]:
        """Return x0, y0, x1 and y1 of the image's pixels that a box touches, at least one."""
        corner, sides = self._coco.boxes[row].reshape(2, 2)
        first = (np.floor(corner) - padding).clip(0, np.subtract(self._size, 1))
        end = (np.ceil(corner + sides) + padding).clip(first + 1, self._size)
        return [int(side) for side in (*first, *end)]

    @cached_property
    def _encoded_masks(self) -> list[str]:
        """Each mask's compressed run lengths, as COCO's `counts`.

        They are made on first use, so never for detections that are filtered out.
        """
        return to_detections(self.as_seen, self._size, masks=True).masks or []

    @cached_property
    def _all_run_lengths(self) -> list[NDArray[np.int64] | None]:
        return rle.decompress(self._encoded_masks)

    def _run_lengths(self, row: int) -> NDArray[np.int64]:
        """Return the lengths of one mask's runs, which alternate from background to object."""
        lengths = self._all_run_lengths[row]
        assert lengths is not None
        return lengths

    def _window(self, row: int) -> rle.Window:
        """Return one mask cut to its bounds, or without masks the filled box."""
        if self.has_masks:
            return rle.window_of(self._run_lengths(row).cumsum(), self._size[1])
        if self._coco.corners is not None:
            lengths = rle.polygon_lengths([self._coco.corners[row].ravel().tolist()], self._size)
            return rle.window_of(lengths.cumsum(), self._size[1])
        x0, y0, x1, y1 = self._bounds(row)
        return rle.Window(np.ones((y1 - y0, x1 - x0), np.bool_), x0, y0)

    def draw(self, parts: Sequence[str] | None = None) -> Image.Image:
        """Return a picture of the image with the detections drawn on it.

        `parts` are some of "boxes", "outlines", "fills", "keypoints" and "captions". By default,
        a crowded image gets fewer. A TIFF that is read by window is drawn at a reduced size.
        """
        return Image.fromarray(self.drawn_pixels(parts))

    def drawn_pixels(self, parts: Sequence[str] | None = None) -> NDArray[np.uint8]:
        """Return what `draw` does, as an RGB array."""
        image = overview(self.image, _DRAWN_SIDE)
        fields = ["labels", "scores", "keypoints", ROTATED, TRACK_IDS]
        is_reduced = image.shape != self.image.shape
        if is_reduced:
            fields += ["mask", WIDENED, REFINED]
        shown = self._found.copy_with_fields(fields, skip_missing=True)
        if is_reduced:
            shown = shown.resize((image.shape[1], image.shape[0]))
        window_of = self._window if self.has_masks and not is_reduced else None
        return draw_detections(image, shown, self._classes.names, -np.inf, parts, window_of)

    def save(self, path: str | os.PathLike[str], parts: Sequence[str] | None = None) -> None:
        """Write the drawn picture, in the format that the suffix names."""
        path = Path(path).expanduser()
        kind = Image.registered_extensions().get(path.suffix.lower())
        if kind not in Image.SAVE:
            raise InputError(f"{path} names no image format. End it with .jpg or .png.")
        path.parent.mkdir(parents=True, exist_ok=True)
        options = {"quality": PICTURE_QUALITY} if kind == "JPEG" else {}
        with atomic_write(path) as file:
            self.draw(parts).save(file, kind, **options)

    def to_coco(self, image_id: int | str = 1) -> list[Record]:
        """Return the records of a COCO results file, with the category ids of the training data."""
        width, height = self._size
        image: Record = {"image_id": image_id}
        if self.file_name:
            image["file_name"] = self.file_name
        if self.frame is not None:
            image["frame"] = self.frame
        if self.time is not None:
            image["time"] = self.time
        records = []
        for row, label in enumerate(self.labels):
            record = image | {
                "category_id": self._classes.ids[label - 1],
                "category_name": self._classes.names[label - 1],
                "bbox": self._coco.boxes[row].tolist(),
                "score": float(self.scores[row]),
            }
            if self.track_ids is not None and self.track_ids[row] > 0:
                record["track_id"] = int(self.track_ids[row])
            if self.has_masks:
                counts = self._encoded_masks[row]
                record["segmentation"] = {"size": [height, width], "counts": counts}
            if self._coco.keypoints is not None:
                record["keypoints"] = self._coco.keypoints[row].ravel().tolist()
            if self._coco.corners is not None:
                record["obb"] = self._coco.corners[row].ravel().tolist()
            records.append(record)
        return records

    def to_supervision(self) -> "supervision.Detections":
        """Convert to the supervision library's form, with compact masks and `class_id` from 0."""
        supervision = import_extra("supervision", "supervision")
        masks = None
        if self.has_masks:
            windows = list(self.windows())
            masks = supervision.CompactMask.from_crops(
                [w.mask if w.mask.size else np.zeros((1, 1), np.bool_) for w in windows],
                np.array([(w.x0, w.y0) for w in windows], np.int64).reshape(-1, 2),
                self._size[::-1],
            )
        data = {"class_name": np.array(self.class_names, str)}
        if self._coco.corners is not None:
            data["xyxyxyxy"] = self._coco.corners.copy()  # Its name for rotated boxes.
        return supervision.Detections(
            xyxy=self.boxes.copy(),
            mask=masks,
            confidence=self.scores.copy(),
            class_id=self.labels - 1,
            tracker_id=None if self.track_ids is None else self.track_ids.copy(),
            data=data,
        )

    def __len__(self) -> int:
        """The number of detections."""
        return len(self.scores)

    def __repr__(self) -> str:
        counts = [f"{count} {name}" for name, count in Counter(self.class_names).items()]
        return f"<Prediction on {self._size[0]}x{self._size[1]}: {', '.join(counts) or 'nothing'}>"

    def _repr_png_(self) -> bytes:
        """Return the small drawn picture that a notebook shows for this object."""
        picture = self.draw()
        picture.thumbnail(_NOTEBOOK_SIZE)
        file = io.BytesIO()
        picture.save(file, "PNG")
        return file.getvalue()
