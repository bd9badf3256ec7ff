"""A rotated model's mistakes, thresholds and label errors go by the polygons."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.formats.builder import TableBuilder
from maskrcnn_benchmark.engine.thresholds import _suggest_thresholds
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.scoring import score
from maskrcnn_benchmark.reporting.label_errors import MISSED, rank_label_errors
from maskrcnn_benchmark.reporting.mistakes import Tally, analyse
from maskrcnn_benchmark.reporting.pictures import close_up, truth_and_prediction
from maskrcnn_benchmark.reporting.review import ResultFiles

TASKS = ("bbox", "obb")


def ship(x, y, degrees=45):
    return cv2.boxPoints(((x, y), (80, 8), degrees)).astype(float)


def bounds_of(corners):
    return np.hstack([corners.min(-2), np.ptp(corners, axis=-2)])


def harbour(ships):
    builder = TableBuilder(Path("ships.json"))
    builder.add_class(1, "ship")
    for image in (0, 1):  # The second is empty.
        builder.add_image(image, f"{image}.png", 4000, 200)
    for corners in ships:
        builder.add_object(0, 1, box=bounds_of(corners).tolist(), mask=[corners.ravel().tolist()])
    return TableDataset(replace(builder.assemble(), is_rotated=True))


def detections(ships, scores):
    corners = np.reshape(ships, (-1, 4, 2))
    labels = np.ones(len(corners), np.int64)
    return Detections(bounds_of(corners), np.array(scores, float), labels, corners=corners)


def test_a_box_on_the_other_diagonal_is_a_mistake_and_raises_the_threshold(tmp_path):
    places = range(100, 1100, 100)
    dataset = harbour([ship(x, 100) for x in places])
    ships = [ship(x, 100, 45 if x <= 600 else -45) for x in places]
    found = [detections(ships, [0.9] * 6 + [0.6] * 4), detections([], [])]
    metrics = score(dataset, found, TASKS, tmp_path).metrics
    assert metrics["bbox"]["AP50"] == 1

    files = ResultFiles(tmp_path, dataset, TASKS)
    analysis = analyse(dataset, {row: files.boxes(row) for row in (0, 1)})
    assert analysis.is_rotated
    assert analysis.by_threshold[0.5] == Tally(correct=6, false=4, missed=4)
    assert analysis.precisions[1].mean() == metrics["obb"]["AP50"]
    assert 0.6 < analysis.threshold < 0.9

    data = SimpleNamespace(name="val", loader=SimpleNamespace(dataset=dataset), folder=tmp_path)
    assert _suggest_thresholds(["ship"], [data], "", {"val": metrics}) == [analysis.threshold]

    upright = ResultFiles(tmp_path, dataset, ["bbox"])
    assert analyse(dataset, {0: upright.boxes(0)}).by_threshold[0.5] == Tally(10, 0, 0)


def test_unlabelled_neighbours_on_a_diagonal_are_each_listed():
    labelled = [ship(x, 100) for x in range(100, 3100, 100)]
    unlabelled = [ship(107, 93), ship(114, 86)]
    found = {0: detections(labelled + unlabelled, [0.95] * 32), 1: detections([], [])}
    suspects = rank_label_errors(harbour(labelled), found)
    assert [suspect.kind for suspect in suspects] == [MISSED, MISSED]
    np.testing.assert_array_equal([suspect.compared_box() for suspect in suspects], unlabelled)


def test_a_close_up_draws_the_rotated_box():
    crop = close_up(np.zeros((200, 200, 3), np.uint8), ship(100, 100)[None], 0, None)
    y, x = np.nonzero(crop[..., 2] > 200)
    assert np.ptp(x) > 100 and np.abs(x - y).max() < 20


def test_a_dim_close_up_is_brightened():
    box = np.array([[80.0, 80, 40, 40]])
    for level, shown in (0, 0), (10, 60), (60, 180), (200, 200):
        assert close_up(np.full((200, 200, 3), level, np.uint8), box, 0, None)[0, 0, 0] == shown


def test_a_crowded_truth_and_its_sparse_prediction_are_drawn_alike(tmp_path):
    ships = [ship(x, 100) for x in range(100, 3100, 100)]
    table = replace(harbour(ships).table, root=tmp_path)
    cv2.imwrite(str(tmp_path / "0.png"), np.zeros((200, 4000, 3), np.uint8))
    _, alone = truth_and_prediction(table, 0, detections(ships[:1], [0.9]), 0.5)
    rows, _ = np.nonzero(alone.any(axis=2))
    assert np.ptp(rows) < 22  # The ship spans 16 pixels, and no caption is above it.
