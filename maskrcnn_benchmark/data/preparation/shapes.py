"""The demo's data set: overlapping, textured shapes, generated and written in COCO's layout.

Only the outline tells the class; colours and textures are drawn without regard to it.
"""

import colorsys
import json
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from hotcoco import mask as coco_mask
from numpy.typing import NDArray
from PIL import Image

from maskrcnn_benchmark.data.rle import rasterise
from maskrcnn_benchmark.errors import InputError

CLASS_NAMES = ("circle", "square", "triangle", "star")

_RADII = {"circle": [1.0] * 32, "square": [1.0] * 4, "triangle": [1.0] * 3, "star": [1.0, 0.5] * 5}
"""Each outline, as its vertices' distances from the centre at even angles."""
_MOST_OBJECTS = 5
_SPANS = (3 / 16, 1 / 2)  # an object's longer side, as a share of the image's
_LEAST_VISIBLE = 0.65  # of an object's area
_SMALLEST_IMAGE = 32


@dataclass
class _Shape:
    """One object of an image: its outline as x, y, x, y, ..., and its whole and visible masks."""

    label: int
    outline: list[float]
    whole: NDArray[np.bool_]  # [H, W]
    visible: NDArray[np.bool_]  # [H, W]


def write_shapes(
    folder: str | Path, train: int = 1000, val: int = 100, size: int = 128, seed: int = 0
) -> None:
    """Write `train/`, `val/` and `annotations/instances_{train,val}.json` under `folder`.

    The images are `size` pixels square. Each depends only on the seed, its split and its number.
    Masks and boxes are those of the objects' visible parts.
    """
    if size < _SMALLEST_IMAGE:
        raise InputError(f"Shapes need images of at least {_SMALLEST_IMAGE} pixels, not {size}.")
    folder = Path(folder)
    (folder / "annotations").mkdir(parents=True, exist_ok=True)
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASS_NAMES, 1)]
    for stream, (split, count) in enumerate({"train": train, "val": val}.items()):
        (folder / split).mkdir(exist_ok=True)
        images: list[dict[str, object]] = []
        objects: list[dict[str, object]] = []
        for image_id in range(1, count + 1):
            rng = np.random.default_rng([seed, stream, image_id])
            shapes = _arrange(rng, size)
            name = f"{split}_{image_id:05d}.jpg"
            picture = Image.fromarray(_paint(rng, shapes, size))
            picture.save(folder / split / name, quality=92, subsampling=0)
            images.append({"id": image_id, "file_name": name, "width": size, "height": size})
            for shape in shapes:
                objects.append({"id": len(objects) + 1, "image_id": image_id, **_annotate(shape)})
        content = {"images": images, "annotations": objects, "categories": categories}
        path = folder / "annotations" / f"instances_{split}.json"
        path.write_text(json.dumps(content), encoding="utf-8")


def _arrange(rng: np.random.Generator, size: int) -> list[_Shape]:
    """Stack shapes from back to front, moving any that would hide too much of another."""
    shapes: list[_Shape] = []
    for label in rng.integers(1, len(CLASS_NAMES) + 1, rng.integers(2, _MOST_OBJECTS + 1)).tolist():
        while True:
            outline = _outline(rng, CLASS_NAMES[label - 1], size)
            mask = np.ascontiguousarray(rasterise([outline], (size, size)), bool)
            remains = [shape.visible & ~mask for shape in shapes]
            if all(
                np.count_nonzero(rest) >= _LEAST_VISIBLE * np.count_nonzero(shape.whole)
                for shape, rest in zip(shapes, remains, strict=True)
            ):
                break
        for shape, rest in zip(shapes, remains, strict=True):
            shape.visible = rest
        shapes.append(_Shape(label, outline, mask, mask))
    return shapes


def _outline(rng: np.random.Generator, name: str, size: int) -> list[float]:
    """Draw a shape of this class at a random angle, size and place, as x, y, x, y, ..."""
    radii = np.array(_RADII[name])
    angles = 2 * np.pi * (np.arange(len(radii)) / len(radii) + rng.random())
    points = radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
    points *= rng.uniform(0.85, 1, 2)
    points -= points.min(0)
    points *= rng.uniform(*_SPANS) * size / points.max()
    points += rng.uniform(0, size - points.max(0))
    return points.round(2).ravel().tolist()


def _paint(rng: np.random.Generator, shapes: list[_Shape], size: int) -> NDArray[np.uint8]:
    """Paint an RGB image: vivid objects, whose hues differ, on a dull background."""
    dull = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.05, 0.35), rng.uniform(0.3, 0.6))
    clouds = cv2.resize(rng.normal(0, 0.04, (5, 5, 3)), (size, size), interpolation=cv2.INTER_CUBIC)
    image = _texture(rng, size)[..., None] * dull + clouds
    hues = (rng.permutation(_MOST_OBJECTS) / _MOST_OBJECTS + rng.random()) % 1
    for shape, hue in zip(shapes, hues, strict=False):
        vivid = colorsys.hsv_to_rgb(hue, rng.uniform(0.5, 0.9), rng.uniform(0.75, 1))
        image[shape.visible] = _texture(rng, size)[shape.visible][:, None] * vivid
    return (image.clip(0, 1) * 255).astype(np.uint8)


def _texture(rng: np.random.Generator, size: int) -> NDArray[np.float32]:
    """Draw a random texture of stripes, checks or speckles, as brightness [H, W] from 0.7 to 1."""
    kind = rng.integers(3)
    period = rng.uniform(0.04, 0.11) * size
    if kind == 0:
        cells = round(2 * size / period)
        pattern = cv2.resize(rng.uniform(-1, 1, (cells, cells)), (size, size))
    else:
        x = np.arange(size, dtype=np.float32) * (2 * np.pi / period)
        angle = np.float32(rng.uniform(0, np.pi))
        pattern = np.sin(x * np.cos(angle) + x[:, None] * np.sin(angle))
        if kind == 1:
            pattern *= np.sin(x * np.sin(angle) - x[:, None] * np.cos(angle))
    return (0.85 + 0.15 * (2 * pattern).clip(-1, 1)).astype(np.float32)


def _annotate(shape: _Shape) -> dict[str, object]:
    """The COCO annotation of a shape's visible part, without its ids."""
    return {
        "category_id": shape.label,
        "bbox": list(cv2.boundingRect(shape.visible.view(np.uint8))),
        "area": int(np.count_nonzero(shape.visible)),
        "iscrowd": 0,
        "segmentation": _segmentation(shape),
    }


def _segmentation(shape: _Shape) -> list[list[float]] | dict[str, object]:
    """A shape's visible mask for COCO: one polygon if that is exact, and otherwise an RLE."""
    if np.array_equal(shape.visible, shape.whole):
        return [shape.outline]
    mask = shape.visible.view(np.uint8)
    size = len(mask)
    # A contour runs through pixel centres. On a doubled mask, it rounds to the pixels' corners.
    doubled = mask.repeat(2, 0).repeat(2, 1)
    contours, _ = cv2.findContours(doubled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    corners = (contours[0][:, 0] + 1) // 2
    polygon = corners[(corners != np.roll(corners, 1, 0)).any(1)].astype(float).ravel().tolist()
    if len(contours) == 1 and np.array_equal(rasterise([polygon], (size, size)), mask):
        return [polygon]
    counts = coco_mask.encode(np.asfortranarray(mask))["counts"]
    return {"size": [size, size], "counts": counts.decode("ascii")}
