"""Recognise files of labels or data in formats that are not read, to name them in errors."""

import re
from pathlib import Path

from maskrcnn_benchmark.data.formats.parsing import head

_CONVERT = "Export or convert it to COCO, YOLO or Pascal VOC"
ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_SPREADSHEETS = (".xlsx", ".xls", ".xlsm", ".ods")
_BY_ENDING = {
    "ImageJ's ROI": (".roi", "roiset.zip"),
    "Cellpose's": ("_seg.npy",),
    "NIfTI": (".nii", ".nii.gz"),
    "TFRecord": (".tfrecord", ".tfrecords", ".record"),
    "Parquet": (".parquet",),
    "Arrow": (".arrow",),
    "shapefile": (".shp",),
    "GeoPackage": (".gpkg",),
    "HDF5": (".h5", ".hdf5"),
    "NumPy's": (".npy", ".npz"),
}
_BY_WORDS = {
    "Create ML": (b'"annotations"', b'"coordinates"', b'"label"'),
    "GeoJSON": (b'"Feature', b'"geometry"'),
    "Supervisely's": (b'"objects"', b'"classTitle"'),
    "Scalabel's (BDD100K)": (b'"box2d"', b'"category"'),
    "V7 Darwin's": (b'"schema_ref"', b"darwin"),
    "Labelbox's": (b'"data_row"', b'"projects"'),
    "VoTT's": (b'"asset"', b'"regions"'),
    "SageMaker's manifest": (b'"source-ref"',),
    "Datumaro's": (b'"items"', b'"label_id"'),
    "Open Images'": (b"ImageID", b"LabelName", b"XMin"),
    "ASAP's": (b"<ASAP_Annotations",),
    "Aperio ImageScope's": (b"<Annotations", b"<Region"),
    "dlib's": (b"<dataset", b"<image file="),
    "the LabelMe web tool's": (b"<annotation", b"<polygon", b"<pt>"),
}
"""The words that all stand at the start of a format's JSON, XML or CSV."""
_NUMBER = rb"-?\d+(\.\d*)?(e[-+]?\d+)?"
_BY_FIRST_LINE = {
    "KITTI's": rb"[A-Za-z_]+( N){14,15}",
    "WIDER FACE's": rb"\d+--\S+\.jpg",
    "Darknet's one-file (Keras)": rb"\S+\.(jpe?g|png)( N,N,N,N,\d+)+",
}
"""N stands for a number."""
_NUMBERS = re.compile(rb"%s([, \t]+%s){3,},?" % (_NUMBER, _NUMBER))
TEXTS = (".json", ".jsonl", ".ndjson", ".geojson", ".manifest", ".xml", ".csv", ".txt")
_MOT_NAMES = ("gt.txt", "det.txt")

SUFFIXES = TEXTS + ARCHIVES + _SPREADSHEETS + sum(_BY_ENDING.values(), ())


def why_not_read(path: Path) -> str:
    """Say what kind of unsupported file this is, and what to do about it. Empty if unknown.

    The text completes a sentence that starts with the file's name.
    """
    name = path.name.lower()
    for form, endings in _BY_ENDING.items():
        if name.endswith(endings):
            return f"is in {form} format, which is not read. If it holds labels, convert them"
    if name.endswith(ARCHIVES):
        return "is an archive. Unpack it"
    if name.endswith(_SPREADSHEETS):
        return "is a spreadsheet. If it holds boxes, save it as CSV"
    if form := foreign_format(path):
        return f"is in {form} format, which is not read. {_CONVERT}"
    if name.endswith(".json") and _holds_results(head(path)):
        return "holds predictions as COCO's results, and no labels. Score it with `test --results`"
    return ""


def foreign_format(path: Path) -> str:
    """The format of a text file of labels, if it is a well-known one that is not read."""
    name = path.name.lower()
    if not name.endswith(TEXTS):
        return ""
    start = head(path)
    if not name.endswith(".txt"):
        fitting = (form for form, words in _BY_WORDS.items() if all(w in start for w in words))
        return next(fitting, "")
    line = _first_line(start)
    if name in _MOT_NAMES and _NUMBERS.fullmatch(line) and line.count(b",") >= 5:
        return "MOTChallenge's"
    for form, pattern in _BY_FIRST_LINE.items():
        if re.fullmatch(pattern.replace(b"N", _NUMBER), line):
            return form
    return ""


def holds_labels(path: Path) -> bool:
    """Whether a text file is in a known unsupported format, or starts with a row of numbers.

    Such a row is what most lists of boxes start with.
    """
    return bool(foreign_format(path) or _NUMBERS.fullmatch(_first_line(head(path))))


def _first_line(start: bytes) -> bytes:
    """The first line that is not blank, of the bytes at the start of a file."""
    return start.lstrip().partition(b"\n")[0].strip()


def _holds_results(start: bytes) -> bool:
    """Whether the start of a JSON file looks like a list of detections in COCO's results format."""
    return start.lstrip().startswith(b"[") and b'"image_id"' in start and b'"score"' in start
