"""Labels that contradict their images, each other or their format."""

import json

import numpy as np
import pytest
from layout_writers import write
from PIL import ExifTags, Image

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.checks.validation import validate
from maskrcnn_benchmark.data.datasets import COCODataset, TableDataset
from maskrcnn_benchmark.data.formats import cache
from maskrcnn_benchmark.data.formats.coco import read_coco
from maskrcnn_benchmark.data.formats.entries import read_entry
from maskrcnn_benchmark.errors import InputError

STORED, UPRIGHT = (64, 48), (48, 64)
EITHER, WIDE, TALL = [8, 8, 16, 24], [40, 8, 20, 16], [8, 40, 16, 20]


def photo(path, orientation=6, size=STORED):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.new("RGB", size, "grey").save(path, exif=exif)


def coco(folder, images, orientation=1, size=STORED):
    """`images` has the objects of each image: boxes, or an annotation's fields."""
    annotations = []
    for row, objects in enumerate(images):
        photo(folder / f"{row}.jpg", orientation)
        for fields in objects:
            fields = fields if isinstance(fields, dict) else {"bbox": fields}
            ids = {"id": len(annotations) + 1, "image_id": row, "category_id": 1, "iscrowd": 0}
            annotations.append(ids | {"area": fields["bbox"][2] * fields["bbox"][3]} | fields)
    listed = [
        {"id": row, "file_name": f"{row}.jpg", "width": size[0], "height": size[1]}
        for row in range(len(images))
    ]
    categories = [{"id": 1, "name": "nut"}, {"id": 2, "name": "bolt"}]
    content = {"images": listed, "annotations": annotations, "categories": categories}
    write(folder / "a.json", content)
    return folder / "a.json"


def sizes(table):
    return [table.size(row) for row in range(len(table))]


def said(path, word):
    findings = validate(COCODataset(path, None, False), False)
    return [(finding.level, len(finding.cases)) for finding in findings if word in finding.what]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize(
    ("boxes", "expected"),
    [
        ([EITHER, TALL], [UPRIGHT, UPRIGHT]),
        ([EITHER, WIDE], [STORED, STORED]),
        ([TALL, WIDE], [UPRIGHT, STORED]),
    ],
)
def test_the_boxes_decide_the_orientation(tmp_path, orientation, boxes, expected):
    table = read_coco(coco(tmp_path, [[box] for box in boxes], orientation))
    assert sizes(table) == expected and table.boxes.tolist() == boxes
    assert len(table.repairs) == 2 and all("EXIF" in repair for repair in table.repairs)
    assert [image.size for image, _, _ in map(TableDataset(table).__getitem__, (0, 1))] == expected


@pytest.mark.parametrize("boxes", [[EITHER, EITHER], [TALL, WIDE, EITHER]])
def test_an_orientation_that_no_box_shows_is_refused(tmp_path, boxes):
    with pytest.raises(InputError, match=r"EXIF.* do not tell"):
        read_coco(coco(tmp_path, [[box] for box in boxes], 6))


def test_a_rare_tag_leaves_the_stated_size(tmp_path):
    path = coco(tmp_path, [[EITHER]] * 20)
    photo(tmp_path / "3.jpg")
    table = read_coco(path)
    assert set(sizes(table)) == {STORED}
    assert table.repairs == ("labels ignore the EXIF orientation, image used as stored: 3.jpg",)


def test_a_size_that_follows_the_tag_is_not_doubted(tmp_path):
    table = read_coco(coco(tmp_path, [[EITHER], [WIDE]], 6, UPRIGHT))
    assert sizes(table) == [UPRIGHT] * 2 and "EXIF" not in str(table.repairs)


def test_one_box_turns_every_photo_of_a_large_set(tmp_path):
    table = read_coco(coco(tmp_path, [[EITHER], [TALL], *[[EITHER]] * 300, []], 6))
    assert set(sizes(table)) == {UPRIGHT}


def test_an_upright_rle_is_kept_once_its_image_is_turned(tmp_path):
    bitmap = np.zeros((64, 48), bool)
    bitmap[40:60, 8:24] = True
    mask = {"size": [64, 48], "counts": rle.compress(bitmap)}
    table = read_coco(coco(tmp_path, [[{"bbox": TALL, "segmentation": mask}]], 6))
    assert (rle.rasterise(table.segmentation(0, UPRIGHT), UPRIGHT) == bitmap).all()


def test_boxes_decide_in_formats_with_and_without_sizes(tmp_path):
    photo(tmp_path / "a.jpg")
    shape = {"label": "nut", "points": [[8, 40], [24, 60]], "shape_type": "rectangle"}
    write(tmp_path / "a.json", {"shapes": [shape], "imageWidth": 64, "imageHeight": 48})
    assert sizes(read_entry(str(tmp_path))) == [UPRIGHT]
    for row, size in ("40,8,60,24", STORED), ("8,8,24,24", UPRIGHT):
        write(tmp_path / "boxes.csv", f"a.jpg,{row},nut")
        assert sizes(read_entry(str(tmp_path / "boxes.csv"))) == [size]


