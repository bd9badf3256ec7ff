"""Write each image's objects as GeoJSON, for QuPath and QGIS. No reader takes these files."""

import json

import cv2
import numpy as np

from maskrcnn_benchmark.data.formats.label_images import numbered_instances
from maskrcnn_benchmark.data.formats.writing import Destination, Instance
from maskrcnn_benchmark.data.media.calibration import Calibration
from maskrcnn_benchmark.data.media.images import read_calibration
from maskrcnn_benchmark.data.outlines import Ring, clockwise, trace
from maskrcnn_benchmark.data.rle import Window

_Polygon = list[Ring]
"""The outer ring, and then the ring of each hole."""


def write_geojson(destination: Destination) -> None:
    """Write a feature collection for each image: on a GeoTIFF's map, or else in pixels."""
    for split, items in destination.splits.items():
        for item in items:
            calibration = read_calibration(item.table.image_path(item.row), item.size)
            collection: dict[str, object] = {"type": "FeatureCollection"}
            if calibration.epsg:
                name = f"urn:ogc:def:crs:EPSG::{calibration.epsg}"
                collection["crs"] = {"type": "name", "properties": {"name": name}}
            elif calibration.to_map is not None:
                destination.lose("coordinate systems have no EPSG code: set each layer's in QGIS")
            features = []
            for number, instance in numbered_instances(item):
                features.append(_feature(number, instance, calibration))
                if instance.keypoints[:, 2].any():
                    destination.lose("objects lost their keypoints")
            collection["features"] = features
            destination.write(f"{split}/{item.stem}.geojson", json.dumps(collection) + "\n")


def _feature(number: int, instance: Instance, calibration: Calibration) -> dict[str, object]:
    """One object, with plain properties for QGIS and nested ones for QuPath."""
    polygons = [
        [_positions(calibration.on_map(ring), is_hole=n > 0) for n, ring in enumerate(polygon)]
        for polygon in _polygons_of(instance)
    ]
    geometry: dict[str, object] = {"type": "MultiPolygon", "coordinates": polygons}
    if len(polygons) == 1:
        geometry = {"type": "Polygon", "coordinates": polygons[0]}
    properties: dict[str, object] = {
        "number": number,
        "class": instance.name,
        "objectType": "annotation" if instance.score is None else "detection",
        "classification": {"name": instance.name},
    }
    if instance.score is not None:
        properties |= {"score": instance.score, "measurements": {"score": instance.score}}
    if instance.is_crowd:
        properties["crowd"] = True
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def _polygons_of(instance: Instance) -> list[_Polygon]:
    """An object's own polygons, or the outlines of its pixels, or else its box at its angle."""
    if instance.polygons:
        return [[np.array(polygon).reshape(-1, 2)] for polygon in instance.polygons]
    if not instance.has_pixels:
        return [[np.array(instance.rotated_box)]]
    mask, x0, y0 = instance.window()
    # Parts that meet only at a corner are traced apart, since a valid ring never touches itself.
    count, parts, bounds, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)
    polygons = []
    for part in range(1, count):
        left, top, width, height = bounds[part, :4].tolist()
        inside = parts[top : top + height, left : left + width] == part
        rings = trace(Window(inside, x0 + left, y0 + top))
        polygons.append(sorted(rings, key=lambda ring: ring[:, 0].min()))
    return polygons


def _positions(ring: Ring, is_hole: bool) -> list[list[float]]:
    """A closed ring in GeoJSON's direction: with y up, only a hole runs clockwise."""
    ring = clockwise(ring)  # That is on a screen, where y runs down.
    positions: list[list[float]] = (ring[::-1] if is_hole else ring).tolist()
    return [*positions, positions[0]]
