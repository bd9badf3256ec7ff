"""Results that other tools wrote are scored on the right images and classes, or refused."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.formats.builder import TableBuilder
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation import readings
from maskrcnn_benchmark.evaluation.results_file import read_results
from maskrcnn_benchmark.evaluation.scoring import score

NAMES = "cat", "dog", "yak"


def box(n):
    return [10 * n, 5, 8, 20]


def outline(n):
    x, y, width, height = box(n)
    return [[x, y, x + width, y, x + width, y + height, x, y + height]]


def points(n):
    return [10 * n, 5, 2, 10 * n + 8, 25, 2]


def made(folder, stems="abc", ids=(7, 8, 9), classes=(3, 5, 6), source="val.json", empty=False):
    """Image n has one object, of class n."""
    builder = TableBuilder(folder / source, folder / source.partition(".")[0])
    for id, name in zip(classes, NAMES):
        builder.add_class(id, name)
    for n, (id, stem) in enumerate(zip(ids, stems)):
        builder.add_image(id, f"{stem}.jpg", 60, 40)
        if not empty:
            builder.add_object(id, classes[n], box=box(n), mask=outline(n), keypoints=points(n))
    return TableDataset(builder.build())


def records(images=(7, 8, 9), classes=(3, 5, 6), **fields):
    return [
        {"image_id": image, "category_id": category, "score": 0.9}
        | {name: make(n) for name, make in (fields or {"bbox": box}).items()}
        for n, (image, category) in enumerate(zip(images, classes))
    ]


def scored(folder, content, name="results.json", **datasets):
    (folder / name).write_text(json.dumps(content))
    datasets = datasets or {"val": made(folder)}
    chosen, found, tasks = read_results(folder / name, datasets)
    metrics = score(datasets[chosen], found, tasks).metrics
    return chosen, {task: round(values["AP"], 2) for task, values in metrics.items()}


def compressed(n):
    (rle,) = coco_mask.frPyObjects(outline(n), 40, 60)
    return rle | {"counts": rle["counts"].decode()}


def runs(n):
    pixels = coco_mask.decode(compressed(n)).ravel("F")
    ends = [0, *(np.flatnonzero(np.diff(pixels)) + 1), pixels.size]
    return {"size": [40, 60], "counts": np.diff(ends).tolist()}


@pytest.mark.parametrize(
    ("fields", "tasks"),
    [
        ({"bbox": box}, ["bbox"]),
        ({"bbox": box, "segmentation": compressed}, ["bbox", "segm"]),
        *(({"segmentation": form}, ["bbox", "segm"]) for form in (compressed, runs, outline)),
        ({"keypoints": points}, ["keypoints"]),
        ({"bbox": box, "keypoints": lambda n: [10 * n, 5, 10 * n + 8, 25]}, ["bbox", "keypoints"]),
    ],
)
def test_the_forms_of_coco_results(tmp_path, fields, tasks):
    assert scored(tmp_path, records(**fields)[::-1]) == ("val", dict.fromkeys(tasks, 1))


def test_a_coco_files_names_beat_its_ids(tmp_path):
    content = {
        "images": [{"id": id, "file_name": f"{stem}.jpg"} for id, stem in zip((9, 7, 8), "abc")],
        "categories": [{"id": id, "name": name} for id, name in zip((6, 3, 5), NAMES)],
        "annotations": records((9, 7, 8), (6, 3, 5)),
    }
    assert scored(tmp_path, content)[1] == {"bbox": 1}
    content["images"][0] |= {"width": 30, "height": 20}
    with pytest.raises(InputError, match=r"'a\.jpg' of size 30x20"):
        scored(tmp_path, content)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(("count", "expected"), [(3, 1), (2, 0.67)])
@pytest.mark.parametrize(("stems", "ids"), [("abc", "abc"), (("009", "007", "008"), (9, 7, 8))])
def test_ultralytics_stems_and_class_numbers(tmp_path, first, count, expected, stems, ids):
    content = records(ids, range(first, first + count))
    val = made(tmp_path, stems, classes=(1, 2, 3))
    assert scored(tmp_path, content, "predictions.json", val=val)[1] == {"bbox": expected}


def test_ids_that_the_labels_do_not_explain_are_refused(tmp_path):
    content = records("ab", (1, 2), bbox=lambda _: [50, 30, 5, 5])
    with pytest.raises(InputError, match=r"category ids are .* or .*category_name"):
        scored(tmp_path, content)


def test_a_plain_list_keeps_the_ids_of_its_annotation_file_if_no_others_fit(tmp_path, caplog):
    content = records((8, 9), (1, 2), bbox=lambda _: [50, 30, 5, 5])
    assert scored(tmp_path, content, val=made(tmp_path, classes=(1, 2, 3)))[1] == {"bbox": 0}
    assert "almost no objects" in caplog.text


@pytest.mark.parametrize("written", [float, str])
def test_ids_may_be_floats_or_text(tmp_path, written):
    content = records(map(written, (7, 8, 9)), map(written, (3, 5, 6)))
    assert scored(tmp_path, content)[1] == {"bbox": 1}


def scene(folder, image_ids=range(12), categories=None):
    """A seeded data set, and exact records of its objects. Its last image has none."""
    rng = np.random.default_rng(0)
    categories = categories or dict(enumerate(NAMES, 1))
    builder = TableBuilder(folder / "val.json", folder / "val")
    for id, name in categories.items():
        builder.add_class(id, name)
    used = [id for id, name in categories.items() if name in NAMES]
    truth = []
    for n, image in enumerate(image_ids):
        builder.add_image(image, f"photo_{n:02}.jpg", 320, 200)
        for category in used if n < len(image_ids) - 1 else ():
            place = [*rng.uniform(0, (220, 120)), *rng.uniform(20, (100, 80))]
            builder.add_object(image, category, box=place)
            truth.append({"image_id": image, "category_id": category, "bbox": place, "score": 0.9})
    return TableDataset(builder.build()), truth


LAYOUTS = {
    "sizes": lambda x, y, w, h: [x, y, w, h],
    "corners": lambda x, y, w, h: [x, y, x + w, y + h],
    "centres": lambda x, y, w, h: [x + w / 2, y + h / 2, w, h],
    "rows first": lambda x, y, w, h: [y, x, y + h, x + w],
    "sizes with rows first": lambda x, y, w, h: [y, x, h, w],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("whole", [(320, 200), (1, 1), (100, 100), (1000, 1000)])
def test_every_box_form_gets_the_same_ap(tmp_path, layout, whole):
    val, content = scene(tmp_path)
    rng = np.random.default_rng(1)
    for record in content:
        record |= {"bbox": list(record["bbox"] + rng.normal(0, 3, 4)), "score": rng.uniform()}
    expected = scored(tmp_path, content, val=val)
    assert 0.2 < expected[1]["bbox"] < 0.9
    for record in content:
        record["bbox"] = layout(*np.tile(np.divide(whole, (320, 200)), 2) * record["bbox"])
    assert scored(tmp_path, content, val=val) == expected


def test_boxes_on_resized_images_are_refused(tmp_path):
    val, truth = scene(tmp_path)
    content = [record | {"bbox": [2 * value for value in record["bbox"]]} for record in truth]
    with pytest.raises(InputError, match="far outside their images"):
        scored(tmp_path, content, val=val)


RESIZINGS = {
    r"factor of about 0\.[78]": lambda size: (0.8, 0),
    r"about 2[23].x2[23]. pixels": lambda size: (224 / size, 0),
    r"long side of about 3[12]. ": lambda size: (320 / size.max(), 0),
    r"short side of about 2[45]. ": lambda size: (250 / size.min(), 0),
    r"squares, and resized to about 3[12]. ": lambda size: (320 / size.max(), size.max() - size),
}


@pytest.mark.parametrize("layout", ["sizes", "corners"])
@pytest.mark.parametrize("message", RESIZINGS)
def test_boxes_on_smaller_copies_are_refused(tmp_path, message, layout):
    rng = np.random.default_rng(0)
    builder = TableBuilder(tmp_path / "val.json", tmp_path / "val")
    builder.add_class(1, "cat")
    plain, resized = [], []
    for image in range(15):
        size = rng.integers(350, 900, 2)
        builder.add_image(image, f"{image}.jpg", *size.tolist())
        scale, padding = RESIZINGS[message](size)
        for _ in range(4):
            place = np.array([rng.uniform(0, size - 90), rng.uniform(30, 90, 2)])
            builder.add_object(image, 1, box=place.ravel().tolist())
            place += rng.normal(0, 2, (2, 2))
            record = {"image_id": image, "category_id": 1, "score": rng.uniform()}
            plain.append(record | {"bbox": LAYOUTS[layout](*place.ravel())})
            place[0] += padding / 2
            resized.append(record | {"bbox": LAYOUTS[layout](*(place * scale).ravel())})
    val = TableDataset(builder.build())
    assert scored(tmp_path, plain, val=val)[1]["bbox"] > 0.5
    if layout == "corners":  # Taken for sizes, they may end outside, which is refused first.
        message += "|far outside"
    with pytest.raises(InputError, match=message):
        scored(tmp_path, resized, val=val)


def test_polygons_and_keypoints_may_be_fractions(tmp_path):
    content = records(
        segmentation=lambda n: [(outline(n)[0] / np.tile((60, 40), 4)).tolist()],
        keypoints=lambda n: (points(n) / np.tile((60, 40, 2), 2)).tolist(),
    )
    assert scored(tmp_path, content)[1] == {"bbox": 1, "segm": 1, "keypoints": 1}


@pytest.mark.parametrize("seed", range(10))
def test_random_boxes_are_read_as_written(tmp_path, seed):
    val, truth = scene(tmp_path)
    rng = np.random.default_rng(seed)
    content = [record | {"bbox": rng.uniform(20, 120, 4).tolist()} for record in truth * 20]
    (tmp_path / "results.json").write_text(json.dumps(content))
    first = read_results(tmp_path / "results.json", {"val": val})[1][0]
    own = [record for record in content if record["image_id"] == 0]
    assert first.boxes.tolist() == [record["bbox"] for record in own]
    assert first.labels.tolist() == [record["category_id"] for record in own]


def test_classes_counted_from_zero_pass_over_an_empty_parent_class(tmp_path, caplog):
    val, truth = scene(tmp_path, categories=dict(enumerate(("pets", *NAMES))))
    content = [record | {"category_id": record["category_id"] - 1} for record in truth]
    assert scored(tmp_path, content, val=val)[1] == {"bbox": 1}
    assert "ids minus 1" in caplog.text


def test_classes_in_an_unknown_order_are_refused(tmp_path):
    val, truth = scene(tmp_path)
    content = [record | {"category_id": 4 - record["category_id"]} for record in truth]
    with pytest.raises(InputError, match="1 on yak, not cat.*category_name"):
        scored(tmp_path, content, val=val)


@pytest.mark.parametrize("written", [lambda id: id + 1, "photo_{:02}.jpg".format])
def test_image_ids_may_count_from_one_or_be_file_names(tmp_path, written):
    val, truth = scene(tmp_path)
    content = [record | {"image_id": written(record["image_id"])} for record in truth]
    assert scored(tmp_path, content, val=val)[1] == {"bbox": 1}


def test_class_names_match_in_any_spelling_and_further_classes_are_left_out(tmp_path):
    content = records(bbox=box, category_name=("Cat", " dog", "YAK").__getitem__)
    further = content[0] | {"category_name": "emu", "score": 1.0}
    assert scored(tmp_path, [further, *content])[1] == {"bbox": 1}
    with pytest.raises(InputError, match=r"classes \('emu'\)"):  # It may be their name for cats.
        scored(tmp_path, [further, *content[1:]])
    with pytest.raises(InputError, match=r"classes \('Cat'\)"):
        scored(tmp_path, [further | {"category_name": "cat"}, *content])


def test_namesakes_are_compared_once_each(tmp_path, monkeypatch):
    builder = TableBuilder(tmp_path / "val.json", tmp_path)
    names = [f"case{n}/image.jpg" for n in range(50)]
    for n, name in enumerate(names):
        builder.add_image(n, name, 60, 40)
    compare = Mock(wraps=readings._shared_depth)
    monkeypatch.setattr(readings, "_shared_depth", compare)
    dataset = TableDataset(builder.build())
    reading, _ = readings.images_by_name([f"/elsewhere/{name}" for name in names], dataset)
    assert list(reading.numbers.values()) == list(range(50))
    assert compare.call_count == 50


def test_our_predictions_are_matched_by_name_and_by_the_images_beside_them(tmp_path):
    sets = {"val": made(tmp_path), "test": made(tmp_path, "abd", source="test.json")}
    content = records(
        (1,), (1,), bbox=box, file_name=lambda _: "a.jpg", category_name=NAMES.__getitem__
    )
    with pytest.raises(InputError, match=r"fits val and test equally.*--data PATH#val"):
        scored(tmp_path, content, **sets)
    images = [{"id": n, "file_name": f"{stem}.jpg"} for n, stem in enumerate("abd", 1)]
    (tmp_path / "images.json").write_text(json.dumps({"images": images, "categories": []}))
    assert scored(tmp_path, content, **sets) == ("test", {"bbox": 0.33})


def test_folders_tell_namesakes_apart(tmp_path):
    val, test = made(tmp_path), made(tmp_path, source="test.json")
    content = records(bbox=box, file_name=lambda n: f"D:\\pets\\test\\{'abc'[n]}.jpg")
    assert scored(tmp_path, content, val=val, test=test) == ("test", {"bbox": 1})
    with pytest.raises(InputError, match="match no single image of val"):
        scored(tmp_path, content, val=val)


def test_a_set_without_objects_takes_any_named_class(tmp_path):
    val = made(tmp_path, classes=(), empty=True)
    file = tmp_path / "results.json"
    file.write_text(json.dumps(records(bbox=box, category_name=NAMES.__getitem__)[:2]))
    _, found, tasks = read_results(file, {"val": val})
    assert score(val, found, tasks).metrics["bbox"]["FP"] == 2


def test_no_detections_score_zero(tmp_path):
    assert scored(tmp_path, []) == ("val", {"bbox": 0})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (records((7, 8, 10)), r"1 of them, such as 10, match no.*PATH#val"),
        (records(classes=(3, 5, 40)), r"classes \(40\).*3: cat"),
        (records(bbox=box, category_name=lambda _: "emu"), r"classes \('emu'\)"),
        (records(classes=(3, 5, 5.5)), "category_id"),
        (records(bbox=lambda _: [1, 2, 3]), r"detection 1, on a\.jpg, has no bbox"),
        (records(segmentation=lambda _: {"size": [4, 6], "counts": [24]}), "mask of 6x4"),
        (records(segmentation=lambda _: {"size": [40, 60], "counts": "1"}), "do not cover"),
        (records(keypoints=lambda _: [1] * 9), "9 numbers for 2 keypoints"),
        (records(rbox=box), "no bbox, segmentation, keypoints or obb"),
        ({"annotations": [{"image_id": 7, "category_id": 3, "bbox": box(0)}]}, "`score`"),
    ],
)
def test_faults_are_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        scored(tmp_path, content)
