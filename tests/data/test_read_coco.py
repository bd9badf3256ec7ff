import copy
import dataclasses
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.checks import limits
from maskrcnn_benchmark.data.checks.validation import validate
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.formats import cache
from maskrcnn_benchmark.data.formats.coco import read_coco
from maskrcnn_benchmark.data.media import images
from maskrcnn_benchmark.errors import InputError

SQUARE = [2, 3, 12, 3, 12, 9, 2, 9]


def annotation(id=1, **changes):
    fields = {"id": id, "image_id": 1, "category_id": 5, "iscrowd": 0, "area": 60}
    fields |= {"bbox": [2, 3, 10, 6], "segmentation": [SQUARE]} | changes
    return {name: value for name, value in fields.items() if value is not None}


def document(*annotations):
    return {
        "images": [{"id": n, "file_name": f"{n}.png", "width": 30, "height": 20} for n in (2, 1)],
        "categories": [{"id": 5, "name": "cat"}, {"id": 0, "name": "dog"}],
        "annotations": list(annotations),
    }


@pytest.fixture
def read(tmp_path):
    def read(content, encoding="utf-8"):
        (tmp_path / "a.json").write_text(json.dumps(content), encoding=encoding)
        return read_coco(tmp_path / "a.json")

    return read


def assert_same(first, second):
    for field in dataclasses.fields(first):
        np.testing.assert_equal(getattr(first, field.name), getattr(second, field.name))


@pytest.mark.slow
def test_real_annotations_arrive_unchanged(shared):
    path = shared("data/coco/annotations/person_keypoints_val2017.json")
    content, table = json.loads(path.read_text()), read_coco(path)
    assert table.root.name == "val2017"
    assert table.image_ids == sorted(image["id"] for image in content["images"])
    assert table.keypoint_flips[:5] == (0, 2, 1, 4, 3)
    expected = sorted(content["annotations"], key=lambda entry: entry["image_id"])
    for index, (row, entry) in enumerate(zip(table.object_rows(), expected, strict=True)):
        assert table.image_ids[row] == entry["image_id"]
        assert table.boxes[index].tolist() == entry["bbox"]
        assert (table.areas[index], table.crowd[index]) == (entry["area"], entry["iscrowd"])
        assert table.keypoints[index].ravel().tolist() == entry["keypoints"]
        assert table.segmentation(index, table.size(row)) == entry["segmentation"]


def test_a_bom_and_numbers_as_text_change_nothing(read):
    clean = read(document(annotation()))
    content = document(
        annotation("1", image_id="1", category_id="5", iscrowd="0", area="60", bbox=list("2396"))
    )
    content["annotations"][0]["bbox"][2] = "10"
    content["annotations"][0]["segmentation"] = [[str(value) for value in SQUARE]]
    content["images"][0] |= {"id": 2.0, "width": "30", "height": 20.0}
    assert_same(read(content, "utf-8-sig"), clean)


@pytest.mark.parametrize(
    "values", [(0, 1), (False, True), (0.0, 1.0), ("0", "1"), ("false", "true")]
)
def test_every_spelling_of_iscrowd(read, values):
    table = read(document(*(annotation(iscrowd=value) for value in values)))
    assert table.crowd.tolist() == [False, True]


@pytest.mark.parametrize("iscrowd", [0, None])
def test_an_annotation_to_ignore_is_a_crowd(read, iscrowd):
    flags = enumerate([0, 1, False, True, None])
    listed = [annotation(n, iscrowd=iscrowd, ignore=flag, bbox=[n, 3, 10, 6]) for n, flag in flags]
    assert read(document(*listed)).crowd.tolist() == [False, True, False, True, False]


@pytest.mark.parametrize("field", ["iscrowd", "area", "bbox"])
def test_a_missing_field_is_derived_and_reported(read, field):
    table = read(document(annotation(7, **{field: None})))
    assert len(table.repairs) == 1
    assert table.repairs[0].endswith("1.png, annotation 7")
    assert_same(dataclasses.replace(table, repairs=()), read(document(annotation(7))))


