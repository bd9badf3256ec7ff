"""True geometry goes through tracing, rasterising and every writer, and comes back without bias."""

import json
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import torch
from layout_writers import write
from PIL import Image

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.formats import WRITERS
from maskrcnn_benchmark.data.formats.survey import survey
from maskrcnn_benchmark.data.outlines import as_polygons, simplified, trace
from maskrcnn_benchmark.modeling.detector import name_classes
from maskrcnn_benchmark.structures.bounding_box import ContinuousBoxList
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.keypoint import predicted_keypoints

SIDES = [8, 13, 32, 200]
KINDS = ["disc", "square", "bar", "ring", "pair"]
CELL = 310
SIZE = CELL * len(KINDS), CELL * len(SIDES) + 7


def true_window(kind, side, rng, x0=0, y0=0):
    """The pixels whose centres lie in a shape, at a random angle and a random place in a pixel."""
    span = 3 * side // 2 + 4
    y, x = np.mgrid[:span, :span] + 0.5
    place = x + 1j * y - complex(*(span / 2 + rng.uniform(-0.5, 0.5, 2)))
    place *= np.exp(1j * rng.choice([0, *rng.uniform(0, np.pi, 2)])) * 2 / side
    along, across = abs(place.real), abs(place.imag)
    masks = {
        "disc": abs(place) < 1,
        "square": (along < 1) & (across < 1),
        "bar": (along < 1) & (across < 3 / side),
        "ring": (abs(place) < 1) & (abs(place) > 0.4),
        "pair": (along < 1) & (along > 0.3) & (across < 0.6),
    }
    return rle.Window(masks[kind], x0, y0)


def true_windows():
    rng = np.random.default_rng(0)
    return [
        true_window(kind, side, rng, CELL * column, CELL * row)
        for row, side in enumerate(SIDES)
        for column, kind in enumerate(KINDS)
    ]


def true_polygon(side, rng):
    angles = (np.arange(7) + rng.random(7)) * 2 * np.pi / 7
    return side / 2 * np.stack([np.cos(angles), np.sin(angles)], 1) + side + rng.random(2)


def pixel_moments(window):
    """The area, and the x and y of the centre."""
    y, x = np.nonzero(window.mask)
    return np.array([len(x), x.mean() + 0.5 + window.x0, y.mean() + 0.5 + window.y0])


def polygon_moments(polygons):
    moments = [cv2.moments(np.float32(polygon).reshape(-1, 2)) for polygon in polygons]
    area, x, y = (sum(one[key] for one in moments) for key in ("m00", "m10", "m01"))
    return np.array([area, x / area, y / area])


def filled(polygons, size=SIZE):
    flat = [np.ravel(polygon).tolist() for polygon in polygons]
    return rle.window_of(rle.polygon_lengths(flat, size).cumsum(), size[1])


def errors(found, true):
    """The share by which each area is too large, and the pixels by which each centre is off."""
    found, true = np.array(found), np.array(true)
    return found[:, 0] / true[:, 0] - 1, found[:, 1:] - true[:, 1:]


def lengths_in(table, index):
    if polygons := table.polygons(index):
        return rle.polygon_lengths(polygons, SIZE).tolist()
    return table.run_lengths(index).tolist()


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("kind", KINDS)
def test_traced_polygons_have_their_masks_area_and_centre(kind, side):
    window = true_window(kind, side, np.random.default_rng(side), 17, 40)
    polygons = as_polygons(trace(window))
    assert polygon_moments(polygons) == pytest.approx(pixel_moments(window), abs=1e-6)
    assert pixel_moments(filled(polygons)) == pytest.approx(pixel_moments(window), abs=1e-6)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("kind", KINDS)
def test_simplified_polygons_have_their_masks_area_and_centre(kind, side):
    rng = np.random.default_rng(side)
    windows = [true_window(kind, side, rng) for _ in range(40)]
    true = list(map(pixel_moments, windows))
    outlines = [as_polygons([simplified(ring) for ring in trace(window)]) for window in windows]
    area, centre = errors(list(map(polygon_moments, outlines)), true)
    assert abs(area).max() < 0.005 and abs(centre).max() < 0.05 + side / 2000
    area, centre = errors([pixel_moments(filled(polygons)) for polygons in outlines], true)
    assert abs(area.mean()) < 0.01 and abs(centre.mean(axis=0)).max() < 0.1 + side / 2000


