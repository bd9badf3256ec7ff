"""Masks with a value for each object, as people keep them, and masks that only look like those."""

import json
import re

import numpy as np
import pytest
from layout_writers import write
from PIL import Image

from maskrcnn_benchmark.data.formats.entries import read_entry
from maskrcnn_benchmark.data.rle import rasterise

BOXES = [[4, 4, 10, 12], [14, 6, 8, 20], [40, 10, 12, 9]]
"""The first two touch."""
XML = "<annotation><size><width>60</width><height>40</height></size>{}</annotation>"


def painted(*values, dtype=np.uint8):
    mask = np.zeros((40, 60, *np.shape(values[0])), dtype)
    for value, (x, y, width, height) in zip(values, BOXES, strict=False):
        mask[y : y + height, x : x + width] = value
    return mask


def palette(mask):
    image = Image.fromarray(mask)
    image.putpalette(np.random.default_rng(0).bytes(768))
    return image


def save(path, content=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        rng = np.random.default_rng(list(str(path).encode()))
        content = rng.integers(256, size=(40, 60, 3), dtype=np.uint8)
    (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(path)


def lay_out(top, masks, image="images/{}.jpg", mask="masks/{}.png"):
    for number, content in enumerate(masks):
        save(top / image.format(number))
        save(top / mask.format(number), content)


def objects(table):
    names = [table.classes.names[label - 1] for label in table.labels]
    return list(zip(names, table.boxes.tolist(), strict=True))


def xml_object(name, x, y, width, height):
    corners = {"xmin": x + 1, "ymin": y + 1, "xmax": x + width, "ymax": y + height}
    box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in corners.items())
    return f"<object><name>{name}</name><bndbox>{box}</bndbox></object>"


@pytest.fixture
def check(maskrcnn, tmp_path):
    """Gives the table of each split, and the findings as text."""

    def run(*settings):
        code, text = maskrcnn("check", tmp_path, "--json", *settings)
        assert code == 0, text
        sets = json.loads(text)["sets"]
        said = [f"{f['what']} {f['cases']}" for found in sets for f in found["findings"]]
        return {found["name"]: read_entry(found["entry"]) for found in sets}, "\n".join(said)

    return run


def bordered(value=255, dtype=np.uint8):
    mask = painted(1, 2, 3, dtype=dtype)
    mask[3, 3:15] = value
    return mask


@pytest.mark.parametrize(
    "mask",
    [
        painted(1, 2, 3),
        painted(85, 170, 255),
        palette(painted(1, 2, 3)),
        palette(bordered()),
        bordered(254),
        bordered(220),
        bordered([254] * 6 + [255] * 6),
        bordered(65534, np.uint16),
        painted(84, 169, 254),
        painted(1, 128, 254),
        painted(1, 2, 300, dtype=np.uint16),
        painted(255, 256, 4000, dtype=np.uint16),
        painted((0, 0, 9), (0, 9, 0), (255, 255, 255)),
        painted((1, 1, 1), (2, 2, 2), (3, 3, 3)),
        painted((0, 0, 9, 255), (0, 9, 0, 255), (9, 0, 0, 255)),
    ],
)
def test_each_value_is_an_object(tmp_path, check, mask):
    lay_out(tmp_path, [mask, painted(0)])
    tables, said = check()
    table = tables["train"]
    assert (len(table), said) == (2, "") and objects(table) == [("object", box) for box in BOXES]
    assert (rasterise(table.segmentation(1, (60, 40)), (60, 40)) == painted(0, 1)).all()


@pytest.mark.parametrize("value", [255, 254, 250, 128])
def test_a_region_to_ignore_is_no_object(tmp_path, check, value):
    lay_out(tmp_path, [painted(1, 2, 3), painted(1, 2), painted(1, 2, value)])
    tables, said = check()
    table = tables["train"]
    assert table.incomplete == ("2.jpg",) and f"value {value}" in said
    assert len(table.labels) == 7


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("PNGImages/FudanPed0{}.png", "PedMasks/FudanPed0{}_mask.png"),
        ("{}.png", "{}_masks.png"),
        ("{}.jpg", "Masks/{}.PNG"),
        ("plant{}_rgb.png", "plant{}_label.png"),
        ("img/image_{}.png", "gt/mask_{}.tif"),
        ("raw/{}.jpg", "labels/{}.jpg.png"),
        ("JPEGImages/clip{}/0.jpg", "Annotations/clip{}/0.png"),
        ("mask_data/train/{}.png", "mask_data/train_masks/{}.png"),
    ],
)
def test_layouts(tmp_path, check, image, mask):
    lay_out(tmp_path, [painted(1), painted(1, 2), painted(1, 2, 3)], image, mask)
    tables, said = check()
    assert np.diff(tables["train"].object_starts).tolist() == [1, 2, 3] and not said
    assert tables["train"].image_path(2) == tmp_path / image.format(2)


