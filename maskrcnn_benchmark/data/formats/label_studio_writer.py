"""Write a data set as Label Studio's tasks, with its images as local files and a config."""

import io
from collections.abc import Iterator
from math import ceil, inf
from pathlib import Path
from statistics import fmean
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement

import msgspec
from PIL import Image

from maskrcnn_benchmark.data.formats import brush
from maskrcnn_benchmark.data.formats.drawings import CROWD
from maskrcnn_benchmark.data.formats.parts import (
    Parts,
    as_rectangle,
    cut_to_image,
    keypoint_names,
    parts_of,
)
from maskrcnn_benchmark.data.formats.writing import Destination, Instance, Item
from maskrcnn_benchmark.data.media import tiff
from maskrcnn_benchmark.data.media.images import is_high_bit_depth, patches, read_leading_channels
from maskrcnn_benchmark.data.media.intensities import range_of, span_of, to_bytes

CONFIG = "label_config.xml"
HIDDEN = "occluded"
PREVIEWS = "images/previews"
PREVIEW_OF = "preview_of"
"""In a task whose `image` is only a preview, the key of the image that the labels belong to."""

_CONTROLS = {
    "rectangle": "RectangleLabels",
    "polygon": "PolygonLabels",
    "brush": "BrushLabels",
    "keypoint": "KeyPointLabels",
}
_MODEL = "maskrcnn"
_MOST_BRUSHES = 30
_MOST_BRUSH_PIXELS = 100_000_000
"""The editor keeps canvases of the whole image for each brush mask, and hangs on hundreds."""
_PREVIEW_SIDE = 10_000
"""A larger image is shrunk for its preview, which then fits no brush mask of the image."""
_BAND_ROWS = 256
_PREVIEW_QUALITY = 95

_Json = dict[str, object]
"""A JSON object that is to be written."""


def write_label_studio(destination: Destination) -> None:
    """Write the tasks of each split, their images as local files, and the labelling config.

    Objects with scores are predictions, so that their tasks are still to be done.
    """
    used = {"rectangle"}
    count = 0
    for split, items in destination.splits.items():
        tasks = []
        for item in items:
            results = _regions(item, destination)
            used.update(str(result["from_name"]) for result in results)
            count += 1
            task: _Json = {"id": count, "data": _add_image(item, split, destination)}
            if destination.has_scores:
                mean = round(fmean([instance.score or 0 for instance in item.instances] or [0]), 4)
                task["predictions"] = [{"model_version": _MODEL, "score": mean, "result": results}]
            else:
                # An import is ground truth by default, which would outrank a later correction.
                task["annotations"] = [{"id": count, "result": results, "ground_truth": False}]
            tasks.append(task)
        # Under a split's name, predictions would be preferred to a corrected export beside them.
        name = "tasks" if destination.has_scores and split == "train" else split
        destination.write(f"{name}.json", msgspec.json.encode(tasks))
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true")
    keypoints = keypoint_names(destination)
    for kind, tag in _CONTROLS.items():
        if kind not in used:
            continue
        control = SubElement(view, tag, name=kind, toName="image")
        labels = keypoints if kind == "keypoint" else destination.classes.names
        for index, name in enumerate(labels):
            order = {"model_index": str(index)} if kind == "keypoint" else {}
            SubElement(control, "Label", order, value=name)
    destination.write_xml(CONFIG, view)


def _add_image(item: Item, split: str, destination: Destination) -> dict[str, str]:
    """Copy an image to the destination, and return its task's `data`.

    Browsers show no TIFF, and only the high bytes of a 16-bit PNG, so those get a JPEG preview.
    """
    destination.add_image(item, f"images/{split}")
    name = f"images/{split}/{item.name}"
    is_tiff = item.name.lower().endswith(tiff.SUFFIXES)
    if not is_tiff and not is_high_bit_depth(destination.folder / name):
        return {"image": _url(name)}
    preview = f"{PREVIEWS}/{item.stem}.jpg"
    destination.write(preview, _preview(destination.folder / name))
    return {"image": _url(preview), PREVIEW_OF: quote(name)}


def _url(name: str) -> str:
    """The URL under which Label Studio serves a file of the data set as a local file."""
    return f"/data/local-files/?d={quote(name)}"


