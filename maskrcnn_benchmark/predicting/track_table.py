"""The table `tracks.csv`, which has a row for each object that was followed through a video."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from maskrcnn_benchmark.data.media.finding import TRACKS
from maskrcnn_benchmark.predicting.results import TRACK_ID, ImageResult, Record
from maskrcnn_benchmark.utils.spreadsheets import write_csv

_END_COLUMNS = ("frame", "time", "x", "y")
"""What the table says of a track's first record, and of its last."""
_COLUMNS = (
    "file_name",
    TRACK_ID,
    "class",
    "score",
    "detections",
    *(f"first_{column}" for column in _END_COLUMNS),
    *(f"last_{column}" for column in _END_COLUMNS),
)


@dataclass(slots=True)
class _Row:
    """One track so far. `first` and `last` are cells under `_END_COLUMNS`."""

    file_name: str
    class_name: str
    first: list[object]
    last: list[object]
    detections: int = 0
    score_sum: float = 0.0


class TrackTable:
    """Sums up the records of each track."""

    def __init__(self) -> None:
        self._rows: dict[int, _Row] = {}
        self.untracked = 0
        """The number of records that are in no track."""

    def add(self, result: ImageResult) -> None:
        """Add the records of the next frame."""
        for record in result.detections:
            if TRACK_ID not in record:
                self.untracked += 1
                continue
            end = _end_cells(record)
            new = _Row(record["file_name"], record["category_name"], first=end, last=end)
            row = self._rows.setdefault(record[TRACK_ID], new)
            row.last = end
            row.detections += 1
            row.score_sum += record["score"]

    def counts(self) -> Counter[str]:
        """Count the tracks of each class."""
        return Counter(row.class_name for row in self._rows.values())

    def write(self, folder: Path) -> None:
        """Write the table into the folder, in the order of the ids."""
        lines = []
        for track_id, row in sorted(self._rows.items()):
            score = round(row.score_sum / row.detections, 4)
            summary = [row.file_name, track_id, row.class_name, score, row.detections]
            lines.append([*summary, *row.first, *row.last])
        write_csv(folder / TRACKS, _COLUMNS, lines)


def _end_cells(record: Record) -> list[object]:
    """Return a record's cells under `_END_COLUMNS`. Its place is the centre of its box."""
    x, y, width, height = record["bbox"]
    return [record["frame"], record.get("time"), round(x + width / 2, 2), round(y + height / 2, 2)]
