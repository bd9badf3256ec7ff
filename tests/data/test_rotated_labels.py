"""Rotated boxes are read by each format's own convention, and survive every round trip."""

import json
import math

import numpy as np
import pytest
import torch
from layout_writers import write
from PIL import Image

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.catalog import build_dataset
from maskrcnn_benchmark.data.formats import cache
from maskrcnn_benchmark.data.formats.coco import read_coco
from maskrcnn_benchmark.data.formats.saving import write_data_set
from maskrcnn_benchmark.data.formats.survey import survey
from maskrcnn_benchmark.data.formats.writing import Destination
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import name_classes
from maskrcnn_benchmark.structures.bounding_box import ContinuousBoxList
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.rotated_boxes import RotatedBoxes

SIZE = 100, 60
CORNERS = [[37, 14], [69, 38], [63, 46], [31, 22]]
"""A box of 40 by 10 around (50, 30), whose long side points right and down."""
FLAT = np.ravel(CORNERS).tolist()
RADIANS = math.atan2(3, 4)
DEGREES = math.degrees(RADIANS)
UPRIGHT = [[2, 3], [12, 3], [12, 9], [2, 9]]
HOLDING = ["dota", "yolo-obb", "coco", "cvat", "label-studio", "labelme"]


def image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", SIZE, "grey").save(path)


def words(numbers):
    return " ".join(map(str, np.ravel(numbers)))


def tables(folder):
    with cache.reading_once():
        sources = survey(folder).sources
        for source in sources:
            if source.table is None:
                raise InputError(source.error)
        return [source.table for source in sources]


def corners_in(table):
    assert table.is_rotated
    return table.vertices.reshape(len(table.labels), 4, 2)


def coco(*objects):
    common = {"image_id": 1, "category_id": 1, "iscrowd": 0, "area": 400}
    return {
        "images": [{"id": 1, "file_name": "a.png", "width": SIZE[0], "height": SIZE[1]}],
        "categories": [{"id": 1, "name": "ship"}],
        "annotations": [common | one | {"id": n} for n, one in enumerate(objects, 1)],
    }


def coco_with(**rotated):
    return "instances.json", coco(rotated, {"bbox": [2, 3, 10, 6], "area": 60})


def voc_with(rotated):
    upright = "<bndbox><xmin>3</xmin><ymin>4</ymin><xmax>12</xmax><ymax>9</ymax></bndbox>"
    objects = "".join(f"<object><name>ship</name>{box}</object>" for box in (rotated, upright))
    return "a.xml", f"<annotation>{objects}</annotation>"


def cvat(*shapes):
    return f"""<annotations><image name="a.png" width="100" height="60">{"".join(shapes)}
        </image></annotations>"""


def label_studio(*boxes):
    names = "x", "y", "width", "height", "rotation"
    values = [dict(zip(names, box)) | {"rectanglelabels": ["ship"]} for box in boxes]
    results = [{"type": "rectanglelabels", "value": value} for value in values]
    return [{"annotations": [{"result": results}], "data": {"image": "a.png"}}]


def labelme_with(kind):
    shapes = (kind, CORNERS), ("rectangle", UPRIGHT[::2])
    listed = [{"label": "ship", "shape_type": type, "points": points} for type, points in shapes]
    return "a.json", {"shapes": listed}


