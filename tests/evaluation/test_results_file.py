"""Results that other tools wrote are scored on the right images and classes, or refused."""

import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.formats.builder import TableBuilder
from maskrcnn_benchmark.errors import InputError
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
    with pytest.raises(InputError, match=r"from 0 or from 1.*category_name"):
        scored(tmp_path, content)


def test_a_plain_list_has_the_ids_of_its_annotation_file_even_if_it_is_wrong(tmp_path):
    val = made(tmp_path, classes=(1, 2, 3))
    assert scored(tmp_path, records((8, 9), (1, 2), bbox=lambda n: box(n + 1)), val=val)[1] == {
        "bbox": 0
    }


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
        (records(bbox=lambda _: [1, 2, 3]), r"detection 1, on a\.jpg, has no bbox"),
        (records(segmentation=lambda _: {"size": [4, 6], "counts": [24]}), "mask of 6x4"),
        (records(segmentation=lambda _: {"size": [40, 60], "counts": "1"}), "do not cover"),
        (records(keypoints=lambda _: [1] * 9), "9 numbers for 2 keypoints"),
        (records(rbox=box), "no bbox, segmentation or keypoints"),
        ({"annotations": [{"image_id": 7, "category_id": 3, "bbox": box(0)}]}, "`score`"),
    ],
)
def test_faults_are_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        scored(tmp_path, content)
