import csv
import json
import shutil
from pathlib import Path

import hotcoco
import numpy as np
import pytest
from PIL import Image
from reports import RELEASE, Page, data_set, detections, square

from maskrcnn_benchmark.engine import training_labels
from maskrcnn_benchmark.engine.report import write_report
from maskrcnn_benchmark.reporting.label_errors import rank_label_errors
from maskrcnn_benchmark.reporting.overlaps import overlapping
from maskrcnn_benchmark.reporting.pictures import close_up


def sound_images(count=20, scale=1.0):
    """Labels, and the detections of a good model whose scores go up to `scale`."""
    rng = np.random.default_rng(0)
    truth = [[(1 + n % 2, square(100 * n)) for n in range(8)] for _ in range(count)]
    found = [
        [(label, box + rng.uniform(-1, 1, 4), scale * rng.uniform(0.9, 1)) for label, box in image]
        + [(1 + n % 2, square(100 * n, 300), scale * rng.uniform(0, 0.1)) for n in range(4)]
        for image in truth
    ]
    return truth, found


def ranked(truth, found):
    return rank_label_errors(data_set(truth), dict(enumerate(detections(*f) for f in found)))


def listed(folder):
    with open(folder / "label_errors.csv", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("scale", [1, 0.45])
def test_each_kind_is_found_once_whatever_the_models_scores(scale):
    truth, found = sound_images(scale=scale)
    assert ranked(truth, found) == []
    truth[0][0] = 2, square(0)
    truth[1][1] = 2, square(115, 10)
    truth[2][2] = 1, square(230, 5)
    truth[3].append((1, square(0, 600)))
    del truth[4][3]
    found[4].append((1, square(301), 0.9 * scale))  # The same object, as another class.
    suspects = ranked(truth, found)
    assert {s.row: (s.kind, s.index, s.label) for s in suspects} == {
        0: ("wrong_class", 0, 1),
        1: ("loose_box", 9, 2),
        2: ("loose_box", 18, 1),
        3: ("no_object", 32, None),
        4: ("missed", None, 2),
    }
    scores = [suspect.score for suspect in suspects]
    assert len(scores) == 5 and scores == sorted(scores, reverse=True)


def test_the_models_own_faults_are_not_blamed_on_the_labels():
    truth, found = sound_images()
    found[0].append((1, square(4), 0.95))  # a duplicate
    found[1] += [(1, [np.nan] * 4, 0.9), (1, square(0, 700), np.nan)]
    truth[2].append((1, [0, 500, 400, 400], True))
    found[2].append((1, square(100, 600), 0.99))  # within that crowd
    truth[3].append((1, square(20)))  # The model gives it one box with its neighbour.
    assert ranked(truth, found) == []
    for image in truth:  # The model never finds these.
        image.append((2, [900, 900, 5, 5]))
    assert ranked(truth, found) == []
    assert ranked(truth, [[] for _ in truth]) == []


def test_a_model_that_has_learnt_nothing_suggests_no_class():
    truth, _ = sound_images(2)
    guesses = [(1, square(100 * n, 300), 0.25) for n in range(9)] * 10
    assert ranked(truth, [[(1, square(100), 0.4), *guesses], guesses]) == []


def test_objects_are_missed_where_half_or_all_lack_labels():
    truth, found = sound_images()
    for left, count in ((4, 80), (0, 160)):
        suspects = ranked([image[:left] for image in truth], found)
        assert [suspect.kind for suspect in suspects] == ["missed"] * count


def test_overlaps_are_those_of_the_full_matrix():
    rng = np.random.default_rng(0)
    first, second = (rng.uniform(1, [900, 300, 60, 60], (n, 4)) for n in (700, 500))
    second[0], regions = (0, 0, 900, 100), np.arange(500) < 9
    full = hotcoco.mask.bbox_iou(first, second, regions.tolist())
    pairs = overlapping(first, second, 0.1, regions)
    np.testing.assert_array_equal(pairs[:2], np.nonzero(full >= 0.1))
    np.testing.assert_array_equal(pairs.iou, full[full >= 0.1])


def test_a_picture_is_a_crop_around_its_object():
    image = np.zeros((300, 9000, 3), np.uint8)
    image[100:140, 8000:8040] = 0, 255, 0
    crop = close_up(image, np.array([[0.0, 0, 9, 9], [8000, 100, 40, 40]]), 1, None)
    assert crop.shape == (256, 256, 3) and (crop[72:184, 72:184] == (0, 255, 0)).all()
    assert crop[64, 128].tolist() == [0, 160, 255] and not crop[:56].any()
    assert close_up(image, np.array([[9500.0, -70, 0, 0]]), 0, None).shape == (256, 256, 3)


@pytest.mark.slow
def test_the_page_and_the_table_name_the_errors(tmp_path, maskrcnn):
    truth, found = sound_images()
    truth[7][0] = 2, square(0)
    del truth[3][1]
    names = [f"={n}.png" for n in range(len(truth))]
    for name in names:
        Image.new("1", (800, 400)).save(tmp_path / name)
    labels = {
        "images": [
            {"id": n, "file_name": name, "width": 800, "height": 400}
            for n, name in enumerate(names)
        ],
        "categories": [{"id": 1, "name": "@cat"}, {"id": 2, "name": "<b>dog"}],
        "annotations": [
            {"id": 8 * n + k + 1, "image_id": n, "category_id": label, "bbox": box}
            for n, image in enumerate(truth)
            for k, (label, box) in enumerate(image)
        ],
    }
    results = [
        {"image_id": n, "category_id": label, "bbox": list(box), "score": score}
        for n, image in enumerate(found)
        for label, box, score in image
    ]
    (tmp_path / "val.json").write_text(json.dumps(labels))
    (tmp_path / "found.json").write_text(json.dumps(results))
    words = "--results", tmp_path / "found.json", "--output", tmp_path / "out"
    assert maskrcnn("test", *words, "DATASETS.TEST", tmp_path / "val.json")[0] == 0

    columns = "rank", "kind", "set", "file_name", "label", "label_width", "suggested"
    rows = listed(tmp_path / "out")
    assert [[row[name] for name in columns] for row in rows] == [
        ["1", "wrong_class", "val", "'=7.png", "<b>dog", "50.0", "'@cat"],
        ["2", "missed", "val", "'=3.png", "", "", "<b>dog"],
    ]
    assert float(rows[1]["suggested_x"]) == round(found[3][1][1][0], 2)
    text = Page(tmp_path / "out").text
    assert "1. Wrong class <b>dog , but looks like @cat =7.png" in text
    assert "All 20 images were searched" in text
    write_report(tmp_path / "out", label_images=2)
    assert "sample of 2 of the 20" in Page(tmp_path / "out").text and not listed(tmp_path / "out")


@pytest.fixture
def release(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "copy"))
    return Path("run")