CVAT_ROTATED = f'<box label="ship" xtl="30" ytl="25" xbr="70" ybr="35" rotation="{DEGREES}"/>'
CVAT_UPRIGHT = '<box label="ship" xtl="2" ytl="3" xbr="12" ybr="9"/>'
CVAT_POLYGON = '<polygon label="ship" points="2,3;12,3;12,9;7,9;2,9"/>'
FILES = {
    "DOTA": ("a.txt", f"gsd:0.3\r\n{words(CORNERS)} ship 0\r\n\r\n{words(UPRIGHT)}\tship"),
    "DOTA with numbers for names": ("a.txt", f"{words(CORNERS)} 1 0\n{words(UPRIGHT)} 1 0"),
    "YOLO": ("a.txt", f"0 {words(np.divide(CORNERS, SIZE))}\n0 0.07 0.1 0.1 0.1"),
    "roLabelImg": voc_with(
        f"<robndbox><cx>50</cx><cy>30</cy><w>40</w><h>10</h><angle>{RADIANS}</angle></robndbox>"
    ),
    "CVAT's VOC": voc_with(
        "<bndbox><xmin>31</xmin><ymin>26</ymin><xmax>70</xmax><ymax>35</ymax></bndbox><attributes>"
        f"<attribute><name>rotation</name><value>{DEGREES}</value></attribute></attributes>"
    ),
    "detectron2": coco_with(bbox=[50, 30, 40, 10, -DEGREES]),
    "ODTK": coco_with(bbox=[30, 25, 40, 10, RADIANS], segmentation=CORNERS),
    "five numbers and a polygon": coco_with(bbox=[50, 30, 40, 10, RADIANS], segmentation=[FLAT]),
    "CVAT's COCO": coco_with(bbox=[30, 25, 40, 10], attributes={"rotation": DEGREES}),
    "CVAT": ("annotations.xml", cvat(CVAT_ROTATED, CVAT_UPRIGHT)),
    "Label Studio": (
        "export.json",
        label_studio((37, 14 / 0.6, 40, 10 / 0.6, DEGREES), (2, 5, 10, 10, 0)),
    ),
    "X-AnyLabeling": labelme_with("rotation"),
    "labelme": labelme_with("oriented_rectangle"),
}


@pytest.mark.parametrize("form", FILES)
def test_each_convention_gives_the_same_corners(tmp_path, form):
    name, content = FILES[form]
    image(tmp_path / "a.png")
    write(tmp_path / name, content)
    (table,) = tables(tmp_path)
    np.testing.assert_allclose(corners_in(table), [CORNERS, UPRIGHT], atol=1e-6)
    np.testing.assert_allclose(table.boxes, [[31, 14, 38, 32], [2, 3, 10, 6]], atol=1e-6)
    np.testing.assert_allclose(table.areas, [400, 60])
    assert not table.repairs and table.select(np.array([0])).is_rotated


def test_rolabelimgs_classes_are_not_taken_for_vocs(tmp_path):
    image(tmp_path / "JPEGImages/a.png")
    write(tmp_path / "Annotations/a.xml", FILES["roLabelImg"][1].replace("ship", "Car"))
    write(tmp_path / "ImageSets/Main/train.txt", "a")
    assert tables(tmp_path)[0].classes.names == ("Car",)


