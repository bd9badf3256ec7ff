"""What is written is read back, and whatever else is written gives a sound table or a message."""

import copy
import json
import re
from contextlib import suppress
from xml.sax.saxutils import escape

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from maskrcnn_benchmark.data.checks.validation import validate
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.formats.coco import read_coco
from maskrcnn_benchmark.data.formats.voc import read_voc
from maskrcnn_benchmark.errors import InputError

pytestmark = pytest.mark.slow

seeded = settings(max_examples=100, deadline=None, derandomize=True, database=None)

NAMES = ["crème & <b>", "猫", "007", "a b"]
QUARTERS = st.integers(-40, 200).map(lambda n: n / 4)
SIDES = st.integers(4, 200).map(lambda n: n / 4)  # In VOC, a smaller one swaps the corners.
OBJECTS = st.lists(
    st.tuples(
        st.integers(0, 1),
        st.integers(0, len(NAMES) - 1),
        st.tuples(QUARTERS, QUARTERS, SIDES, SIDES).map(list),
        st.booleans(),
    ),
    max_size=5,
    unique_by=str,
)
"""Each as its image, class, box, and whether it is a crowd."""
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig"])
NEWLINES = st.sampled_from(["\n", "\r\n"])
SPELLINGS = st.sampled_from([lambda number: number, float, str])
WILD = st.sampled_from([2**31, 2**63, -(2**64), 10**400, 1e308, "nan", "-inf", "1e999", "\0", ".."])
SCALARS = WILD | st.none() | st.booleans() | st.integers(-2, 40) | st.text("0a/.é", max_size=3)
JUNK = SCALARS | st.lists(SCALARS, max_size=7) | st.just({}) | st.just([[]])
SAMPLE = [(0, 0, [2, 3, 10, 6], False), (1, 1, [4, 4, 9, 9], False)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mes données")
    for name in "01":
        Image.new("RGB", (30, 20)).save(folder / f"{name}.png")
    return folder


def coco(objects, spell=lambda number: number):
    size = {"width": spell(30), "height": spell(20)}
    return {
        "images": [{"id": spell(n), "file_name": f"{n}.png", **size} for n in (1, 0)],
        "categories": [{"id": spell(n), "name": name} for n, name in enumerate(NAMES)],
        "annotations": [
            {"id": spell(n), "image_id": spell(image), "category_id": spell(label), "area": 1}
            | {"bbox": [*map(spell, box)], "iscrowd": spell(int(crowd))}
            for n, (image, label, box, crowd) in enumerate(objects)
        ],
    }


def voc(objects, image):
    text = "<annotation>\n<size><width>30</width><height>20</height></size>\n"
    for _, label, (x, y, width, height), crowd in (o for o in objects if o[0] == image):
        text += f"<object><name>{escape(NAMES[label])}</name><difficult>{crowd:d}</difficult>\n"
        text += f"<bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + width}</xmax>"
        text += f"<ymax>{y + height}</ymax></bndbox></object>\n"
    return text + "</annotation>"


def listed(table):
    labels = [NAMES.index(table.classes.names[label - 1]) for label in table.labels]
    return list(zip(table.object_rows(), labels, table.boxes.tolist(), table.crowd, strict=True))


def assert_sound(table):
    for values in (table.boxes, table.areas, table.vertices, table.keypoints):
        assert np.isfinite(values).all()
    dataset = TableDataset(table)
    if all(finding.level != "error" for finding in validate(dataset, False)):
        for index in range(len(dataset)):
            image, target, _ = dataset[index]
            assert ((target.bbox >= 0) & (target.bbox < max(image.size))).all()
            assert all(len(target.get_field(name)) == len(target) for name in target.fields())


def places(node):
    """Every (container, key) in a JSON value."""
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@seeded
@given(OBJECTS, SPELLINGS, ENCODINGS, NEWLINES)
def test_both_formats_give_back_what_was_written(folder, objects, spell, encoding, newline):
    text = json.dumps(coco(objects, spell), ensure_ascii=False, indent=1)
    (folder / "a.json").write_text(text, encoding, newline=newline)
    for image in (0, 1):
        (folder / f"{image}.xml").write_text(voc(objects, image), encoding, newline=newline)
    expected = sorted(objects, key=lambda item: item[0])
    assert listed(read_coco(folder / "a.json")) == listed(read_voc(folder)[0]) == expected


@seeded
@given(st.lists(st.tuples(st.integers(0, 999), JUNK), min_size=1, max_size=3))
def test_coco_with_any_values(folder, changes):
    content = coco(SAMPLE)
    content["annotations"][0] |= {"segmentation": [[2, 3, 12, 3, 12, 9]], "keypoints": [4, 5, 2]}
    content["annotations"][1]["segmentation"] = {"size": [20, 30], "counts": [7, 93, 500]}
    spots = list(places(content))
    for spot, value in changes:
        node, key = spots[spot % len(spots)]
        node[key] = copy.deepcopy(value)
    (folder / "a.json").write_text(json.dumps(content))
    try:
        table = read_coco(folder / "a.json")
    except InputError as error:
        assert "a.json" in str(error)
    else:
        assert_sound(table)


@seeded
@given(st.lists(st.tuples(st.integers(0, 999), SCALARS), min_size=1, max_size=2))
def test_voc_with_any_values(folder, changes):
    pieces = re.split(r"(?<=>)([^<\n]+)", voc(SAMPLE, 0))
    for spot, value in changes:
        pieces[spot % (len(pieces) // 2) * 2 + 1] = str(value)
    (folder / "0.xml").write_text("".join(pieces), "utf-8")
    (folder / "1.xml").write_text(voc(SAMPLE, 1), "utf-8")
    try:
        table, _ = read_voc(folder)
    except InputError as error:
        assert re.search(r"0\.(xml|png)", str(error))
    else:
        assert_sound(table)


@seeded
@given(st.integers(0, 999), st.integers(0, 20), st.binary(max_size=4))
def test_files_with_any_bytes(folder, start, length, junk):
    for name, text in (("a.json", json.dumps(coco(SAMPLE))), ("0.xml", voc(SAMPLE, 0))):
        data, at = text.encode(), start % len(text)
        (folder / name).write_bytes(data[:at] + junk + data[at + length :])
    with suppress(InputError):
        assert_sound(read_coco(folder / "a.json"))
    with suppress(InputError):
        assert_sound(read_voc(folder)[0])
