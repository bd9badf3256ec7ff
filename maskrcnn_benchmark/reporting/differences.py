"""Whether two runs were scored on the same data, and whether their AP differs beyond chance."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.record import image_keys
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.coco_format import collect_results
from maskrcnn_benchmark.evaluation.results import OWN_AP
from maskrcnn_benchmark.evaluation.scoring import detection_limit, scoring_options
from maskrcnn_benchmark.reporting.resampling import Matches, resampled
from maskrcnn_benchmark.reporting.review import ResultFiles
from maskrcnn_benchmark.reporting.saved_run import SavedRun, ScoredSet

_LEAST_IMAGES = 10
_ROUNDING = 1e-3

ImageKey = tuple[int, bytes, int]
"""What identifies an image: hashes of its content and labels, and how many such come before it."""


class Side:
    """One run's scores on one set, with the set's images if they are still as they were scored."""

    def __init__(self, name: str, run: SavedRun, scored: ScoredSet) -> None:
        """Load the run's test set for resampling, or record in `fault` why that is not possible."""
        self.name = name
        self.run = run
        self.scored = scored
        self.rows: dict[ImageKey, int] = {}
        """Each image's row in the annotation table."""
        self.listing = ""
        """The fingerprint that the run recorded of the set, if any."""
        self.fault = ""
        """Why the set cannot be resampled, if it cannot."""
        self._matches: dict[str, Matches] = {}
        self._samples: dict[tuple[str, bytes], NDArray[np.float64]] = {}
        try:
            self.listing = run.record.scored.get(scored.name, "")
            if not self.tasks:
                self.listing = self.listing or run.record.testing  # A classifier has only this.
                raise InputError("Only a detector's AP can be resampled, and it has none here.")
            self._dataset = run.test_set(scored)
            self.rows = _rows_by_key(self._dataset.table, self._dataset.rows)
        except (InputError, OSError, msgspec.DecodeError) as error:
            self.fault = str(error)

    @cached_property
    def tasks(self) -> list[str]:
        """The tasks that have an AP, by COCO's rules or the data set's own."""
        return [
            task
            for task, metrics in self.scored.headline().items()
            if any(metrics.get(name) not in (None, -1) for name in ("AP", OWN_AP))
        ]

    def shared(self, other: "Side") -> list[ImageKey]:
        """The images that both sides have, with the same labels."""
        return sorted(self.rows.keys() & other.rows.keys())

    def samples(self, task: str, images: list[ImageKey]) -> NDArray[np.float64]:
        """The AP on these images, and then on each resampling of them."""
        rows = np.array([self.rows[image] for image in images])
        key = task, rows.tobytes()
        if key not in self._samples:
            self._samples[key] = self._matched(task).average_precision(rows, resampled(len(rows)))
        return self._samples[key]

    def _matched(self, task: str) -> Matches:
        """The run's saved detections of a task, matched to the labels. They are matched once."""
        if task not in self._matches:
            dataset = self._dataset
            files = ResultFiles(self.run.result_folder(self.scored), dataset, [task])
            found = [files.whole(row) for row in dataset.rows.tolist()]
            cfg = self.run.cfg
            may_count_all = scoring_options(cfg)["may_count_all"]
            limit = detection_limit(dataset, found, task, cfg.TEST.MAX_DETECTIONS, may_count_all)
            matches = Matches(dataset, collect_results(dataset, found, task), limit)
            (whole,) = matches.average_precision(dataset.rows, np.ones((1, len(dataset))))
            # Without a record of its data, only the run's score shows that the labels are the same.
            stated = None if self.listing else self.scored.headline()[task].get("AP")
            if stated is not None and not abs(whole - stated) < _ROUNDING:
                raise InputError(
                    f"The saved detections of {self.name} now get a {task} AP of {whole:.3f}, not "
                    f"{stated:.3f}, so its labels seem to have changed."
                )
            self._matches[task] = matches
        return self._matches[task]


