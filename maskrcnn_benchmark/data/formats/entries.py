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
_NEARLY_ALL, _LAST_RESORT = 0.9, 0.1


def is_path(entry: str) -> bool:
    """Whether an entry is a path. A folder needs a slash, or it could hide a catalog's name."""
    path, _ = parse_entry(entry)
    is_folder = os.path.dirname(entry) != "" and os.path.isdir(path)
    return is_folder or path.name.lower().endswith(SUFFIXES)


def identity(entry: str) -> tuple[str, str | None]:
    """A value that is equal for all spellings of one entry."""
    path, split = parse_entry(entry)
    return (os.path.realpath(path), split) if is_path(entry) else (entry, None)


@once
def format_of(source: Path) -> Format:
    """A folder with several kinds of label file is in the first format that labels most images."""
    for form in FORMATS:
        if form.recognises(source):
            return form
    if source.is_dir():
        counts = {f: len(pair_files(source, f.label_files)) for f in FORMATS if f.label_files}
        weights = {f: n * _LAST_RESORT if f.is_last_resort else n for f, n in counts.items()}
        most = max(weights.values())
        fitting = [form for form, weight in weights.items() if weight >= _NEARLY_ALL * most > 0]
    else:
        fitting = [form for form in FORMATS if source.name.lower().endswith(form.suffixes)]
    if not fitting:
        raise InputError(
            f"{source} holds no annotations of {NAMES}. Name an annotation file in DATASETS."
        )
    return fitting[0]


@once
def read_entry(entry: str) -> AnnotationTable:
    path, split = parse_entry(entry)
    try:
        return with_provenance(format_of(path).read(path, split))
    except InputError as error:
        if path.is_file() and (cause := why_not_read(path)):
            raise InputError(f"{path} {cause}.") from error
        raise


def find_classifier_splits(path: str | os.PathLike[str]) -> tuple[Path, Path]:
    """The training and test folders in a folder, or in the only one that it holds."""
    root, _ = parse_entry(path)
    inner = folders_in(root)
    for folder in [root, *inner] if len(inner) == 1 else [root]:
        for form in CLASSIFIER_FORMATS:
            if found := form.find(folder):
                return found
    names = ", nor ".join(form.name for form in CLASSIFIER_FORMATS)
    raise InputError(f"{root} has neither {names}. Unpack the data, and name its folder.")