def _preview(path: Path) -> bytes:
    """Encode an image as a JPEG. Values of over 8 bits are stretched over the range it uses."""
    values = read_leading_channels(path)
    span = span_of(patches(values), [])
    limits = range_of([span]) if span else ()
    height, width = values.shape[:2]
    factor = ceil(max(width, height) / _PREVIEW_SIDE)
    rows = _BAND_ROWS * factor
    preview = Image.new("RGB", (ceil(width / factor), ceil(height / factor)))
    for top in range(0, height, rows):
        band = to_bytes(values[top : min(top + rows, height), :], limits)
        preview.paste(Image.fromarray(band).reduce(factor), (0, top // factor))
    file = io.BytesIO()
    preview.save(file, "JPEG", quality=_PREVIEW_QUALITY)
    return file.getvalue()


def _regions(item: Item, destination: Destination) -> list[_Json]:
    """The regions of an image. Its masks are polygons if they would be too many brushes."""
    brushes = sum(instance.has_pixels for instance in item.instances)
    width, height = item.size
    takes_brushes = (
        brushes <= _MOST_BRUSHES
        and brushes * width * height <= _MOST_BRUSH_PIXELS
        and max(width, height) <= _PREVIEW_SIDE
    )
    regions: list[_Json] = []
    for number, instance in enumerate(item.instances, 1):
        parts = parts_of(instance, destination, largest_patch=inf if takes_brushes else 0)
        regions += _results(instance, parts, f"object{number}", destination)
    return regions


def _results(
    instance: Instance, whole: Parts, id: str, destination: Destination
) -> Iterator[_Json]:
    """Yield the regions of one object, clipped to its image. The first is the others' parent."""
    parts = cut_to_image(whole, instance.size)
    if (parts.box, parts.polygons, parts.keypoints) != (whole.box, whole.polygons, whole.keypoints):
        destination.lose("objects were cut off at the edge of their image")
    width, height = instance.size

    def percent(x: float, y: float) -> tuple[float, float]:
        """Convert pixels to percent of the image's size, clamped to 0 to 100."""
        return min(max(100 * x / width, 0), 100), min(max(100 * y / height, 0), 100)

    shapes: list[tuple[str, _Json]] = []
    if parts.rotated_box:
        rectangle = as_rectangle(instance, destination)
        x, y = rectangle.corners()[0]  # It turns about this corner, which may lie outside.
        place: _Json = {"x": 100 * x / width, "y": 100 * y / height}
        sides = {"width": 100 * rectangle.width / width, "height": 100 * rectangle.height / height}
        shapes.append(("rectangle", {**place, **sides, "rotation": rectangle.degrees}))
    if parts.box:
        left, top, right, bottom = parts.box
        x, y = percent(left, top)
        across, down = percent(right - left, bottom - top)
        shapes.append(
            ("rectangle", {"x": x, "y": y, "width": across, "height": down, "rotation": 0})
        )
    for polygon in parts.polygons:
        shapes.append(("polygon", {"points": [percent(*xy) for xy in polygon], "closed": True}))
    if parts.patch is not None:
        shapes.append(
            ("brush", {"format": "rle", "rle": brush.encode(instance.window(), instance.size)})
        )
    object_note = CROWD if instance.is_crowd else ""
    regions = [(kind, value, instance.name, object_note) for kind, value in shapes]
    for name, (x, y, visibility) in parts.keypoints.items():
        x, y = percent(x, y)
        note = HIDDEN if visibility < 2 else ""
        regions.append(("keypoint", {"x": x, "y": y, "width": 0.5}, name, note))
    for number, (kind, value, label, note) in enumerate(regions):
        result: _Json = {"id": f"{id}_{number}", "parentID": id} if number else {"id": id}
        result |= {
            "type": f"{kind}labels",
            "from_name": kind,
            "to_name": "image",
            "original_width": width,
            "original_height": height,
            "image_rotation": 0,
            "value": value | {f"{kind}labels": [label]},
        }
        if note:
            result["meta"] = {"text": [note]}
        if instance.score is not None:
            result["score"] = instance.score
        yield result
