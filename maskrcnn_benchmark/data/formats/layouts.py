"""Recognise how a data set is laid out on disk, and give the DATASETS entries of its splits.

A layout is one function in `_LAYOUTS`, and one case in `entries.factory_of` for what it gives.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from maskrcnn_benchmark.data import datasets
from maskrcnn_benchmark.data.formats.cvat import cvat_splits, is_cvat
from maskrcnn_benchmark.data.formats.entries import (
    factory_of,
    is_path,
    is_voc_folder,
    parse_entry,
    with_annotations,
)
from maskrcnn_benchmark.data.formats.label_studio import is_label_studio
from maskrcnn_benchmark.data.formats.labelme import is_labelme
from maskrcnn_benchmark.data.formats.parsing import HEAD_BYTES, children, files_in, head
from maskrcnn_benchmark.data.formats.yolo import is_image_list, is_yolo_folder
from maskrcnn_benchmark.data.formats.yolo_settings import (
    YAML_SUFFIXES,
    settings_files,
    split_places,
)
from maskrcnn_benchmark.data.splits import SPLITS, split_in, split_named
from maskrcnn_benchmark.errors import InputError

HOLD_OUT = 0.2
"""The share that validates a data set without a validation split."""

_COCO_KEY = re.compile(rb'"(images|annotations|licenses)"\s*:\s*\[')
_CATEGORIES_KEY = re.compile(rb'"categories"\s*:\s*\[')
_COCO_NAME = re.compile(r"instances.*|.*\.coco|annotations|result")
_OTHER_COCO_TASKS = ("captions_", "panoptic_", "stuff_", "image_info_")


def data_settings(path: str | os.PathLike[str], all_tests: bool = False) -> dict[str, Any]:
    """The DATASETS keys to train on a data set, or with `all_tests`, to score on it.

    Scoring takes every labelled split but "train", or else the only one. It leaves the other keys
    alone, so of the entry that a run held images out of, just those are scored.
    """
    splits = find_splits(path)
    first = next(iter(splits.values()))
    if all_tests:
        tests = [entry for split, entry in splits.items() if split != "train" and has_labels(entry)]
        return {"DATASETS.TEST": tests or [first]}
    if splits.get("val", first) != first and has_labels(splits["val"]):
        return {"DATASETS.TRAIN": [first], "DATASETS.TEST": [splits["val"]]}
    return {"DATASETS.TRAIN": [first], "DATASETS.TEST": [first], "DATASETS.HOLD_OUT": HOLD_OUT}


def has_labels(entry: str) -> bool:
    """True also if it cannot be read, which is then reported where it is used."""
    try:
        name, args = factory_of(entry)
        return len(getattr(datasets, name)(**args).table.labels) > 0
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
                f"{path} is neither COCO or Label Studio annotations (.json), CVAT's (.xml), a "
                "data.yaml nor a split file (.txt). Name one of those, or the data set's folder."
            )
        if not (parts := _parts(place)):
            raise InputError(f"{path} has no train, val or test. Add them, or name its folder.")
        return _assign(parts, place.parent)
    for layout in _LAYOUTS:
        if sources := layout(place):
            return _assign(sources, place)
    raise InputError(
        f"Found no annotations in {path}. Looked for COCO, CVAT, Label Studio, labelme, Pascal VOC "
        "and YOLO files there, in annotations/, and one folder down. Name the annotation file or "
        "a folder nearer to it. For a classifier, give a --config-file in pretrain/."
    )


def _parts(file: Path) -> list[Path]:
    """A source for each split, if the file describes several."""
    splits: Iterable[str]
    if file.suffix.lower() in YAML_SUFFIXES:
        places = split_places(file)
        splits = [s for s in places if s == "train" or places[s] != places.get("train")]
    elif file.suffix.lower() != ".xml" or len(splits := cvat_splits(file)) < 2:
        return [file]
    return [file.with_name(f"{file.name}#{split}") for split in splits]


def _split_of(source: Path, top: Path) -> str | None:
    """The split that the source's name mentions, or else its nearest folder.

    `top` counts only if it is named for nothing else: "pump test" is a data set, not a split.
    """
    mentioned = map(split_in, reversed(source.relative_to(top).parts))
    return parse_entry(source)[1] or next(filter(None, mentioned), split_named(top.name))


def _assign(sources: Iterable[Path], top: Path) -> dict[str, str]:
    found = defaultdict(list)
    for source in sources:
        found[_split_of(source, top)].append(source)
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


def _folders(top: Path) -> list[Path]:
    return [child for child in children(top) if child.is_dir()]


def _nearest(top: Path, sources_in: Callable[[Path], list[Path]]) -> list[Path]:
    """What the folder itself holds, or else what the folders in it do."""
    return sources_in(top) or [source for child in _folders(top) for source in sources_in(child)]


def _annotation_files(folder: Path, suffix: str) -> list[Path]:
    return [file for place in with_annotations(folder) for file in files_in(place, suffix)]


def _is_coco(path: Path) -> bool:
    """A usual name is enough, so that a damaged file gets the reader's message."""
    name, start = path.stem.lower(), head(path)
    if name.startswith(_OTHER_COCO_TASKS) or start.lstrip().startswith(b"[") or is_labelme(path):
        return False
    # A short file of categories alone is the notes.json of Label Studio's YOLO export.
    has_long_list = path.stat().st_size > HEAD_BYTES and _CATEGORIES_KEY.search(start)
    return bool(_COCO_NAME.fullmatch(name) or _COCO_KEY.search(start) or has_long_list)


