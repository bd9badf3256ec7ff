"""The part of the report that is about one test set's detections, from its COCO result files."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from types import GenericAlias
from typing import Annotated, TypeVar

import msgspec
import numpy as np

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.coco_format import Category
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.readings import labels_by_name
from maskrcnn_benchmark.evaluation.result_records import decode
from maskrcnn_benchmark.reporting.charts import COLOURS, Chart, line_chart
from maskrcnn_benchmark.reporting.drawing import class_colour
from maskrcnn_benchmark.reporting.mistakes import NOTHING, RECALLS, Analysis, Tally, analyse
from maskrcnn_benchmark.reporting.pictures import data_uri, truth_and_prediction
from maskrcnn_benchmark.utils.run_files import BOXES, CATEGORIES, detections_file

MOST_IMAGES = 2_000
_MOST_IN_MATRIX = 15
_MOST_MIX_UPS = 10
_EXAMPLES = 4


class _Record(msgspec.Struct, gc=False):
    """The fields that every record of a COCO result file has."""

    image_id: int | str
    category_id: int
    score: float


class _Box(_Record, gc=False):
    """A record of the file of boxes. `bbox` is x, y, width, height."""

    bbox: tuple[float, float, float, float]


class _RotatedBox(_Record, gc=False):
    """A record of the file of rotated boxes. `obb` is the x and y of four corners."""

    obb: Annotated[list[float], msgspec.Meta(min_length=8, max_length=8)]


class _Shape(_Record, gc=False):
    """A record's mask or keypoints, which stay encoded since most are never drawn."""

    segmentation: msgspec.Raw = msgspec.Raw()
    keypoints: msgspec.Raw = msgspec.Raw()


class _Rle(msgspec.Struct):
    """A mask as COCO's compressed run lengths."""

    counts: str


RecordT = TypeVar("RecordT", bound=_Record)


