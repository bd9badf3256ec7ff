"""Find the entries for DATASETS.TRAIN and DATASETS.TEST under a path, and the format of each.

A file that describes several splits is followed by one of them, as in `data.yaml#val`.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from maskrcnn_benchmark.data.formats import CLASSIFIER_FORMATS, FORMATS
from maskrcnn_benchmark.data.formats.format import Format
from maskrcnn_benchmark.data.formats.parsing import folders_in
from maskrcnn_benchmark.data.splits import SPLITS, split_of
from maskrcnn_benchmark.errors import InputError

_NAMES = ", ".join(form.name for form in FORMATS)
_SUFFIXES = tuple(dict.fromkeys(suffix for form in FORMATS for suffix in form.suffixes))
_SPLITS_OF = {suffix: splits for form in FORMATS for suffix, splits in form.splits.items()}


def parse_entry(entry: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """The absolute path, and the split after it."""
    path, _, split = os.fspath(entry).rpartition("#")
    if split in SPLITS and Path(path).suffix.lower() in _SPLITS_OF:
        return parse_entry(path)[0], split
    return Path(os.path.abspath(os.path.expanduser(entry))), None


def is_path(entry: str) -> bool:
    """Whether an entry is a path. A folder needs a slash, or it could hide a catalog's name."""
    path, _ = parse_entry(entry)
    is_folder = os.path.dirname(entry) != "" and os.path.isdir(path)
    return is_folder or path.name.lower().endswith(_SUFFIXES)


def identity(entry: str) -> tuple[str, str | None]:
    """A value that is equal for all spellings of one entry."""
    path, split = parse_entry(entry)
    return (os.path.realpath(path), split) if is_path(entry) else (entry, None)


def format_of(source: Path) -> Format:
    for form in FORMATS:
        if form.recognises(source):
            return form
    for form in FORMATS:
        if source.name.lower().endswith(form.suffixes) and not source.is_dir():
            return form
    raise InputError(
        f"{source} holds no annotations of {_NAMES}. Name an annotation file in DATASETS."
    )


def has_labels(entry: str) -> bool:
    """Whether an entry has objects. One that cannot be read counts, and is reported when used."""
    path, split = parse_entry(entry)
    try:
        return len(format_of(path).read(path, split).labels) > 0
    except InputError:
        return True


def find_splits(path: str | os.PathLike[str]) -> dict[str, str]:
    """The DATASETS entry for each of "train", "val" and "test" that a path has, in that order.

    Data whose names mention no split is "train".
    """
    place, split = parse_entry(path)
    if not os.path.exists(place):
        raise InputError(f"{path} does not exist. Name an annotation file or a data set's folder.")
    if split:
        return {split: f"{place}#{split}"}
    if not place.is_dir():
        if not is_path(str(place)):
            raise InputError(
                f"{path} is neither a folder nor an annotation file ({', '.join(_SUFFIXES)}). "
                "Name one of those."
            )
        if not (parts := _parts(place)):
            raise InputError(f"{path} has no train, val or test. Add them, or name its folder.")
        return _assign(parts, place.parent)
    for find in [form.find_files for form in FORMATS] + [form.find_folders for form in FORMATS]:
        if sources := [part for source in find(place) for part in _parts(source)]:
            return _assign(sources, place)
    raise InputError(
        f"Found no annotations in {path}. Looked for files of {_NAMES} there, in annotations/, "
        "and one folder down. Name the annotation file or a folder nearer to it. For a "
        "classifier, give a --config-file in pretrain/."
    )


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


def _parts(source: Path) -> list[Path]:
    """A source for each split, if this one is a file that describes several."""
    splits_of = _SPLITS_OF.get(source.suffix.lower())
    if not splits_of or source.is_dir() or (splits := splits_of(source)) is None:
        return [source]
    return [source.with_name(f"{source.name}#{split}") for split in splits]


def _assign(sources: Iterable[Path], top: Path) -> dict[str, str]:
    found = defaultdict(list)
    for source in sources:
        found[parse_entry(source)[1] or split_of(source, top)].append(source)
    if "train" not in found and None in found:
        found["train"] = found[None]
    if len(found.get("train", ())) > 1:
        found["train"] = [s for s in found["train"] if not _is_trainval(s)] or found["train"]
    if any(map(_is_trainval, found.get("train", ()))):
        found.pop("val", None)
    splits = {split: found[split] for split in SPLITS if split in found}
    for split, rivals in splits.items():
        if len(rivals) > 1:
            names = ", ".join(str(rival.relative_to(top)) for rival in rivals)
            raise InputError(f"{top} has several candidates for {split}: {names}. Name one.")
    return {split: str(source) for split, (source,) in splits.items()}


def _is_trainval(source: Path) -> bool:
    return "trainval" in source.name.lower()