@dataclass(frozen=True)
class Difference:
    """How much higher the AP of `name` is than that of `baseline`, with its 95% interval."""

    name: str
    baseline: str
    task: str
    images: int
    value: float
    low: float
    high: float

    @property
    def has_interval(self) -> bool:
        """Whether there are enough images for the interval to mean anything."""
        return self.images >= _LEAST_IMAGES

    @property
    def is_clear(self) -> bool:
        """Whether the interval excludes 0."""
        return self.has_interval and (self.low > 0 or self.high < 0)

    @property
    def verdict(self) -> str:
        """A phrase that says whether the run is better, worse, or cannot be told apart."""
        if not self.has_interval:
            return "too few images to tell"
        if not self.is_clear:
            return "within what resampling gives"
        return f"{'better' if self.low > 0 else 'worse'}, beyond what resampling gives"

    def __str__(self) -> str:
        """A line with the difference in AP, its 95% interval and the verdict."""
        interval = f" (95%: {self.low:+.3f} to {self.high:+.3f})" if self.has_interval else ""
        return (
            f"{self.name} against {self.baseline}, on {self.images:,} images: {self.task} AP "
            f"{self.value:+.3f}{interval}, {self.verdict}"
        )


def difference(baseline: Side, other: Side, task: str) -> Difference:
    """Measure how much higher `other`'s AP is than the baseline's, by a paired bootstrap.

    Only the images that both have, with the same labels, count.
    """
    images = baseline.shared(other)
    value, *samples = other.samples(task, images) - baseline.samples(task, images)
    if np.isnan(value):
        raise InputError("The images that both were scored on have no objects.")
    low, high = np.nanpercentile(samples, [2.5, 97.5]).tolist()
    return Difference(other.name, baseline.name, task, len(images), float(value), low, high)


def how_data_differs(baseline: Side, other: Side) -> str:
    """A note on how the two sides' data differs, or "" if their images and labels are the same."""
    names = f"{baseline.name} and {other.name}"
    remedy = 'Score each with "maskrcnn test RUN --data PATH --output DIR", and compare those.'
    if baseline.fault or other.fault:
        if not (baseline.listing and other.listing):
            return f"Whether {names} were scored on the same data is not known."
        if baseline.listing == other.listing:
            return ""
        return f"The validation sets of {names} differ, going by their records. {remedy}"
    if baseline.rows.keys() == other.rows.keys():
        return ""
    contents = [Counter(content for content, _, _ in side.rows) for side in (baseline, other)]
    common = (contents[0] & contents[1]).total()
    alike = len(baseline.shared(other))
    counts = (
        f"The validation sets of {names} differ, so their scores do not compare. Of their "
        f"{len(baseline.rows):,} and {len(other.rows):,} images, {common:,} are in both"
    )
    if common > alike:
        counts += f", and {common - alike:,} of those have other labels"
    if alike:
        counts += f". The difference is measured on the {alike:,} that are alike"
    return f"{counts}. {remedy}"


def _rows_by_key(table: AnnotationTable, rows: NDArray[np.int64]) -> dict[ImageKey, int]:
    """The given table rows, by the key of their image.

    File names, ids and the order of images and objects do not count.
    """
    contents = image_keys(table, False).tolist()
    seen = Counter[tuple[int, bytes]]()
    by_key = {}
    for row in rows.tolist():
        span = table.objects(row)
        objects = sorted(_object_digest(table, index) for index in range(span.start, span.stop))
        content = contents[row]
        labels = hashlib.sha256(b"".join(objects)).digest()
        by_key[content, labels, seen[content, labels]] = row
        seen[content, labels] += 1
    return by_key


def _object_digest(table: AnnotationTable, index: int) -> bytes:
    """A digest of one object, to a hundredth of a pixel."""
    first, last = table.vertex_starts[table.polygon_starts[index : index + 2]]
    numbers = table.boxes[index], table.keypoints[index], table.vertices[first:last]
    kind = table.classes.names[table.labels[index] - 1], bool(table.crowd[index])
    digest = hashlib.sha256(ascii(kind).encode())
    for part in numbers:
        digest.update((part.round(2) + 0.0).tobytes())  # Adding turns -0 into 0.
    digest.update(table.run_lengths(index).tobytes())
    return digest.digest()