def test_a_cached_table_is_still_rotated(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MIN_BYTES", 0)
    monkeypatch.setenv("MASKRCNN_CACHE", str(tmp_path / "cache"))
    write(tmp_path / "a.json", coco({"obb": FLAT}))
    read_coco(tmp_path / "a.json")
    stored = cache.cached(tmp_path / "a.json", lambda: pytest.fail("It was read again."))
    assert corners_in(stored).tolist() == [CORNERS]


def test_angles_that_may_be_radians_are_refused(tmp_path):
    write(tmp_path / "a.json", coco({"bbox": [50, 30, 40, 10, 0.5]}))
    with pytest.raises(InputError, match="a.json.*radians.*bbox_mode"):
        read_coco(tmp_path / "a.json")
    write(tmp_path / "a.json", coco({"bbox": [50, 30, 40, 10, 0.5], "bbox_mode": 4}))
    first, second, *_ = corners_in(read_coco(tmp_path / "a.json"))[0]
    assert second[1] - first[1] == pytest.approx(-40 * math.sin(math.radians(0.5)))


def test_the_more_common_of_masks_and_rotated_boxes_decides(tmp_path):
    image(tmp_path / "a.png")
    write(tmp_path / "annotations.xml", cvat(CVAT_ROTATED, CVAT_POLYGON))
    (table,) = tables(tmp_path)
    assert not table.is_rotated and table.has_mask().tolist() == [False, True]
    assert len(table.polygons(1)[0]) == 10 and "among masks" in table.repairs[0]
    other = CVAT_ROTATED.replace('"30"', '"31"')
    write(tmp_path / "annotations.xml", cvat(CVAT_ROTATED, CVAT_POLYGON, other))
    (table,) = tables(tmp_path)
    assert sorted(corners_in(table)[1].round(3).tolist()) == sorted(UPRIGHT)
    assert "among rotated boxes" in table.repairs[0]


@pytest.mark.parametrize("line", ["1 2 3 4 5 6 7 ship 0", f"{words(CORNERS)} ship 0.93"])
def test_a_wrong_line_of_dota_is_named(tmp_path, line):
    image(tmp_path / "a.png")
    write(tmp_path / "a.txt", f"{words(CORNERS)} ship 0\n{line}")
    with pytest.raises(InputError, match="a.txt, line 2"):
        tables(tmp_path)


def test_corners_out_of_order_are_not_taught(tmp_path):
    image(tmp_path / "a.png")
    write(tmp_path / "a.txt", f"{words(CORNERS)} ship 1\n2 3 12 3 2 9 12 9 ship 0")
    (table,) = tables(tmp_path)
    assert corners_in(table).tolist() == [CORNERS] and table.crowd.tolist() == [True]
    assert table.incomplete == ("a.png",) and "out of order" in table.repairs[0]


def test_roboflows_dota_has_a_data_yaml_and_empty_files(maskrcnn, tmp_path):
    for split in "train", "valid":
        for name, text in ("a", ""), ("b", f"{words(CORNERS)} ship 0"):
            image(tmp_path / f"{split}/images/{split}{name}.png")
            write(tmp_path / f"{split}/labelTxt/{split}{name}.txt", text)
    write(tmp_path / "data.yaml", "train: train/images\nval: valid/images\nnames: [tug, ship]")
    found = [(len(t), t.classes.names, corners_in(t).tolist()) for t in tables(tmp_path)]
    assert found == [(2, ("tug", "ship"), [CORNERS])] * 2
    sets = json.loads(maskrcnn("check", tmp_path, "--json")[1])["sets"]
    assert [(one["contents"]["rotated"], one["contents"]["masks"]) for one in sets] == [(1, 0)] * 2


def test_a_split_of_upright_boxes_is_rotated_as_its_training_set_is(tmp_path):
    for name in "train", "val", "other/val":
        box = [50, 30, 40, 10, 30] if name == "train" else [2, 3, 10, 6]
        write(tmp_path / f"{name}.json", coco({"bbox": box}))
    cfg = load_config(None, ["MODEL.ROTATED_ON", True])
    cfg = cfg.replaced({"DATASETS.TRAIN": [str(tmp_path / "train.json")]})
    split = build_dataset(cfg, str(tmp_path / "val.json"), False)
    assert corners_in(split.table).tolist() == [UPRIGHT]
    assert not build_dataset(cfg, str(tmp_path / "other/val.json"), False).table.is_rotated


@pytest.fixture
def source(tmp_path):
    """DOTA's labels with boxes at all angles, of which some reach outside the image."""
    rng = np.random.default_rng(0)
    angles = np.radians([0, 90, 180, 270, 45, *rng.uniform(0, 360, 35)])
    halves = rng.uniform(3, 20, (len(angles), 2))
    offsets = halves[:, :1] * [-1, 1, 1, -1] + 1j * halves[:, 1:] * [-1, -1, 1, 1]
    centres = rng.uniform(0, SIZE, (len(angles), 2)) @ [1, 1j]
    points = centres[:, None] + offsets * np.exp(1j * angles)[:, None]
    corners = np.stack([points.real, points.imag], axis=2)
    image(tmp_path / "source/images/a.png")
    write(tmp_path / "source/labelTxt/a.txt", "".join(f"{words(c)} ship 0\n" for c in corners))
    assert corners.min() < -5
    return tmp_path / "source", corners


def converted(maskrcnn, folder, form):
    output = folder.with_name(form)
    code, text = maskrcnn("convert", folder, "--format", form, "--output", output)
    assert code == 0, text
    return tables(output)[0], text


def test_check_calls_them_rotated_and_repairs_nothing(maskrcnn, source):
    code, text = maskrcnn("check", source[0], "--strict")
    assert code == 0 and "40 objects, up to 40 in an image: all rotated boxes, 0 crowds" in text


@pytest.mark.parametrize("form", HOLDING)
def test_corners_survive_a_round_trip(maskrcnn, source, form):
    folder, corners = source
    table, text = converted(maskrcnn, folder, form)
    assert np.abs(corners_in(table) - corners).max() < 0.001
    assert "Not kept" not in text and not table.repairs


def test_geojson_has_the_corners(tmp_path, source):
    folder, corners = source
    (table,) = tables(folder)
    write_data_set(Destination(tmp_path / "out", {"train": [table]}, table.classes), "geojson")
    (file,) = (tmp_path / "out").rglob("*.geojson")
    features = json.loads(file.read_text("utf-8"))["features"]
    rings = np.array([feature["geometry"]["coordinates"][0][:4] for feature in features])
    assert np.abs(np.sort(rings, axis=1) - np.sort(corners, axis=1)).max() < 0.01


@pytest.mark.parametrize("form", ["yolo", "voc"])
def test_other_formats_name_the_loss(maskrcnn, source, form):
    table, text = converted(maskrcnn, source[0], form)
    assert "Not kept: 40 rotated boxes became the upright boxes" in text
    assert len(table.labels) == 40 and not table.has_mask().any()


@pytest.mark.parametrize("form", HOLDING)
def test_other_quadrilaterals_are_kept_or_named(maskrcnn, tmp_path, form):
    askew = [[10, 10], [50, 14], [44, 40], [12, 30]]
    image(tmp_path / "source/a.png")
    write(tmp_path / "source/a.txt", f"{words(askew)} ship 0\n{words(CORNERS[::-1])} ship 0")
    table, text = converted(maskrcnn, tmp_path / "source", form)
    first, anticlockwise = corners_in(table).round(3).tolist()
    assert sorted(anticlockwise) == sorted(CORNERS)
    draws_rectangles = form in ("cvat", "label-studio")
    assert ("Not kept: 1 rotated boxes with corners that" in text) == draws_rectangles
    assert (first == askew) != draws_rectangles


@pytest.mark.parametrize("form", ["dota", "yolo-obb"])
def test_masks_become_the_smallest_rotated_boxes(maskrcnn, tmp_path, form):
    content = coco({"bbox": [31, 14, 38, 32], "segmentation": [[*FLAT, 40, 22]]})
    content["categories"][0]["name"] = "cargo ship"
    image(tmp_path / "source/a.png")
    write(tmp_path / "source/instances.json", content)
    table, text = converted(maskrcnn, tmp_path / "source", form)
    assert sorted(corners_in(table)[0].round(2).tolist()) == sorted(CORNERS)
    assert "1 masks became the smallest rotated boxes" in text
    assert table.classes.names == ("cargo-ship" if form == "dota" else "cargo ship",)
    assert ("became hyphens" in text) == (form == "dota")


class OneShip(torch.nn.Module):
    """A model that finds a rotated box which reaches out of the image."""

    corners = np.subtract([CORNERS], (35, 0))

    def forward(self, images):
        found = ContinuousBoxList([(0, 14, 34, 46)], SIZE)
        found.add_field("labels", torch.tensor([1]))
        found.add_field("scores", torch.tensor([0.9]))
        found.add_field("obb", RotatedBoxes(torch.tensor(self.corners).float(), SIZE))
        return [found]


@pytest.mark.parametrize("form", HOLDING)
def test_prelabels_keep_their_corners(maskrcnn, monkeypatch, tmp_path, form):
    model = OneShip()
    name_classes(model, Classes(("ship",), (1,)))
    sizes = ["INPUT.MIN_SIZE_TEST", min(SIZE), "INPUT.MAX_SIZE_TEST", max(SIZE)]
    detector = Detector(load_config(None, ["MODEL.DEVICE", "cpu", *sizes]), model)
    monkeypatch.setattr(Detector, "load", lambda *_, **__: detector)
    image(tmp_path / "a.png")
    options = "--output", tmp_path / "out", "--format", form
    code, text = maskrcnn("predict", "stub://", tmp_path / "a.png", *options)
    assert code == 0 and "Not kept" not in text, text
    (table,) = tables(tmp_path / "out")
    assert np.abs(corners_in(table) - model.corners).max() < 0.01
    assert table.is_prelabelled().all()
