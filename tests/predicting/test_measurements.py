"""Measurements, label images and GeoJSON. Recorded from scikit-image 0.26 and rasterio 1.4.4."""

import csv
import json

import cv2
import numpy as np
import pytest
import tifffile
import torch
from measuring import BANDS, MAPS, MASKS, SIZE, geo_tags
from PIL import Image

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.formats import label_images
from maskrcnn_benchmark.data.formats.provenance import with_provenance
from maskrcnn_benchmark.data.formats.survey import survey
from maskrcnn_benchmark.data.media import images
from maskrcnn_benchmark.data.media.calibration import Calibration
from maskrcnn_benchmark.data.media.images import read_calibration
from maskrcnn_benchmark.data.rle import rasterise
from maskrcnn_benchmark.modeling.detector import name_classes
from maskrcnn_benchmark.predicting.measurements import measure
from maskrcnn_benchmark.structures.bounding_box import ContinuousBoxList
from maskrcnn_benchmark.structures.classes import Classes

# area, centroid (row, column), axis_major_length, axis_minor_length, orientation, perimeter
REGIONPROPS = [
    [284, 18.61972, 20.33099, 29.81075, 12.12083, 1.04391, 69.35534],
    [524, 20.24046, 65.75954, 35.81408, 22.84009, -0.3214, 125.05382],
    [213, 54.51643, 7.97183, 31.85013, 17.25243, -1.26647, 70.87006],
    [17, 47.0, 49.0, 27.71281, 0.0, 0.7854, 21.2132],
]
INTENSITY_MEANS = np.add.outer([8896.127, 23846.885, 23441.906, 30870.0], 5000 * np.arange(5))
# area and both axes, with spacing=(0.25, 0.5)
SPACED = [[35.5, 13.60764, 3.31919], [65.5, 12.61405, 8.10601], [26.625, 15.50899, 4.42882]]
# The EPSG code, and `xy` of the first mask's centroid and of the corner of row 5, column 10.
RASTERIO = {
    "utm": (32633, [500008.41549295775, 4099997.2200704226], [500003.0, 4100000.75]),
    "points": (32633, [500008.16549295775, 4099997.3450704226], [500002.75, 4100000.875]),
    "turned": (32633, [500013.71830985916, 4099998.6514084507], [500005.15, 4100001.05]),
    "feet": (2263, [500008.41549295775, 4099997.2200704226], [500003.0, 4100000.75]),
    "web": (3857, [500008.41549295775, 4099997.2200704226], [500003.0, 4100000.75]),
    "degrees": (4326, [13.400208309859154, 52.4998088028169], [13.4001, 52.49995]),
}
GREY = (BANDS[..., 0] // 256).astype(np.uint8)


class Fixed(torch.nn.Module):
    """Finds its `masks` in any image, best first, in alternating classes."""

    masks = MASKS
    has_masks = True

    def forward(self, images):
        bounds = np.array([cv2.boundingRect(mask.view(np.uint8)) for mask in self.masks])
        found = ContinuousBoxList(bounds.reshape(-1, 2, 2).cumsum(1).reshape(-1, 4), SIZE)
        found.add_field("labels", torch.arange(len(found)) % 2 + 1)
        found.add_field("scores", torch.linspace(0.9, 0.6, len(found)))
        if self.has_masks:
            found.add_field("mask", torch.from_numpy(self.masks)[:, None])
        return [found]


@pytest.fixture
def model():
    name_classes(made := Fixed(), Classes(("cell", "débris"), (1, 2)))
    return made


def detector_of(model, *words):
    settings = ["MODEL.DEVICE", "cpu", "INPUT.MIN_SIZE_TEST", 64, "MODEL.MASK_ON", model.has_masks]
    return Detector(load_config(None, [*settings, *words]), model)


@pytest.fixture
def predict(maskrcnn, model, monkeypatch, tmp_path):
    """From `in` to `out`. The result is the rows of objects.csv, or the text of an error."""
    monkeypatch.setattr(Detector, "load", lambda _, words, **__: detector_of(model, *words))
    (tmp_path / "in").mkdir()
    (tmp_path / "m").touch()

    def run(*words):
        code, text = maskrcnn(
            "predict", tmp_path / "m", tmp_path / "in", "--output", tmp_path / "out", *words
        )
        if code:
            return text
        with open(tmp_path / "out/objects.csv", encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))

    return run