@pytest.mark.slow
def test_the_commands_search_training_labels_within_bounds(release, maskrcnn, monkeypatch):
    assert maskrcnn("report", release)[0] == 0
    assert "train (training labels) All 6 images were searched" in Page(release).text
    of_run = [row for row in listed(release) if row["used_for"] == "training"]
    assert maskrcnn("test", release, "--data", "shapes", "--output", "out")[0] == 0
    of_test = [row for row in listed(Path("out")) if row["used_for"] == "training"]
    assert of_run and [r["suggested_x"] for r in of_run] == [r["suggested_x"] for r in of_test]

    monkeypatch.setattr(training_labels, "SECONDS", 0)
    write_report(release)
    assert "A sample of 1 of the 6 images" in Page(release).text
    assert maskrcnn("report", release, "--label-images", 3, "MODEL.DEVICE", "cpu")[0] == 0
    assert "A sample of 3 of the 6 images" in Page(release).text
    assert maskrcnn("report", release, "--label-images", 0)[0] == 0
    assert "Likely label errors" not in Page(release).text


def test_without_weights_or_an_end_only_test_labels_are_searched(release):
    (release / "model_final.pth").unlink()
    write_report(release)
    text = Page(release).text
    assert "Training labels are left out. There is no checkpoint" in text and "All 2 images" in text
    (release / "summary.json").unlink()
    write_report(release)
    assert "Training labels were not searched" in Page(release).text
