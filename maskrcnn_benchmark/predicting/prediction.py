"""What a detector found in one image."""

import io
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from maskrcnn_benchmark.data.rle import rasterise
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.detections import to_detections
from maskrcnn_benchmark.reporting.drawing import Picture, draw_detections
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.utils.files import atomic_write

_NOTEBOOK_SIZE = (1024, 1024)


class Prediction:
    """N detections, best first, in the pixels of `image`. What the model does not give is None."""

    def __init__(
        self, image: Picture, found: BoxList, classes: Classes, file_name: str | None = None
    ) -> None:
        """`found` is on the CPU, at the size that the model saw."""
        self.image, self.file_name = image, file_name
        self._size = image.shape[1], image.shape[0]
        self._found, self._classes = found.convert("xyxy").resize(self._size), classes
        self._coco = to_detections(found, self._size, found.has_field("mask"))
        self.boxes: NDArray[np.float32] = self._found.bbox.numpy()  # [N, 4] x1, y1, x2, y2
        self.scores = self._coco.scores  # [N]
        self.labels = self._coco.labels  # [N] from 1
        self.class_names = [classes.names[label - 1] for label in self.labels]
        self.keypoints: NDArray[np.float32] | None = None  # [N, K, 3] x, y, 1
        if found.has_field("keypoints"):
            self.keypoints = self._found.get_field("keypoints").keypoints.float().numpy()
        self.features: NDArray[np.float32] | None = None  # [N, D]
        if found.has_field("features"):
            self.features = found.get_field("features").numpy()

    @cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """[N, H, W]. They take this much memory only once they are read."""
        if self._coco.masks is None:
            return None
        masks = np.empty((len(self), *self.image.shape[:2]), np.bool_)
        for mask, counts in zip(masks, self._coco.masks, strict=True):
            mask[:] = rasterise(self._rle(counts), self._size)
        return masks

    def draw(self) -> Image.Image:
        shown = self._found.copy_with_fields(self._found.fields())
        # In an image of the mask head's own size, its output would pass for pasted masks.
        if shown.has_field("mask_logits") or (
            shown.has_field("mask") and shown.get_field("mask").shape[2:] == self.image.shape[:2]
        ):
            shown.add_field("mask", torch.as_tensor(self.masks)[:, None])
        return Image.fromarray(draw_detections(self.image, shown, self._classes.names, -np.inf))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the drawn picture, in the format that the suffix names."""
        path = Path(path).expanduser()
        kind = Image.registered_extensions().get(path.suffix.lower())
        if kind not in Image.SAVE:
            raise InputError(f"{path} names no image format. End it with .jpg or .png.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            self.draw().save(file, kind, **({"quality": 90} if kind == "JPEG" else {}))

    def to_coco(self, image_id: int | str = 1) -> list[dict[str, Any]]:
        """Records of a COCO results file, with the category ids of the training data."""
        records = []
        for row, label in enumerate(self.labels):
            record = {
                "image_id": image_id,
                **({"file_name": self.file_name} if self.file_name else {}),
                "category_id": self._classes.ids[label - 1],
                "category_name": self._classes.names[label - 1],
                "bbox": self._coco.boxes[row].tolist(),
                "score": float(self.scores[row]),
            }
            if self._coco.masks is not None:
                record["segmentation"] = self._rle(self._coco.masks[row])
            if self._coco.keypoints is not None:
                record["keypoints"] = self._coco.keypoints[row].ravel().tolist()
            records.append(record)
        return records

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        counts = [f"{self.class_names.count(n)} {n}" for n in dict.fromkeys(self.class_names)]
        return f"<Prediction on {self._size[0]}x{self._size[1]}: {', '.join(counts) or 'nothing'}>"

    def _repr_png_(self) -> bytes:
        picture, file = self.draw(), io.BytesIO()
        picture.thumbnail(_NOTEBOOK_SIZE)
        picture.save(file, "PNG")
        return file.getvalue()

    def _rle(self, counts: str) -> dict[str, Any]:
        return {"size": list(self.image.shape[:2]), "counts": counts}