@pytest.mark.parametrize("seed", range(5))
def test_a_ragged_outline_is_simplified_within_a_pixel(seed):
    noise = np.random.default_rng(seed).normal(size=(90, 90))
    mask = cv2.GaussianBlur(noise, None, 0.6 + seed / 2) > 0
    rings = trace(rle.Window(mask, 0, 0))
    polygons = list(map(simplified, rings))
    assert sum(map(len, polygons)) < 0.7 * sum(map(len, rings))
    for ring, polygon in zip(rings, polygons, strict=True):
        distances = [cv2.pointPolygonTest(np.float32(ring), xy, True) for xy in polygon.tolist()]
        assert np.abs(distances).max() < 1
    assert pixel_moments(filled(as_polygons(polygons)))[0] == pytest.approx(mask.sum(), rel=0.01)


@pytest.mark.parametrize("side", SIDES)
def test_filling_polygons_has_no_bias(side):
    rng = np.random.default_rng(side)
    polygons = [[true_polygon(side, rng)] for _ in range(300)]
    found = [pixel_moments(filled(polygon)) for polygon in polygons]
    area, centre = errors(found, list(map(polygon_moments, polygons)))
    assert abs(area.mean()) < 0.01 and abs(centre.mean(axis=0)).max() < 0.1


@pytest.fixture
def convert(maskrcnn, tmp_path):
    """Write one image's objects in a format, and give the table that is read from there."""

    def run(form, objects, **category):
        (tmp_path / "in").mkdir()
        Image.new("L", SIZE).save(tmp_path / "in/a.png")
        content = {
            "images": [{"id": 1, "file_name": "a.png"}],
            "categories": [{"id": 1, "name": "cell"} | category],
            "annotations": [{"image_id": 1, "category_id": 1} | one for one in objects],
        }
        write(tmp_path / "in/a.json", content)
        output = tmp_path / "out"
        code, text = maskrcnn("convert", tmp_path / "in", "--format", form, "--output", output)
        assert code == 0, text
        (source,) = survey(output).sources
        assert len(source.table.labels) == len(objects)
        return source.table

    return run


def as_masks(windows):
    counts = [rle.lengths_of(window, SIZE).tolist() for window in windows]
    return [{"segmentation": {"size": SIZE[::-1], "counts": own}} for own in counts]


def random_boxes(count):
    rng = np.random.default_rng(0)
    return np.hstack([rng.uniform(0, 900, (count, 2)), rng.uniform(8, 200, (count, 2))]).round(2)


@pytest.mark.parametrize("form", WRITERS)
def test_boxes_keep_their_place(convert, form):
    boxes = random_boxes(400)
    table = convert(form, [{"bbox": box} for box in boxes.tolist()])
    corner_errors = (table.boxes - boxes).reshape(-1, 2, 2).cumsum(axis=1)
    is_rounded = form == "voc"
    assert abs(corner_errors).max() < (0.501 if is_rounded else 1e-4)
    assert abs(corner_errors.mean(axis=0)).max() < 0.04


@pytest.mark.parametrize("form", WRITERS)
def test_masks_keep_every_pixel_even_where_they_overlap(convert, form):
    windows = true_windows()
    windows += [window._replace(x0=window.x0 + 3, y0=window.y0 + 2) for window in windows[::3]]
    objects = as_masks(windows)
    table = convert(form, objects)
    for index, (window, one) in enumerate(zip(windows, objects, strict=True)):
        assert lengths_in(table, index) == one["segmentation"]["counts"]
        assert table.areas[index] == pytest.approx(window.mask.sum(), rel=1e-4)
        x, y, width, height = cv2.boundingRect(window.mask.view(np.uint8))
        box = [window.x0 + x, window.y0 + y, width, height]
        assert table.boxes[index] == pytest.approx(box, abs=1e-4)


@pytest.mark.parametrize("form", WRITERS)
def test_polygons_keep_their_vertices(convert, form):
    rng = np.random.default_rng(0)
    polygons = [true_polygon(side, rng) for side in SIDES * 3]
    table = convert(form, [{"segmentation": [one.ravel().tolist()]} for one in polygons])
    assert table.vertices == pytest.approx(np.concatenate(polygons), abs=1e-4)


@pytest.mark.parametrize("form", [form for form in WRITERS if form != "voc"])
def test_keypoints_keep_their_place(convert, form):
    boxes = random_boxes(20)
    places = boxes[:, None, :2] + boxes[:, None, 2:] * [[0.1, 0.3], [0.9, 0.6]]
    points = np.dstack([places, np.tile([2, 1], (len(boxes), 1))])
    objects = [
        {"bbox": box.tolist(), "keypoints": own.ravel().tolist()}
        for box, own in zip(boxes, points, strict=True)
    ]
    table = convert(form, objects, keypoints=["head", "tail"])
    assert table.keypoints == pytest.approx(points, abs=1e-4)