@pytest.mark.parametrize(
    "bad",
    [
        [[1, 2, 3, 4]],
        [[*SQUARE, 1]],
        [["nan", *SQUARE[1:]]],
        [[1e30, *SQUARE[1:]]],
        {"size": [30, 20], "counts": [600]},
        {"size": [20, 30], "counts": [599]},
        {"size": [20, 30], "counts": [601, -1]},
        {"size": [20, 30], "counts": [2**62] * 4 + [600]},
        {"size": [20, 30], "counts": "hb0P"},
        {"size": [20, 30], "counts": "é"},
        {"size": [20, 30], "counts": ""},
    ],
)
def test_a_bad_mask_leaves_its_box_and_its_neighbours(read, bad):
    last = annotation(3, category_id=0, image_id=2)
    table = read(document(annotation(1), annotation(2, segmentation=bad), last))
    assert table.has_mask().tolist() == [True, False, True]
    assert table.polygons(2) == [SQUARE]
    assert [repair.split(", ")[-1] for repair in table.repairs] == ["annotation 2"]


def test_rle_forms_agree_with_pycocotools(read):
    random = np.random.default_rng(0)
    masks = [random.random((20, 30)) < share for share in (0, 0.003, 0.01, 0.5, 0.99, 1)]
    for mask in masks:
        encoded = coco_mask.encode(np.asfortranarray(mask, np.uint8))
        text = {"size": [20, 30], "counts": encoded["counts"].decode()}
        listed = {"size": [20, 30], "counts": rle.decompress([text["counts"]])[0].tolist()}
        for form in (text, listed, [text]):
            table = read(document(annotation(segmentation=form, bbox=None, area=None)))
            assert (rle.rasterise(table.segmentation(0, (30, 20)), (30, 20)) == mask).all()
            assert table.boxes[0].tolist() == coco_mask.toBbox(encoded).tolist()
            assert table.areas[0] == mask.sum()


def test_an_objects_several_rles_are_united(read):
    random = np.random.default_rng(0)
    for shares in random.choice([0, 0.01, 0.5, 1], (30, 3)):
        parts = random.random((3, 20, 30)) < shares[:, None, None]
        mask = [{"size": [20, 30], "counts": rle.compress(part)} for part in parts]
        table = read(document(annotation(segmentation=mask)))
        (expected,) = rle.decompress([rle.compress(parts.any(axis=0))])
        assert table.run_lengths(0).tolist() == expected.tolist()


def test_a_polygon_needs_no_list_around_it(read):
    assert read(document(annotation(segmentation=SQUARE))).polygons(0) == [SQUARE]


def test_unusable_boxes_are_flagged_or_dropped(read):
    boxes = [[2, 3, 0.5, 6], [9, 9, -4, 5], [40, 3, 5, 5], [-2, -2, 5, 5], ["inf", 0, 1, 1]]
    table = read(document(*(annotation(bbox=box, area=25, segmentation=[]) for box in boxes)))
    assert table.degenerate.tolist() == [True, True, False] and len(table.incomplete) == 1
    assert len(table.repairs) == 5


