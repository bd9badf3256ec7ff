"""Spoil some of a run's validation labels, and count how many the ranking of label errors finds.

RUN is the folder of a run, or of `maskrcnn test`. Its saved detections are used, so no model runs.
"""

import argparse
import copy
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.reporting.label_errors import (
    LOOSE_BOX,
    MISSED,
    WRONG_CLASS,
    Suspect,
    rank_label_errors,
)
from maskrcnn_benchmark.reporting.overlaps import overlapping
from maskrcnn_benchmark.reporting.review import ResultFiles
from maskrcnn_benchmark.reporting.saved_run import SavedRun

_CHANGES = {MISSED: "removed", WRONG_CLASS: "renamed", LOOSE_BOX: "shifted"}
_SHIFTS = 0.2, 0.5
"""The range of a shift's length, in units of the box's width and height."""


def spoil(
    dataset: TableDataset, share: float, seed: int
) -> tuple[TableDataset, dict[int, str], np.ndarray]:
    """The spoilt data set, the error of each changed object, and the objects that are left."""
    table, rng = dataset.table, np.random.default_rng(seed)
    candidates = np.flatnonzero(~table.crowd)
    chosen = rng.choice(candidates, round(share * len(candidates)), replace=False).tolist()
    errors = {index: list(_CHANGES)[number % 3] for number, index in enumerate(chosen)}
    labels, boxes, is_left = table.labels.copy(), table.boxes.copy(), np.ones_like(table.crowd)
    for index, kind in errors.items():
        if kind == MISSED:
            is_left[index] = False
        elif kind == WRONG_CLASS:
            labels[index] = rng.choice(np.setdiff1d(table.labels, labels[index]))
        else:
            angle = rng.uniform(0, 2 * np.pi)
            step = rng.uniform(*_SHIFTS) * np.array([np.cos(angle), np.sin(angle)])
            boxes[index, :2] += step * boxes[index, 2:]
    left, spoilt = np.flatnonzero(is_left), copy.copy(dataset)
    spoilt.table = replace(  # The ranking reads no other field of the objects.
        table,
        object_starts=np.searchsorted(left, table.object_starts),
        labels=labels[left],
        boxes=boxes[left],
        crowd=table.crowd[left],
    )
    return spoilt, errors, left


def subject(suspect: Suspect, dataset: TableDataset, left: np.ndarray) -> int | None:
    """The unspoilt object that a suspect is about: its label, or the one under its detection."""
    if suspect.index is not None:
        return int(left[suspect.index])
    span = dataset.table.objects(suspect.row)
    pairs = overlapping(np.array([suspect.box]), dataset.table.boxes[span], 0.5)
    return span.start + int(pairs.second[pairs.iou.argmax()]) if len(pairs.iou) else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--share", type=float, default=0.05)
    arguments = parser.parse_args()
    run = SavedRun(arguments.run)
    dataset = run.test_set(run.sets[0])
    files = ResultFiles(run.result_folder(run.sets[0]), dataset)
    detections = {row: files.boxes(row) for row in dataset.rows.tolist()}

    made, found, named, others, shares = Counter(), Counter(), 0, Counter(), []
    for seed in range(arguments.seeds):
        spoilt, errors, left = spoil(dataset, arguments.share, seed)
        hits = {}
        for suspect in rank_label_errors(spoilt, detections)[: 2 * len(errors)]:
            if (index := subject(suspect, dataset, left)) in errors:
                hits.setdefault(index, suspect.kind)
            else:
                others[suspect.kind] += 1
        made.update(errors.values())
        found.update(errors[index] for index in hits)
        named += sum(errors[index] == kind for index, kind in hits.items())
        shares.append(len(hits) / len(errors))
        print(f"seed {seed}: {len(hits)} of {len(errors)} in the top {2 * len(errors)}")
    print(f"found: {np.mean(shares):.1%}, from {min(shares):.1%} to {max(shares):.1%}")
    for kind, change in _CHANGES.items():
        print(f"  {change}: {found[kind] / made[kind]:.1%}")
    print(f"  of those found, with the right kind: {named / max(found.total(), 1):.1%}")
    print("other entries, for each seed:")
    for kind, count in others.most_common():
        print(f"  {kind}: {count / arguments.seeds:.1f}")


if __name__ == "__main__":
    main()