def test_a_cached_table_follows_its_images(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MIN_BYTES", 0)
    monkeypatch.setenv("MASKRCNN_CACHE", str(tmp_path / "cache"))
    path = coco(tmp_path, [[TALL]])
    for orientation, size in (6, UPRIGHT), (1, STORED), (8, UPRIGHT):
        photo(tmp_path / "0.jpg", orientation)
        assert sizes(read_coco(path)) == [size]
    path = coco(tmp_path, [[EITHER]], size=(0, 0))
    for size in STORED, (90, 70):
        photo(tmp_path / "0.jpg", 1, size)
        assert sizes(read_coco(path)) == [size]


def test_only_exact_copies_are_dropped(tmp_path):
    others = [{"segmentation": [[8, 8, 24, 8, 24, 32]]}, {"keypoints": [9, 9, 2]}, {"iscrowd": 1}]
    objects = [EITHER, *({"bbox": EITHER} | fields for fields in others)]
    table = read_coco(coco(tmp_path, [objects * 2, [EITHER]]))
    assert table.object_ids.tolist() == [1, 2, 3, 4, 9]
    assert said(table.source, "duplicate") == [("repair", 4)]


def test_a_benchmarks_rare_copies_stay(tmp_path):
    boxes = [[n / 100, 1, 9, 9] for n in range(1000)]
    table = read_coco(coco(tmp_path, [[*boxes, boxes[0]]]))
    assert len(table.labels) == 1001 and said(table.source, "duplicate, kept") == [("repair", 1)]


def test_repeated_yolo_lines_are_used_once(tmp_path):
    photo(tmp_path / "a.jpg", 1)
    write(tmp_path / "a.txt", "0 .5 .5 .25 .5\n0 0.50 0.5 0.25 0.5\n")
    table = read_entry(str(tmp_path))
    assert table.boxes.tolist() == [[24, 12, 16, 24]] and "duplicate" in table.repairs[0]


def test_one_box_under_two_classes_is_found(tmp_path):
    table = read_coco(coco(tmp_path, [[EITHER, {"bbox": EITHER, "category_id": 2}]]))
    assert table.labels.tolist() == [1, 2]
    assert table.repairs == (
        "same box is under several classes, all used: 0.jpg, annotation 1 (nut, bolt)",
    )


@pytest.mark.parametrize(
    ("box", "word"),
    [([70, 8, 9, 9], "not trained on"), ([8, 8, -4, 9], "dropped"), ([8, 8, 1e9, 9], "dropped")],
)
def test_an_unusable_object_is_named(tmp_path, box, word):
    assert said(coco(tmp_path, [[EITHER, box]]), word) == [("repair", 1)]


@pytest.mark.parametrize(
    ("written", "masks", "expected"),
    [
        ([1, 1], False, [384, 1600]),
        ([300, 300], False, [384, 1600]),
        ([0, 900], False, [384, 900]),
        ([1536, 6400], False, [384, 1600]),
        ([48, 200], True, [192, 800]),
        ([384, 1600], True, [384, 1600]),
        ([190, 90], False, [190, 90]),
    ],
)
def test_an_area_that_the_geometry_contradicts_is_derived(tmp_path, written, masks, expected):
    objects = [
        {"bbox": [8, 8, w, h], "area": area, "segmentation": [[8, 8, 8 + w, 8, 8, 8 + h]] * masks}
        for (w, h), area in zip([(16, 24), (40, 40)], written, strict=True)
    ]
    table = read_coco(coco(tmp_path, [objects]))
    assert table.areas.tolist() == expected
    assert bool(table.repairs) == (written != expected)


@pytest.mark.slow
@pytest.mark.parametrize("masks", [True, False])
def test_real_coco_is_not_doubted(shared, tmp_path, masks):
    content = json.loads(shared("data/coco_scoring/instances_val2014_100.json").read_text())
    for annotation in () if masks else content["annotations"]:
        del annotation["segmentation"]
    write(tmp_path / "a.json", content)
    table = read_coco(tmp_path / "a.json")
    assert sorted(table.areas) == sorted(a["area"] for a in content["annotations"])
    assert not said(table.source, "corners") and not said(table.source, "normalised")

    for annotation in content["annotations"]:
        annotation["bbox"] = np.reshape(annotation["bbox"], (2, 2)).cumsum(0).ravel().tolist()
    write(tmp_path / "a.json", content)
    assert [level for level, _ in said(table.source, "corners")] == ["error"]


def test_normalised_boxes_are_named(tmp_path):
    assert said(coco(tmp_path, [[[0.25, 0.25, 0.5, 0.5]]]), "normalised") == [("error", 1)]


def test_corners_are_told_by_their_areas_or_the_edges(tmp_path):
    inside = [[{"bbox": [n, 4, n + 10, 16], "area": 120}] for n in (4, 5, 6)]
    assert said(coco(tmp_path, inside), "corners") == [("error", 3)]
    assert said(coco(tmp_path, [[[30, 20, 60, 40]]]), "corners") == [("warning", 1)]
    assert not said(coco(tmp_path, [[[30, 20, 60, 40], WIDE]]), "corners")
    assert not said(coco(tmp_path, [[[n, 4, 40, 30]] for n in (4, 5, 6)]), "corners")
