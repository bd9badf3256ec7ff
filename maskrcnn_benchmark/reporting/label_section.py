"""The likely label errors of a report's data sets: one ranking, its pictures and its CSV file."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.reporting.label_errors import Suspect, rank_label_errors
from maskrcnn_benchmark.reporting.overlaps import labelled_boxes
from maskrcnn_benchmark.reporting.pictures import close_up, data_uri
from maskrcnn_benchmark.utils import run_files
from maskrcnn_benchmark.utils.spreadsheets import write_csv

_SHOWN = 12
_HEADER = (
    "rank",
    "score",
    "kind",
    "set",
    "used_for",
    "file_name",
    "image_id",
    "label",
    "label_x",
    "label_y",
    "label_width",
    "label_height",
    "suggested",
    "suggested_x",
    "suggested_y",
    "suggested_width",
    "suggested_height",
    "model_score",
)


@dataclass(frozen=True)
class Detected:
    """A model's detections in some of a data set's images, by table row and with its labels."""

    name: str
    dataset: TableDataset
    detections: Mapping[int, Detections]
    is_training: bool


class Entry:
    """A likely label error as the report lists it, with the names of its image and classes."""

    def __init__(self, suspect: Suspect, data: Detected) -> None:
        """Look up the suspect's image, box and class names in its data set."""
        table = data.dataset.table
        self.suspect = suspect
        self.kind = suspect.kind
        self.score = suspect.score
        self.rank = 0
        self.set_name = data.name
        self.used_for = "training" if data.is_training else "test"
        self.file_name = table.file_names[suspect.row]
        self.image_id = table.image_ids[suspect.row]
        self.label: str | None = None
        self.suggested: str | None = None
        self.box: tuple[float, ...] | None = None
        if suspect.index is not None:
            self.label = table.classes.names[table.labels[suspect.index] - 1]
            self.box = tuple(table.boxes[suspect.index].tolist())
        if suspect.label is not None:
            self.suggested = table.classes.names[suspect.label - 1]

    @property
    def place(self) -> tuple[int, int]:
        """The middle of the label's box, or else of the model's."""
        x, y, width, height = self.box or self.suspect.box or ()
        return round(x + width / 2), round(y + height / 2)

    def cells(self) -> list[object]:
        """The entry's row of the CSV file."""
        cells: list[object] = [self.rank, round(self.score, 4), self.kind, self.set_name]
        cells += [self.used_for, self.file_name, self.image_id]
        for name, box in ((self.label, self.box), (self.suggested, self.suspect.box)):
            if box:
                cells.append(name)
                cells += [round(side, 2) for side in box]
            else:
                cells += [None] * 5
        model_score = self.suspect.model_score
        cells.append(None if model_score is None else round(model_score, 4))
        return cells


@dataclass
class SearchedSet:
    """The likely label errors of one data set, `searched` of whose `images` were looked at."""

    name: str
    is_training: bool
    searched: int
    images: int
    entries: list[Entry]
    shown: list[tuple[Entry, str]]
    """The first entries with the data URIs of their pictures, which may be empty."""

    @property
    def kinds(self) -> Counter[str]:
        """The number of entries of each kind of error."""
        return Counter(entry.kind for entry in self.entries)


@dataclass
class LabelSection:
    """The section of a report that lists likely label errors."""

    sets: list[SearchedSet] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    file: str = ""
    """The name of the CSV file, once it is written."""

    def add(self, data: Detected) -> None:
        """Search one data set's detections for label errors, and draw the likeliest."""
        if not data.detections:
            return
        suspects = rank_label_errors(data.dataset, data.detections)
        entries = [Entry(suspect, data) for suspect in suspects]
        pictures = self._pictures(data.dataset.table, suspects[:_SHOWN])
        shown = [(entry, pictures.get(entry.suspect, "")) for entry in entries[:_SHOWN]]
        searched_set = SearchedSet(
            name=data.name,
            is_training=data.is_training,
            searched=len(data.detections),
            images=len(set(data.dataset.rows)),
            entries=entries,
            shown=shown,
        )
        self.sets.append(searched_set)

    def conclude(self, folder: Path) -> None:
        """Rank the entries of all sets together, and write them to `folder`."""
        entries = sorted((e for one in self.sets for e in one.entries), key=lambda e: -e.score)
        for rank, entry in enumerate(entries, 1):
            entry.rank = rank
        if self.sets:
            write_csv(
                folder / run_files.LABEL_ERRORS, _HEADER, (entry.cells() for entry in entries)
            )
            self.file = run_files.LABEL_ERRORS

    def _pictures(self, table: AnnotationTable, suspects: list[Suspect]) -> dict[Suspect, str]:
        """A close-up of each suspect, as a data URI. An unreadable image leaves a note instead."""
        by_row = defaultdict(list)
        pictures = {}
        faults = []
        for suspect in suspects:
            by_row[suspect.row].append(suspect)
        for row, in_image in by_row.items():
            try:
                image = table.picture(row)
            except InputError as error:
                faults.append(f"Pictures are left out. {error}")
                continue
            span = table.objects(row)
            boxes = labelled_boxes(table, table.is_rotated)[span]
            for suspect in in_image:
                index = None if suspect.index is None else suspect.index - span.start
                pictures[suspect] = data_uri(close_up(image, boxes, index, suspect.compared_box()))
        self.notes += faults[:1]
        return pictures


def is_own_table(path: Path) -> bool:
    """Whether the file is a report's list of label errors, going by its header.

    Saving it from a spreadsheet, or adding a column, changes the header.
    """
    header = ",".join(f'"{name}"' for name in _HEADER)
    with open(path, "rb") as file:
        return file.readline().rstrip() == header.encode()
