import numpy as np
import pytest
from reports import data_set, detections, square

from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.scoring import score
from maskrcnn_benchmark.reporting.mistakes import NOTHING, Tally, analyse


def test_each_kind_of_error_is_told_apart():
    crowd = 1, [0, 500, 400, 400], True
    truth = [(1, square(0)), (2, square(100)), (1, square(200)), (2, square(300)), crowd]
    found = detections(
        (1, square(2), 0.9),  # a duplicate of the next, which scores higher
        (1, square(0), 0.95),
        (1, square(100), 0.9),  # of the wrong class
        (1, square(230), 0.9),  # a poor box
        (2, square(800), 0.9),  # on background
        (1, square(50, 600), 0.9),  # in the crowd
        (1, square(400), 0.6),  # correct, so that the threshold is low
        (1, square(500), 0.6),
        (2, square(900), 0.2),  # below it
    )
    analysis = analyse(data_set([[*truth, (1, square(400)), (1, square(500))]]), {0: found})
    assert 0.2 < analysis.threshold <= 0.6
    assert analysis.kinds == {"duplicate": 1, "class": 1, "box": 1, "background": 1, "missed": 1}
    wrong = {(2, 1): 1, (NOTHING, 1): 2, (NOTHING, 2): 1, (1, NOTHING): 1, (2, NOTHING): 1}
    assert analysis.confusion == {(1, 1): 3, **wrong}
    assert analysis.images == {0: Tally(3, 4, 3)}
    assert analysis.of_classes() == {1: Tally(3, 3, 1), 2: Tally(0, 1, 2)}


def test_the_curves_give_the_scorers_ap50_and_the_counts_add_up():
    rng = np.random.default_rng(0)
    images, found = [], []
    for _ in range(30):
        boxes = np.hstack([rng.uniform(0, 150, (8, 2)), rng.uniform(30, 90, (8, 2))])
        labels = rng.integers(1, 4, 8)
        images.append([(int(n), b.tolist()) for n, b in zip(labels, boxes)])
        images[-1][0] += (True,)
        picks = rng.integers(0, 8, 14)
        guesses = np.where(rng.random(14) < 0.8, labels[picks], 1)
        found.append(
            Detections(boxes[picks] + rng.uniform(0, 14, (14, 4)), rng.random(14), guesses)
        )
    dataset = data_set(images, 3)
    analysis = analyse(dataset, dict(enumerate(found)))
    expected = score(dataset, found, ["bbox"]).metrics["bbox"]["AP50"]
    assert 0.1 < expected < 0.9
    assert np.mean(list(analysis.precisions.values())) == pytest.approx(expected)
    total = analysis.by_threshold[analysis.threshold]
    assert total.f1 == max(tally.f1 for tally in analysis.by_threshold.values())
    for tallies in (analysis.images, analysis.of_classes()):
        assert Tally(*np.sum([[*vars(t).values()] for t in tallies.values()], 0)) == total
    assert analysis.kinds.total() - analysis.kinds["missed"] == total.false


def test_images_without_objects_or_detections():
    found = {0: detections(), 1: detections((1, square(0), 0.9)), 2: detections()}
    analysis = analyse(data_set([[(1, square(0))], [], []]), found)
    assert analysis.images == {0: Tally(0, 0, 1), 1: Tally(0, 1, 0), 2: Tally(0, 0, 0)}
    assert not analysis.precisions[1].any()
