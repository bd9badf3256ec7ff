"""Copies of a data set for the benchmarks of tiles and deep images, in COCO's layout."""

import json
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from maskrcnn_benchmark.data.table import AnnotationTable


def write(table: AnnotationTable, folder: Path, split: str, side: int = 1, bits: int = 8) -> None:
    """Mosaics of `side` x `side` images of one size, from as many as fill whole mosaics.

    With more than 8 `bits`, they are 16-bit TIFF files that use only that many.
    """
    (folder / split).mkdir(parents=True, exist_ok=True)
    (folder / "annotations").mkdir(exist_ok=True)
    (width, height), images, objects = table.size(0), [], []
    for number, rows in enumerate(np.arange(len(table) // side**2 * side**2).reshape(-1, side**2)):
        parts = [table.image(row) for row in rows]
        pixels = np.vstack([np.hstack(parts[top : top + side]) for top in range(0, side**2, side)])
        name = f"{split}_{number}.{'tif' if bits > 8 else 'jpg'}"
        if bits > 8:
            noise = np.random.default_rng(number).integers(2 ** (bits - 8), size=pixels.shape)
            deep = (pixels.astype(np.int64) << (bits - 8)) + noise
            tifffile.imwrite(folder / split / name, deep.astype(np.uint16), photometric="rgb")
        else:
            Image.fromarray(pixels).save(folder / split / name, quality=95)
        size = {"width": width * side, "height": height * side}
        images.append({"id": number + 1, "file_name": name, **size})
        for place, row in enumerate(rows):
            span, shift = table.objects(row), (place % side * width, place // side * height, 0, 0)
            for box, label in zip(table.boxes[span], table.labels[span].tolist(), strict=True):
                ids = {"id": len(objects) + 1, "image_id": number + 1, "category_id": label}
                objects.append(
                    ids | {"bbox": (box + shift).tolist(), "area": box[2] * box[3], "iscrowd": 0}
                )
    categories = [{"id": id, "name": name} for id, name in enumerate(table.classes.names, 1)]
    document = {"images": images, "annotations": objects, "categories": categories}
    (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(document))