def test_damaged_documents_give_a_sound_table_or_a_message(read):
    random = np.random.default_rng(0)
    junk = [None, -1, 0, 1e300, 2**70, "nan", "x", [], {}, [[]], [None], True, [1, 2, 3], [[{}]]]
    mask = {"size": [20, 30], "counts": [7, 93, 500]}
    clean = document(annotation(keypoints=[4, 5, 2]), annotation(2, image_id=2, segmentation=mask))
    tables = 0
    for _ in range(600):
        content = node = json.loads(json.dumps(clean))
        while True:
            keys = list(node) if isinstance(node, dict) else range(len(node))
            key = keys[random.integers(len(keys))]
            if not isinstance(node[key], dict | list) or random.random() < 0.15:
                break
            node = node[key]
        node[key] = copy.deepcopy(junk[random.integers(len(junk))])
        try:
            table = read(content)
        except InputError:
            continue
        tables += 1
        for values in (table.boxes, table.areas, table.vertices, table.keypoints):
            assert np.isfinite(values).all()
        assert (np.diff(table.vertex_starts) >= 3).all()
        for index, row in enumerate(table.object_rows()):
            assert table.run_lengths(index).sum() in (0, table.sizes[row].prod())
    assert tables > 50


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": [],\n"x": NaN}', "line 2"),
        ("[]", "not a COCO"),
        ("", "truncated"),
        (
            json.dumps(document(annotation(segmentation={"size": [1, 1], "counts": [10**400]}))),
            r"annotations\[0\].*malformed",
        ),
        (json.dumps(document(annotation(category_id=9))), "category 9"),
        (
            json.dumps(
                document(annotation(segmentation=[SQUARE, {"size": [1, 1], "counts": [1]}]))
            ),
            "different kinds",
        ),
    ],
)
def test_refusals_name_the_cause(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_coco(tmp_path / "a.json")


NOT_OF_ANNOTATIONS = {
    *("MAX_COORDINATE", "MAX_TIFF_PIXELS", "MAX_DECODED_BYTES", "MAX_CHANNELS", "MAX_PAGES")
}


@pytest.mark.parametrize(
    "limit", sorted({n for n in vars(limits) if n.startswith("MAX")} - NOT_OF_ANNOTATIONS)
)
def test_limits(read, monkeypatch, limit):
    monkeypatch.setattr(images if limit == "MAX_PIXELS" else limits, limit, 1)
    mask = {"size": [20, 30], "counts": [1, 599]}
    with pytest.raises(InputError, match="the limit is 1"):
        read(document(annotation(), annotation(segmentation=mask, keypoints=[1, 1, 2] * 2)))


def test_a_polygon_too_long_to_draw_is_refused(read):
    zigzag = [-90_000, 0, 90_000, 9] * 500
    with pytest.raises(InputError, match=r"1.png, annotation 1 is 180,009,000 pixels around"):
        read(document(annotation(segmentation=[zigzag])))


@pytest.mark.parametrize("blank", [[], [[]], {}, ""])
def test_every_spelling_of_no_mask(read, blank):
    plain = read(document(annotation(segmentation=None)))
    assert_same(read(document(annotation(segmentation=blank))), plain)


@pytest.mark.parametrize("folder", ["notes", "notes/images", "val", "images/val", "data"])
def test_images_are_found_and_measured(tmp_path, folder):
    content = document()
    content["images"][0] |= {"file_name": "..\\..\\upload\\2.PNG", "width": -1, "height": -1}
    for name in ("notes", folder):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
    for number in (1, 2):
        Image.new("RGB", (30, 20)).save(tmp_path / folder / f"{number}.png")
    (tmp_path / "notes/instances_val.json").write_text(json.dumps(content))
    table = read_coco(tmp_path / "notes/instances_val.json")
    assert table.image_path(1) == tmp_path / folder / "2.png"
    assert table.size(1) == (30, 20)


def test_two_images_never_become_one_file(read, tmp_path):
    Image.new("RGB", (30, 20)).save(tmp_path / "1.png")
    content = document()
    content["images"][0]["file_name"] = "other/1.png"
    (error,) = [f for f in validate(TableDataset(read(content)), False) if f.level == "error"]
    assert "1 of 2 images are missing" in error.what
    assert error.cases == [str(tmp_path / "other/1.png")]


def test_wrong_sizes_are_reported_up_front(read, tmp_path):
    Image.new("RGB", (30, 20)).save(tmp_path / "1.png")
    Image.new("RGB", (60, 40)).save(tmp_path / "2.png")
    (error,) = [f for f in validate(TableDataset(read(document())), False) if f.level == "error"]
    assert "2.png is 60x40" in str(error)


def test_the_cache_is_used_until_it_is_stale_damaged_or_unwritable(read, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MIN_BYTES", 0)
    monkeypatch.setenv("MASKRCNN_CACHE", str(tmp_path / "cache"))
    source = tmp_path / "a.json"
    table = read(document(annotation(area=None)))
    assert_same(cache.cached(source, lambda: pytest.fail("parsed again")), table)

    table = read(document(annotation(), annotation(keypoints=[1, 2, 2])))
    assert len(table.labels) == 2
    (stored,) = (tmp_path / "cache/annotations").iterdir()
    for length in (0, 20, stored.stat().st_size - 8):
        stored.write_bytes(stored.read_bytes()[:length])
        assert_same(read_coco(source), table)

    monkeypatch.setenv("MASKRCNN_CACHE", str(source))
    assert_same(read_coco(source), table)