@pytest.mark.parametrize("form", ["{split}/{kind}", "{kind}/{split}", "{split}_{kind}"])
def test_splits_with_the_same_names(tmp_path, check, form):
    for split, mask in ("train", painted(1, 2)), ("val", painted(1)):
        places = (form.format(split=split, kind=kind) + "/{}.png" for kind in ("images", "masks"))
        lay_out(tmp_path, [mask] * 2, *places)
    tables, said = check()
    assert {name: len(table.labels) for name, table in tables.items()} == {"train": 4, "val": 2}
    assert not said


@pytest.mark.parametrize(
    ("image", "mask"), [("a/images/a.png", "a/masks/f{}e.png"), ("a.png", "a_mask_{}.png")]
)
def test_a_file_for_each_object(tmp_path, check, image, mask):
    lay_out(tmp_path, [painted(255, 0, 255), painted(0, 255)], image, mask)
    assert check()[0]["train"].boxes.tolist() == [[4, 4, 48, 15], BOXES[1]]


@pytest.mark.parametrize("mask", [painted(255, 0, 255), painted(1, 0, 1), painted(1, 0, 1) > 0])
def test_binary_masks_are_cut_into_regions(tmp_path, check, mask):
    lay_out(tmp_path, [mask])
    write(tmp_path / "classes.txt", "background\nnut\n")
    tables, said = check()
    assert objects(tables["train"]) == [("nut", BOXES[0]), ("nut", BOXES[2])] and "binary" in said


def test_an_object_in_two_pieces_stays_one(tmp_path, check):
    lay_out(tmp_path, [painted(1, 0, 1), painted(1, 2)])
    assert check()[0]["train"].boxes.tolist() == [[4, 4, 48, 15], *BOXES[:2]]


def blurred():
    return Image.fromarray(painted(255, 0, 200)).rotate(20, Image.Resampling.BICUBIC)


@pytest.mark.parametrize(
    ("masks", "place", "cause"),
    [
        ([painted(1, 2, 1)] * 3, "masks/{}.png", "semantic.*separate regions"),
        ([painted(1, 3), painted(2), painted(3), painted(2, 1)], "masks/{}.png", "semantic.*recur"),
        ([painted(1, 2) + 1] * 2, "masks/{}.png", "semantic.*background"),
        ([painted(1, 2)], "SegmentationClass/{}.png", "semantic.*name"),
        ([painted(255)], "masks/{}.jpg", "JPEG"),
        ([blurred()], "masks/{}.png", "smoothing"),
        ([painted(1, 2)[:30]], "masks/{}.png", "60x40.*60x30"),
    ],
)
def test_other_masks_are_refused(tmp_path, maskrcnn, masks, place, cause):
    lay_out(tmp_path, masks, mask=place)
    code, text = maskrcnn("check", tmp_path)
    assert code == 2 and re.search(cause, text), text


def test_a_folders_name_overrules_the_look_of_its_masks(tmp_path, check):
    lay_out(tmp_path, [painted(1, 2, 1)] * 3, mask="instances/{}.png")
    assert len(check()[0]["train"].labels) == 6


