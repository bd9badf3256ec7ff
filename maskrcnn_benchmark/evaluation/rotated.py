"""The average precision of rotated boxes: COCO's rules, with the overlap of the polygons.

Shapes: T IoU thresholds, Q recall thresholds, D detections and G objects of one class in an image.
"""

from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.evaluation.coco_format import EvaluatedImage, Results
from maskrcnn_benchmark.evaluation.results import PER_CLASS
from maskrcnn_benchmark.layers.rotated_overlap import bounds_meet, polygon_overlaps

Floats = NDArray[np.float64]

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_BLOCK = 256
"""How many detections are compared with an image's objects at once."""


def rotated_average_precision(
    dataset: TableDataset, results: Results, max_detections: int
) -> dict[str, float]:
    """AP, AP50, AP75 and each class's AP. The first three are -1 if all objects are crowds."""
    by_class = {}
    for label, images in sorted(match_rotated(dataset, results, max_detections).items()):
        objects = sum(image["gtIgnore"].count(False) for image in images)
        if objects:
            by_class[dataset.table.classes.names[label - 1]] = _class_precision(images, objects)
    if not by_class:
        return {"AP": -1.0, "AP50": -1.0, "AP75": -1.0}
    by_threshold = np.mean(list(by_class.values()), axis=0)
    metrics = {"AP": by_threshold.mean(), "AP50": by_threshold[0], "AP75": by_threshold[5]}
    metrics |= {PER_CLASS + name: values.mean() for name, values in by_class.items()}
    return {name: float(value) for name, value in metrics.items()}


def match_rotated(
    dataset: TableDataset, results: Results, max_detections: int
) -> dict[int, list[EvaluatedImage]]:
    """Match the best `max_detections` of a class in each image with its objects.

    Returns each label's images that have objects or detections of it, in the table's order.
    """
    table = dataset.table
    true_corners = table.vertices.reshape(len(table.labels), 4, 2)
    found_corners = np.array(results.shapes, np.float64).reshape(-1, 4, 2)
    objects = _by_label_and_row(table.labels, table.object_rows())
    detections = _by_label_and_row(results.labels, results.rows)
    scored_rows = set(dataset.rows.tolist())

    images = defaultdict(list)
    for label, row in sorted({*objects, *detections}):
        if row not in scored_rows:
            continue
        found = np.array(detections[label, row], np.int64)
        found = found[np.argsort(-results.scores[found], kind="stable")[:max_detections]]
        true = objects[label, row]
        crowd = table.crowd[true]
        matched, ignored = _match(found_corners[found], true_corners[true], crowd)
        image = EvaluatedImage(
            image_id=row + 1,
            gtIgnore=crowd.tolist(),
            dtScores=results.scores[found].tolist(),
            dtMatches=matched.tolist(),
            dtIgnore=ignored.tolist(),
        )
        images[label].append(image)
    return images


def _by_label_and_row(
    labels: NDArray[np.int64], rows: NDArray[np.int64]
) -> defaultdict[tuple[int, int], list[int]]:
    """The indices that have each pair of a label and a table row."""
    groups = defaultdict(list)
    for index, pair in enumerate(zip(labels.tolist(), rows.tolist(), strict=True)):
        groups[pair].append(index)
    return groups


def _match(
    found: Floats, true: Floats, crowd: NDArray[np.bool_]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which detections [D, 4, 2], best first, match an object, and which only a crowd: two [T, D].

    Each takes the free object that it overlaps most. A crowd takes any number of detections.
    """
    matched = np.zeros((len(_IOU_THRESHOLDS), len(found)), bool)
    ignored = np.zeros_like(matched)
    if not len(found) or not len(true):
        return matched, ignored
    columns = close_pairs(found, true, crowd, _IOU_THRESHOLDS[0])
    pairs = list(zip(*(column.tolist() for column in columns), strict=True))
    pairs.sort(key=lambda pair: (pair[0], crowd[pair[1]], -pair[2], -pair[1]))
    for level, threshold in enumerate(_IOU_THRESHOLDS.tolist()):
        taken = set()
        for detection, target, overlap in pairs:
            if overlap < threshold or target in taken or matched[level, detection]:
                continue
            matched[level, detection] = True
            if crowd[target]:
                ignored[level, detection] = True
            else:
                taken.add(target)
    return matched, ignored


def close_pairs(
    found: NDArray[np.floating],
    true: NDArray[np.floating],
    crowd: NDArray[np.bool_],
    least: float,
) -> tuple[NDArray[np.int64], NDArray[np.int64], Floats]:
    """The detection, the object and the overlap of each pair that overlaps by `least` or more.

    The overlap is the IoU, or with a crowd the share of the detection that lies in it. The pairs
    are in the order of their detections, and then of their objects.
    """
    detections = torch.tensor(found, dtype=torch.float64)
    objects = torch.tensor(true, dtype=torch.float64)
    blocks = enumerate(detections.split(_BLOCK))
    pairs = torch.cat(
        [bounds_meet(one, objects).nonzero() + torch.tensor([n * _BLOCK, 0]) for n, one in blocks]
    )
    overlaps = polygon_overlaps(pairs, detections, objects, torch.tensor(crowd))
    close = overlaps >= least
    return pairs[close, 0].numpy(), pairs[close, 1].numpy(), overlaps[close].numpy()


def _class_precision(images: list[EvaluatedImage], objects: int) -> Floats:
    """One class's AP [T]: the mean, over the recalls, of the best precision at or beyond each."""
    order = np.argsort(-np.concatenate([image["dtScores"] for image in images]), kind="stable")
    matched = np.hstack([np.array(image["dtMatches"], bool) for image in images])[:, order]
    ignored = np.hstack([np.array(image["dtIgnore"], bool) for image in images])[:, order]
    averages = []
    for is_matched, is_ignored in zip(matched, ignored, strict=True):
        hits = is_matched[~is_ignored].cumsum()
        precision = hits / np.arange(1, len(hits) + 1)
        best = np.maximum.accumulate(precision[::-1])[::-1]
        places = np.searchsorted(hits / objects, _RECALLS)
        averages.append(np.append(best, 0)[places].mean())  # A recall never reached counts 0.
    return np.array(averages)
