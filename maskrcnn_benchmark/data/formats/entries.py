"""The entries of DATASETS.TRAIN and DATASETS.TEST that are paths, and the format of each.

A source that holds several splits is followed by one of them, as in `data.yaml#val`.
"""

import os
from pathlib import Path

from maskrcnn_benchmark.data.formats import CLASSIFIER_FORMATS, FORMATS
from maskrcnn_benchmark.data.formats.cache import once
from maskrcnn_benchmark.data.formats.foreign import why_not_read
from maskrcnn_benchmark.data.formats.format import Format
from maskrcnn_benchmark.data.formats.pairing import pair_files
from maskrcnn_benchmark.data.formats.parsing import folders_in
from maskrcnn_benchmark.data.formats.provenance import with_provenance
from maskrcnn_benchmark.data.splits import parse_entry
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError

NAMES = ", ".join(form.name for form in FORMATS)
SUFFIXES = tuple(dict.fromkeys(suffix for form in FORMATS for suffix in form.suffixes))
_NEARLY_ALL = 0.9
_LAST_RESORT = 0.1


def is_path(entry: str) -> bool:
    """Whether an entry is a path. A folder needs a slash, or it could hide a catalog's name."""
    path, _ = parse_entry(entry)
    is_folder = os.path.dirname(entry) != "" and os.path.isdir(path)
    return is_folder or path.name.lower().endswith(SUFFIXES)


def identity(entry: str) -> tuple[str, str | None]:
    """A key that is equal for all spellings of one entry: its real path, and its split."""
    path, split = parse_entry(entry)
    return (os.path.realpath(path), split) if is_path(entry) else (entry, None)


@once
def format_of(source: Path) -> Format:
    """Detect the annotation format of a file or folder.

    A folder with several kinds of label file is in the first format that labels most images.
    """
    for form in FORMATS:
        if form.recognises(source):
            return form
    if source.is_dir():
        counts = {f: len(pair_files(source, f.label_files)) for f in FORMATS if f.label_files}
        weights = {f: n * _LAST_RESORT if f.is_last_resort else n for f, n in counts.items()}
        most = max(weights.values())
        fitting = [
            form for form, weight in weights.items() if most > 0 and weight >= _NEARLY_ALL * most
        ]
    else:
        fitting = [form for form in FORMATS if source.name.lower().endswith(form.suffixes)]
    if not fitting:
        raise InputError(
            f"{source} holds no annotations of {NAMES}. Name an annotation file in DATASETS."
        )
    return fitting[0]


@once
def read_entry(entry: str) -> AnnotationTable:
    """Read the table of an entry such as `data.yaml#val`, in whichever format it is."""
    path, split = parse_entry(entry)
    try:
        return with_provenance(format_of(path).read(path, split))
    except InputError as error:
        cause = why_not_read(path) if path.is_file() else ""
        if cause:
            raise InputError(f"{path} {cause}.") from error
        raise


def find_classifier_splits(path: str | os.PathLike[str]) -> tuple[Path, Path]:
    """The training and test folders in a folder, or in the only one that it holds."""
    root, _ = parse_entry(path)
    inner = folders_in(root)
    candidates = [root, inner[0]] if len(inner) == 1 else [root]
    for folder in candidates:
        for form in CLASSIFIER_FORMATS:
            if found := form.find(folder):
                return found
    names = ", nor ".join(form.name for form in CLASSIFIER_FORMATS)
    raise InputError(f"{root} has neither {names}. Unpack the data, and name its folder.")