def test_files_without_a_partner_are_named(tmp_path, check):
    lay_out(tmp_path, [painted(1, 2)] * 12)
    (tmp_path / "images/3.jpg").unlink()
    (tmp_path / "masks/4.png").unlink()
    tables, said = check()
    assert len(tables["train"]) == 10
    assert re.search(r"no image.*3\.png", said) and re.search(r"in no annotation.*4\.jpg", said)


def test_labelmes_export(tmp_path, check):
    lay_out(tmp_path, [palette(bordered())] * 3, "JPEGImages/{}.jpg", "SegmentationObject/{}.png")
    for number in range(3):
        save(tmp_path / f"SegmentationClass/{number}.png", palette(painted(3, 1, 3)))
        save(tmp_path / f"SegmentationObjectVisualization/{number}.jpg")
    write(tmp_path / "class_names.txt", "_background_\nnut\nunused\nbolt")
    for split, ids in ("trainval", "0\n1\n2"), ("val", "1"):
        write(tmp_path / f"ImageSets/Segmentation/{split}.txt", ids)
    tables, said = check()
    assert len(tables["train"]) == 2 and tables["val"].classes.names == ("nut", "unused", "bolt")
    assert objects(tables["val"]) == list(zip(["bolt", "nut", "bolt"], BOXES, strict=True))
    assert all("classes without objects" in line for line in said.splitlines())


@pytest.mark.parametrize("with_boxes", [False, True])
def test_cvats_export(tmp_path, check, with_boxes):
    mask = painted((128, 0, 0), (0, 128, 0))
    lay_out(tmp_path, [mask], "JPEGImages/{}.jpg", "SegmentationObject/{}.png")
    save(tmp_path / "SegmentationClass/0.png", painted((9, 8, 7), (1, 2, 3)))
    lines = ["# label:color_rgb:parts:actions", "background:0,0,0::", "a:1,2,3::", "b:9,8,7::"]
    write(tmp_path / "labelmap.txt", "\n".join(lines))
    write(tmp_path / "ImageSets/Segmentation/default.txt", "0")
    if with_boxes:
        write(tmp_path / "Annotations/0.xml", XML.format(xml_object("a", 0, 0, 50, 30)))
    boxes = [("a", [0, 0, 50, 30])] if with_boxes else []
    assert objects(check()[0]["train"]) == [*boxes, ("b", BOXES[0]), ("a", BOXES[1])]


def test_vocs_masks_go_to_their_boxes(tmp_path, check):
    lay_out(tmp_path, [palette(bordered())], "JPEGImages/{}.jpg", "SegmentationObject/{}.png")
    boxes = xml_object("dog", *BOXES[1]) + xml_object("cat", *BOXES[0])
    write(tmp_path / "Annotations/0.xml", XML.format(boxes))
    write(tmp_path / "ImageSets/Main/train.txt", "0")
    tables, said = check("DATASETS.KEEP_INCOMPLETE_IMAGES", True)
    masks = [rasterise(tables["train"].segmentation(n, (60, 40)), (60, 40)) for n in (0, 1)]
    assert np.array_equal(masks, [painted(0, 1), painted(1)])
    assert re.search("no box and no class, dropped.*value 3", said)
    assert tables["train"].incomplete == ("0",)


def test_masks_beside_other_labels_are_neither_labels_nor_background(tmp_path, check):
    lay_out(tmp_path, [painted(1, 2, 1)] * 3, "{}.jpg", "{}_mask.png")
    for number in range(2):
        write(tmp_path / f"{number}.txt", "0 0.5 0.5 0.2 0.2")
    tables, said = check()
    assert tables["train"].file_names == ["0.jpg", "1.jpg", "2.jpg"]
    assert not tables["train"].has_mask().any() and re.search("mask is not read.*2_mask", said)


def test_photos_of_masks_are_photos(tmp_path, maskrcnn):
    for split in ("train", "val"):
        lay_out(tmp_path / split, [None] * 2, "bare/{}.png", "mask/{}.png")
    code, text = maskrcnn("check", tmp_path)
    assert code == 0 and "classifier's data" in text