def columns(rows, *names):
    return np.array([[row[name] for name in names] for row in rows])


DEEP = ("INPUT.CHANNELS", "(2,)", "INPUT.INTENSITY_RANGE", "(0, 60000)")


@pytest.mark.parametrize("by_window", [False, True])
def test_measurements_equal_regionprops(predict, tmp_path, monkeypatch, by_window):
    if by_window:
        monkeypatch.setattr(images, "_MOST_VALUES", 0)
        monkeypatch.setattr("maskrcnn_benchmark.predicting.measurements._VALUES_AT_ONCE", 500)
    metadata = {"axes": "CYX", "PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm"}
    metadata["PhysicalSizeY"] = 0.25
    tifffile.imwrite(tmp_path / "in/a.ome.tif", BANDS.transpose(2, 0, 1), metadata=metadata)
    rows = predict(*DEEP)
    assert list(rows[0])[3:10] == ["class", "score", "x", "y", "width", "height", "area"]
    names = "area", "centroid_y", "centroid_x", "major_axis", "minor_axis", "axis_angle"
    found = columns(rows, *names, "perimeter")
    found[:, 1:3] -= 0.5
    found[:, 5] = np.radians((180 - found[:, 5]) % 180 - 90)
    assert found == pytest.approx(np.array(REGIONPROPS), abs=1e-4)
    means = columns(rows, *(f"mean_{n}" for n in range(1, 6)))
    assert means == pytest.approx(INTENSITY_MEANS, abs=0.01)
    sizes = columns(rows[:3], "physical_area", "physical_major_axis", "physical_minor_axis")
    assert sizes == pytest.approx(np.array(SPACED), abs=1e-4)
    assert (rows[0]["unit"], rows[0]["physical_perimeter"]) == ("µm", "")