def test_each_tool_gets_the_numbers_of_its_own_convention(convert, maskrcnn, tmp_path):
    """The object is the pixels of columns 10 to 17 and rows 20 to 31, counted from 0."""
    convert("coco", as_masks([rle.Window(np.ones((12, 8), bool), 10, 20)]))
    corners = {(10, 20), (18, 20), (18, 32), (10, 32)}

    def written(form, name):
        maskrcnn("convert", tmp_path / "in", "--format", form, "--output", tmp_path / form)
        return (tmp_path / form / name).read_text()

    points = ElementTree.fromstring(written("cvat", "annotations.xml")).find("image/polygon")
    pairs = [pair.split(",") for pair in points.get("points").split(";")]
    assert {(float(x), float(y)) for x, y in pairs} == corners
    shares = np.array(written("yolo", "labels/train/a.txt").split()[1:], float).reshape(-1, 2)
    assert set(map(tuple, (shares * SIZE).round(3).tolist())) == corners
    # VOC counts from 1, and names the last pixel. So does a labelme mask, which counts from 0.
    box = ElementTree.fromstring(written("voc", "Annotations/a.xml")).find("object/bndbox")
    assert [int(corner.text) for corner in box] == [11, 21, 18, 32]
    (shape,) = json.loads(written("labelme", "train/a.json"))["shapes"]
    assert shape["points"] == [[10, 20], [17, 31]]


class Truthful(torch.nn.Module):
    """A model that finds the true masks, or else true boxes with a keypoint in each."""

    def __init__(self, has_masks):
        super().__init__()
        self.has_masks = has_masks

    def forward(self, images):
        windows = true_windows()
        boxes = [(w.x0, w.y0, w.place[1].stop, w.place[0].stop) for w in windows]
        found = ContinuousBoxList(boxes, SIZE)
        found.add_field("labels", torch.ones(len(found), dtype=torch.long))
        found.add_field("scores", torch.linspace(0.99, 0.9, len(found)))
        if self.has_masks:
            masks = np.zeros((len(found), 1, *SIZE[::-1]), bool)
            for mask, window in zip(masks, windows, strict=True):
                mask[0][window.place] = window.mask
            found.add_field("mask", torch.from_numpy(masks))
        else:
            points = found.bbox[:, None, :2] + 3.25
            found.add_field("keypoints", predicted_keypoints(points, points[..., 0], SIZE))
        return [found]


@pytest.fixture
def prelabel(maskrcnn, monkeypatch, tmp_path):
    def run(form, has_masks):
        model = Truthful(has_masks)
        name_classes(model, Classes(("cell",), (1,)))
        sizes = ["INPUT.MIN_SIZE_TEST", min(SIZE), "INPUT.MAX_SIZE_TEST", max(SIZE)]
        detector = Detector(load_config(None, ["MODEL.DEVICE", "cpu", *sizes]), model)
        monkeypatch.setattr(Detector, "load", lambda *_, **__: detector)
        image, output = tmp_path / "a.png", tmp_path / "out"
        Image.new("L", SIZE).save(image)
        code, text = maskrcnn("predict", "stub://", image, "--output", output, "--format", form)
        assert code == 0, text
        (source,) = survey(output).sources
        return source.table, detector.predict(image)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("form", WRITERS)
def test_prelabels_have_the_area_and_centre_of_what_was_found(prelabel, form):
    table, found = prelabel(form, has_masks=True)
    true = np.array(list(map(pixel_moments, true_windows())))
    outlined = [polygon_moments(as_polygons(rings)) for rings in found.polygons]
    assert outlined == pytest.approx(true, abs=1e-6)
    assert table.areas == pytest.approx(true[:, 0], rel=0.005)
    ends = (np.cumsum(lengths_in(table, index)) for index in range(len(true)))
    area, centre = errors([pixel_moments(rle.window_of(own, SIZE[1])) for own in ends], true)
    assert abs(area.mean()) < 0.01 and abs(centre.mean(axis=0)).max() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("form", [form for form in WRITERS if form != "voc"])
def test_prelabels_have_the_boxes_and_keypoints_that_were_found(prelabel, form):
    table, _ = prelabel(form, has_masks=False)
    boxes = np.array([(w.x0, w.y0, *w.mask.shape[::-1]) for w in true_windows()])
    assert table.boxes == pytest.approx(boxes, abs=1e-3)
    assert table.keypoints[:, 0, :2] == pytest.approx(boxes[:, :2] + 3.25, abs=1e-3)