def _coco(top: Path) -> list[Path]:
    def sources_in(folder: Path) -> list[Path]:
        files = [file for file in _annotation_files(folder, ".json") if _is_coco(file)]
        return [file for file in files if not file.name.startswith("person_keypoints")] or files

    return _nearest(top, sources_in)


def _label_studio(top: Path) -> list[Path]:
    return _nearest(top, lambda f: [*filter(is_label_studio, _annotation_files(f, ".json"))])


def _cvat(top: Path) -> list[Path]:
    files = _nearest(top, lambda folder: [*filter(is_cvat, files_in(folder, ".xml"))])
    return [part for file in files for part in _parts(file)]


def _voc_lists(top: Path) -> list[Path]:
    def sources_in(folder: Path) -> list[Path]:
        lists = files_in(folder / "ImageSets" / "Main", ".txt")
        # VOC has a list for each class too, such as cat_train.txt.
        return [file for file in lists if split_named(file.stem)] or lists

    return _nearest(top, sources_in)


def _yolo_yaml(top: Path) -> list[Path]:
    return [part for file in _nearest(top, settings_files) for part in _parts(file)]


def _labelme(top: Path) -> list[Path]:
    def sources_in(folder: Path) -> list[Path]:
        return [folder] if any(map(is_labelme, _annotation_files(folder, ".json"))) else []

    sources = _nearest(top, lambda folder: _nearest(folder, sources_in))
    # Folders by class or by day are one data set.
    return sources if any(_split_of(source, top) for source in sources) else [top][: len(sources)]


def _voc_folders(top: Path) -> list[Path]:
    return _nearest(top, lambda f: _nearest(f, lambda folder: [folder] * is_voc_folder(folder)))


def _yolo_folders(top: Path) -> list[Path]:
    def sources_in(folder: Path) -> list[Path]:
        inner = _folders(folder / "images") + _folders(folder)
        splits = [child for child in inner if split_in(child.name) and is_yolo_folder(child)]
        if splits or not is_yolo_folder(folder):
            return splits
        lists = [f for f in files_in(folder, ".txt") if split_named(f.stem)]
        return lists if any(map(is_image_list, lists)) else [folder]

    return _nearest(top, sources_in)


_LAYOUTS: tuple[Callable[[Path], list[Path]], ...] = (
    *(_coco, _label_studio, _cvat, _voc_lists),
    *(_yolo_yaml, _labelme, _voc_folders, _yolo_folders),
)
"""Each gives the annotation files or folders that it sees in a folder. The first with any wins."""