def test_each_image_fills_the_columns_that_it_has(predict, tmp_path):
    Image.fromarray(np.dstack([GREY, GREY // 2, GREY * 0, GREY])).save(tmp_path / "in/a.png")
    options = {"imagej": True, "resolution": (4, 4), "metadata": {"unit": "um", "axes": "TYX"}}
    tifffile.imwrite(tmp_path / "in/b.tif", np.stack([GREY, GREY // 2]), **options)
    photo, first, second = predict()[::4]
    means = [GREY[MASKS[0]].mean(), (GREY // 2)[MASKS[0]].mean()]
    assert [photo["mean_1"], photo["mean_2"], photo["mean_3"]] == pytest.approx([*means, 0])
    assert [first["mean_1"], second["mean_1"]] == pytest.approx(means)
    assert (
        "mean_4" not in photo and photo["unit"] == photo["physical_area"] == first["mean_2"] == ""
    )
    assert second["physical_perimeter"] == pytest.approx(REGIONPROPS[0][6] / 4)


def test_a_box_has_means_without_missing_data_and_no_shape(predict, model, tmp_path):
    model.has_masks = False
    values = BANDS[..., :2].copy()
    values[:15] = 7
    tags = [(42113, "s", 0, "7")]
    tifffile.imwrite(tmp_path / "in/a.tif", values, planarconfig="contig", extratags=tags)
    row = predict(*DEEP)[0]
    x, y, width, height = (int(row[name]) for name in ("x", "y", "width", "height"))
    assert y < 15 and row["mean_1"] == pytest.approx(
        values[15 : y + height, x : x + width, 0].mean()
    )
    assert (row["centroid_x"], row["major_axis"], row["perimeter"]) == (x + width / 2, "", "")
    assert "predicts no masks" in predict("--draw", "outlines")


@pytest.mark.parametrize(
    "options, size",
    [
        ({"resolution": (300, 300), "resolutionunit": "inch"}, None),
        ({"resolution": (28.35, 28.35), "resolutionunit": "centimeter"}, None),
        ({"resolution": (20_000, 40_000), "resolutionunit": "centimeter"}, (0.5, 0.25, "µm")),
        ({"description": "Aperio Image Library|AppMag = 20|MPP = 0.499"}, (0.499, 0.499, "µm")),
        ({"imagej": True, "resolution": (2, 2), "metadata": {"unit": "mm"}}, (500, 500, "µm")),
        ({"imagej": True, "resolution": (2, 2), "metadata": {"unit": "pixel"}}, None),
        ({"ome": True, "metadata": {"PhysicalSizeX": "x", "PhysicalSizeY": 1}}, None),
        ({"extratags": MAPS["turned"]}, (0.5, 0.5, "m")),
        ({"extratags": MAPS["feet"]}, (0.1524003, 0.07620015, "m")),
        ({"extratags": MAPS["web"]}, None),
        ({"extratags": MAPS["degrees"]}, None),
    ],
)
def test_only_a_true_pixel_size_is_taken(tmp_path, options, size):
    tifffile.imwrite(tmp_path / "a.tif", GREY, **options)
    found = read_calibration(tmp_path / "a.tif", SIZE).pixel_size
    assert found is None if size is None else tuple(found) == pytest.approx(size)


@pytest.mark.parametrize("tag", range(1, 9))
def test_a_turned_picture_keeps_each_pixel_in_its_place_on_the_map(tmp_path, tag):
    stored = np.zeros_like(GREY)
    stored[5, 10] = 255
    tifffile.imwrite(path := tmp_path / "a.tif", stored, extratags=[*MAPS["utm"], (274, 3, 1, tag)])
    upright = images.read_image(path)[..., 0]
    calibration = read_calibration(path, upright.shape[::-1])
    centre = np.argwhere(upright)[0, ::-1] + 0.5
    assert calibration.on_map(centre).tolist() == [500003.25, 4100000.625]
    assert calibration.pixel_size.width == (0.25 if tag > 4 else 0.5)


@pytest.mark.parametrize(
    ("epsg", "size"), [(32633, (2, 2, "m")), (25832, (2, 2, "m")), (2263, None)]
)
def test_a_utm_zone_is_in_metres_where_the_file_names_no_unit(tmp_path, epsg, size):
    tags = geo_tags(((2, 2, 0), (0, 0, 0, 500_000, 4_100_000, 0)), {1024: 1, 3072: epsg})
    tifffile.imwrite(tmp_path / "a.tif", GREY, extratags=tags)
    assert read_calibration(tmp_path / "a.tif", SIZE).pixel_size == size


def test_map_coordinates_equal_rasterios(predict, model, tmp_path):
    model.masks = np.concatenate([MASKS[:1], np.zeros_like(MASKS[:1])])
    model.masks[1, 5:9, 10:12] = True
    for name, tags in MAPS.items():
        tifffile.imwrite(tmp_path / f"in/{name}.tif", GREY, extratags=tags)
    rows = {row["file_name"]: row for row in predict("--format", "geojson")[::2]}
    for name, (epsg, centroid, corner) in RASTERIO.items():
        row = rows[f"{name}.tif"]
        assert [row["map_x"], row["map_y"]] == pytest.approx(centroid, rel=1e-11)
        collection = json.loads((tmp_path / f"out/train/{name}.geojson").read_bytes())
        assert collection["crs"]["properties"]["name"] == f"urn:ogc:def:crs:EPSG::{epsg}"
        (ring,) = collection["features"][1]["geometry"]["coordinates"]
        assert len(ring) == 5 and pytest.approx(corner, rel=1e-13) in ring


def test_geojson_in_pixels_has_each_part_and_hole(predict, tmp_path):
    Image.fromarray(GREY).save(tmp_path / "in/a.png")
    predict("--format", "geojson")
    collection = json.loads((tmp_path / "out/train/a.geojson").read_bytes())
    assert "crs" not in collection
    ring_counts = [[1], [2], [1, 1], [1] * 17]
    for feature, mask, counts in zip(collection["features"], MASKS, ring_counts, strict=True):
        polygons = feature["geometry"]["coordinates"]
        if feature["geometry"]["type"] == "Polygon":
            polygons = [polygons]
        rings = [ring for polygon in polygons for ring in polygon]
        assert list(map(len, polygons)) == counts and all(ring[0] == ring[-1] for ring in rings)
        assert sum(cv2.contourArea(np.float32(ring), oriented=True) for ring in rings) == mask.sum()
        assert np.array_equal(sum(rasterise([np.ravel(r).tolist()], SIZE) for r in rings) % 2, mask)
    properties = collection["features"][1]["properties"]
    assert properties["classification"] == {"name": "débris"}
    assert (properties["number"], properties["objectType"], properties["score"]) == (
        2,
        "detection",
        0.8,
    )


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_label_images_give_a_pixel_one_owner_and_are_read_back(
    maskrcnn, predict, model, monkeypatch, tmp_path, suffix
):
    if suffix == "tif":
        monkeypatch.setattr(label_images, "MOST_PNG_PIXELS", 0)
        monkeypatch.setattr(label_images, "_TILE", 48)
    hidden = MASKS[0] & np.roll(MASKS[0], 3, 1)
    model.masks = np.stack([MASKS[0], hidden, np.roll(MASKS[0], 9, 1), *MASKS[1:3]])
    expected = np.where(model.masks.any(0), model.masks.argmax(0) + 1, 0)
    Image.fromarray(GREY).save(tmp_path / "in/a.png")
    predict("--format", "masks")
    written = np.asarray(Image.open(tmp_path / f"out/train/instances/a.{suffix}"))
    assert written.dtype == np.uint16 and np.array_equal(written, expected)
    code, text = maskrcnn(
        "convert", tmp_path / "out", "--format", "masks", "--output", tmp_path / "2"
    )
    assert code == 0, text
    for folder in ("out", "2"):
        (source,) = survey(tmp_path / folder).sources
        table = with_provenance(source.table)
        assert table.classes.names == ("cell", "débris") and table.is_prelabelled().all()
        assert table.labels.tolist() == [1, 1, 2, 1] and not table.repairs
        assert table.areas.tolist() == [(expected == n).sum() for n in (1, 3, 4, 5)]


def test_boxes_become_geojson_but_no_label_images(maskrcnn, predict, model, tmp_path):
    model.has_masks = False
    Image.fromarray(GREY).save(tmp_path / "in/a.png")
    assert "predicts no masks" in predict("--format", "masks")
    predict("--format", "coco")
    convert = "convert", tmp_path / "out", "--output", tmp_path / "2", "--format"
    code, text = maskrcnn(*convert, "masks")
    assert code == 2 and "No object has a mask" in text
    assert maskrcnn(*convert, "geojson")[0] == 0
    feature = json.loads((tmp_path / "2/train/a.geojson").read_bytes())["features"][3]
    assert feature["geometry"]["coordinates"] == [
        [[41, 39], [58, 39], [58, 56], [41, 56], [41, 39]]
    ]


def test_a_rotated_box_is_measured_and_written_by_its_corners(maskrcnn, tmp_path):
    corners = [[30, 10], [50, 30], [40, 40], [20, 20]]
    record = {"bbox": [20, 10, 30, 30], "obb": np.ravel(corners).tolist()}
    values = rasterise([record["obb"]], SIZE)[..., None] * 9
    measured = measure([record], values, Calibration())
    assert list(measured.cells(["centroid_x", "centroid_y", "mean_1"])) == [[35, 25, 9]]
    for folder in ("images", "labelTxt"):
        (tmp_path / "in" / folder).mkdir(parents=True)
    Image.fromarray(GREY).save(tmp_path / "in/images/a.png")
    (tmp_path / "in/labelTxt/a.txt").write_text("30 10 50 30 40 40 20 20 car 0\n")
    code, text = maskrcnn(
        "convert", tmp_path / "in", "--format", "geojson", "--output", tmp_path / "2"
    )
    assert code == 0, text
    (feature,) = json.loads((tmp_path / "2/train/a.geojson").read_bytes())["features"]
    assert sorted(feature["geometry"]["coordinates"][0][:4]) == sorted(corners)


def test_crops_can_keep_every_channel_and_the_depth(model, tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", BANDS, planarconfig="contig")
    detector = detector_of(model, *DEEP)
    x, y, width, height = cv2.boundingRect(MASKS[1].view(np.uint8))
    expected = (BANDS * MASKS[1, ..., None])[y : y + height, x : x + width]
    for found in (detector.predict(path), detector.predict(BANDS), *detector.stream(path)):
        (crop,) = found[1].crops(masked=True, original=True)
        assert crop.dtype == np.uint16 and np.array_equal(crop, expected)
        assert found.crops()[1].dtype == np.uint8


def test_one_flag_chooses_what_is_drawn(predict, model, tmp_path):
    Image.fromarray(GREY * 0).save(tmp_path / "in/a.png")
    predict("--draw", "fills")
    assert np.array_equal(np.asarray(Image.open(tmp_path / "out/a.png")).any(2), MASKS.any(0))
    assert "no part 'names'" in predict("--draw", "boxes,names")