class ResultFiles:
    """The detections on a data set that are saved in `folder`, read image by image.

    It reads `bbox.json`, and `segm.json`, `keypoints.json` and `obb.json` if `tasks` has them.
    """

    def __init__(self, folder: Path, dataset: TableDataset, tasks: Collection[str] = ()) -> None:
        self._folder = folder
        self._ids = dataset.table.image_ids
        self._labels = _labels_by_id(folder, dataset)
        self._boxes = self._read("bbox", _Box)
        self._tasks = [task for task in tasks if task in ("segm", "keypoints")]
        self.has_masks = "segm" in tasks
        self._rotated = self._read("obb", _RotatedBox) if "obb" in tasks else None
        categories = {box.category_id for boxes in self._boxes.values() for box in boxes}
        if self._boxes.keys() - set(self._ids) or categories - self._labels.keys():
            raise InputError(
                f"{folder / BOXES} has images or classes that {dataset.table.source} lacks. "
                "Run `maskrcnn test` to detect on the data as it is now."
            )

    def boxes(self, row: int) -> Detections:
        """The boxes, rotated boxes, scores and labels of the image in the table's `row`."""
        records = self._boxes.get(self._ids[row], [])
        corners = None
        if self._rotated is not None:
            numbers = [record.obb for record in self._beside_boxes("obb", self._rotated, row)]
            corners = np.array(numbers, np.float64).reshape(-1, 4, 2)
        return Detections(
            np.array([record.bbox for record in records], np.float64).reshape(-1, 4),
            np.array([record.score for record in records], np.float64),
            np.array([self._labels[record.category_id] for record in records], np.int64),
            corners=corners,
        )

    def whole(self, row: int) -> Detections:
        """The detections of the image in `row`, with their masks and keypoints too."""
        masks = keypoints = None
        for task, images in self._shapes.items():
            records = self._beside_boxes(task, images, row)
            if task == "segm":
                masks = [msgspec.json.decode(r.segmentation, type=_Rle).counts for r in records]
            elif records:
                points = [msgspec.json.decode(record.keypoints) for record in records]
                keypoints = np.array(points, np.float32).reshape(len(records), -1, 3)
        return replace(self.boxes(row), masks=masks, keypoints=keypoints)

    def _beside_boxes(
        self, task: str, images: Mapping[int | str, list[RecordT]], row: int
    ) -> list[RecordT]:
        """The records of one image among a task's `images`, which must pair with its boxes."""
        records = images.get(self._ids[row], [])
        boxes = self._boxes.get(self._ids[row], [])
        if [record.score for record in records] != [box.score for box in boxes]:
            raise InputError(
                f"{self._folder / detections_file(task)} and {BOXES} hold different "
                "detections. Run `maskrcnn test` to write both again."
            )
        return records

    @cached_property
    def _shapes(self) -> dict[str, dict[int | str, list[_Shape]]]:
        """The records of masks and keypoints, by task and image id."""
        return {task: self._read(task, _Shape) for task in self._tasks}

    def _read(self, task: str, kind: type[RecordT]) -> dict[int | str, list[RecordT]]:
        """The records in a task's result file, by image id."""
        path = self._folder / detections_file(task)
        try:
            records = msgspec.json.decode(path.read_bytes(), type=GenericAlias(list, kind))
        except (OSError, msgspec.DecodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise InputError(f"Cannot read the detections in {path}: {cause}.") from error
        images = defaultdict(list)
        for record in records:
            images[record.image_id].append(record)
        return images


def _labels_by_id(folder: Path, dataset: TableDataset) -> dict[int, int]:
    """The label of each category id of the result files that the data set knows."""
    if (folder / CATEGORIES).is_file():
        listed = decode(folder / CATEGORIES, list[Category])
        labels = labels_by_name([category.name for category in listed], dataset)
        return {one.id: labels[one.name] for one in listed if one.name in labels}
    # Runs that did not name their categories counted YOLO's classes from 1.
    if any(path.lower().endswith(".txt") for path in dataset.table.accounts.labels[:1]):
        return dict(enumerate(dataset.category_ids, 1))
    return {id: label for label, id in dataset.category_ids.items()}


@dataclass(frozen=True)
class Example:
    """One image of a gallery: its counts, and pictures of its labels and of its detections."""

    file_name: str
    tally: Tally
    truth: str
    prediction: str
    """Both are data URIs."""


@dataclass(frozen=True)
class Matrix:
    """A confusion matrix of the commonest classes."""

    names: list[str]
    counts: list[list[int]]
    """By true, then predicted class: `names`, all other classes if there are any, and nothing."""
    has_others: bool
    mix_ups: list[tuple[str, str, int]]
    """The commonest true and predicted names that differ, among all classes."""


@dataclass
class Review:
    """What a report shows of one test set's detections: mistakes, charts and example images."""

    analysis: Analysis
    images: int
    """The number of images in the whole set, which may be more than were analysed."""
    classes: dict[str, Tally]
    charts: list[Chart]
    matrix: Matrix
    files: ResultFiles
    colours: dict[str, str]
    """The CSS colour of each of the commonest classes in pictures. Empty if there is one class."""
    galleries: dict[str, list[Example]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def review(dataset: TableDataset, folder: Path, tasks: Sequence[str]) -> Review:
    """Analyse the detections in the result files of `tasks` in `folder`, and draw examples."""
    files = ResultFiles(folder, dataset, tasks)
    table = dataset.table
    if not len(dataset):
        raise InputError(f"{table.source} lists no images.")
    analysis = analyse(
        dataset, {row: files.boxes(row) for row in spaced_rows(dataset, MOST_IMAGES)}
    )
    names = dict(enumerate(table.classes.names, 1))
    tallies = analysis.of_classes()
    common = sorted(tallies, key=lambda n: -tallies[n].correct - tallies[n].missed)
    keyed = sorted(common[:_MOST_IN_MATRIX]) if len(names) > 1 else []
    result = Review(
        analysis=analysis,
        images=len(dataset),
        classes={names[label]: tally for label, tally in tallies.items()},
        charts=_charts(analysis, names, common),
        matrix=_matrix(analysis, names, common),
        files=files,
        colours={names[label]: f"#{bytes(class_colour(label)).hex()}" for label in keyed},
    )

    for title, rows in _best_and_worst(analysis.images).items():
        for row in rows:
            try:
                pair = truth_and_prediction(table, row, files.whole(row), analysis.threshold)
            except InputError as error:
                result.notes = result.notes or [f"Pictures are left out. {error}"]
                continue
            truth, prediction = map(data_uri, pair)
            example = Example(table.file_names[row], analysis.images[row], truth, prediction)
            result.galleries.setdefault(title, []).append(example)
    return result


def spaced_rows(dataset: TableDataset, most: int) -> list[int]:
    """The table rows of the data set's images, or of `most` evenly spaced ones."""
    places = np.linspace(0, len(dataset) - 1, min(len(dataset), most)).round().astype(int)
    return dataset.rows[places].tolist()


def _best_and_worst(images: dict[int, Tally]) -> dict[str, list[int]]:
    """The table rows of the worst and of the best images, by their gallery's title.

    The worst have the most errors. The best are those of the others with the highest F1.
    """
    faulty = [row for row, tally in images.items() if tally.false + tally.missed]
    faulty.sort(key=lambda row: (-images[row].false - images[row].missed, images[row].f1))
    has_best = any(tally.correct for tally in images.values())
    worst = faulty[: min(_EXAMPLES, (len(images) + 1) // 2) if has_best else _EXAMPLES]
    good = [row for row, tally in images.items() if tally.correct and row not in worst]
    good.sort(key=lambda row: (-images[row].f1, -images[row].correct))
    return {"Worst images": worst, "Best images": good[:_EXAMPLES]}


def _charts(analysis: Analysis, names: dict[int, str], common: list[int]) -> list[Chart]:
    """Charts of precision by recall, and of F1, precision and recall by threshold.

    `common` has the labels, the commonest first. A set without objects gets a chart of false
    positives.
    """
    precisions = analysis.precisions
    title = "Precision by recall"
    shown = [label for label in common if label in precisions][: len(COLOURS) - 1]
    curves = {names[label]: zip(RECALLS, precisions[label]) for label in sorted(shown)}
    if len(precisions) > 1:
        mean = np.mean(list(precisions.values()), axis=0)
        curves = {f"mean of {len(precisions):,} classes": zip(RECALLS, mean), **curves}
    if len(precisions) > len(shown):
        title += f", with the {len(shown)} commonest classes"
    if not precisions:
        false = {"false positives": [(s, t.false) for s, t in analysis.by_threshold.items()]}
        chart = line_chart("False positives by threshold", "score threshold", false)
        return [chart] if chart else []
    tallies = analysis.by_threshold.items()
    measures = {
        "F1": [(score, tally.f1) for score, tally in tallies],
        # Where nothing is detected, there is no precision.
        "precision": [
            (score, tally.precision) for score, tally in tallies if tally.correct or tally.false
        ],
        "recall": [(score, tally.recall) for score, tally in tallies],
    }
    charts = (
        line_chart(title, "recall", curves, top=1),
        line_chart(
            "Choosing a threshold", "score threshold", measures, top=1, mark=analysis.threshold
        ),
    )
    return [chart for chart in charts if chart]


def _matrix(analysis: Analysis, names: dict[int, str], common: list[int]) -> Matrix:
    """The confusion matrix. `common` has the labels, the commonest first; rare ones share a row."""
    shown = sorted(common[:_MOST_IN_MATRIX])
    has_others = len(common) > len(shown)
    size = len(shown) + int(has_others) + 1
    places = {label: place for place, label in enumerate(shown)} | {NOTHING: size - 1}
    counts = np.zeros((size, size), np.int64)
    mix_ups = Counter[tuple[int, int]]()
    for (true, predicted), count in analysis.confusion.items():
        counts[places.get(true, len(shown)), places.get(predicted, len(shown))] += count
        if true != predicted and NOTHING not in (true, predicted):
            mix_ups[true, predicted] = count
    commonest = [(names[a], names[b], n) for (a, b), n in mix_ups.most_common(_MOST_MIX_UPS)]
    return Matrix([names[label] for label in shown], counts.tolist(), has_others, commonest)
