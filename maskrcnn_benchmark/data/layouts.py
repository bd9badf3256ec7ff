"""Recognise how a data set is laid out on disk, and which reader each DATASETS entry needs.

A layout is one function in `_LAYOUTS`, and one case in `factory_of` for the entries that it gives.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from maskrcnn_benchmark.errors import InputError

SPLITS = ("train", "val", "test")

_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing|val)?)|(?P<val>val(?:id|idation)?)|(?P<test>test(?:ing)?))"
    r"(?![a-z])"
)
_COCO_KEY = re.compile(rb'"(images|annotations|categories|licenses)"\s*:\s*\[')
_COCO_NAME = re.compile(r"instances.*|.*\.coco|annotations|result")
_OTHER_COCO_TASKS = ("captions_", "panoptic_", "stuff_", "image_info_")
_HEAD_BYTES = 65_536


def find_splits(path: str | os.PathLike[str]) -> dict[str, str]:
    """The DATASETS entry for each of "train", "val" and "test" that a folder has, in that order.

    An annotation file is one split. Data whose names mention no split is "train".
    """
    place = Path(os.path.abspath(os.path.expanduser(path)))
    if not os.path.exists(place):
        raise InputError(f"{path} does not exist. Name an annotation file or a data set's folder.")
    if not place.is_dir():
        if not is_path(str(place)):
            raise InputError(
                f"{path} is neither COCO annotations (.json) nor a VOC split file (.txt). "
                "Name one of those, or the data set's folder."
            )
        return {_split_of(place, place.parent) or "train": str(place)}
    for layout in _LAYOUTS:
        if sources := layout(place):
            return _assign(sources, place)
    raise InputError(
        f"Found no annotations in {path}. Looked for COCO JSON and Pascal VOC XML files there, "
        "in annotations/, and one folder down. Name the annotation file or a folder nearer to it."
    )


def is_path(entry: str) -> bool:
    """Whether an entry is a path. A folder needs a slash, or it could hide a catalog's name."""
    is_folder = os.path.dirname(entry) != "" and os.path.isdir(os.path.expanduser(entry))
    return is_folder or entry.lower().endswith((".json", ".txt"))


def factory_of(entry: str) -> tuple[str, dict[str, Any]]:
    """The class that reads a path, by its name in `data.datasets`, and its arguments."""
    path = Path(os.path.abspath(os.path.expanduser(entry)))
    if path.is_dir():
        return "PascalVOCDataset", {"data_dir": path, "split": str(path)}
    if entry.lower().endswith(".txt"):
        return "PascalVOCDataset", {"data_dir": path.parent.parent.parent, "split": str(path)}
    return "COCODataset", {"ann_file": os.path.expanduser(entry), "root": None}


def _split_of(source: Path, top: Path) -> str | None:
    """The split that the source's name mentions, or else its nearest folder.

    `top` counts only if it is named for nothing else: "pump test" is a data set, not a split.
    """
    names = reversed(source.relative_to(top).parts)
    matches = [_SPLIT_WORD.search(name.lower()) for name in names]
    matches.append(_SPLIT_WORD.fullmatch(top.name.lower()))
    return next((match.lastgroup for match in matches if match), None)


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


def _children(folder: Path) -> list[Path]:
    """Without hidden files, such as the `._` twins in archives from macOS."""
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return []
    return [folder / name for name in names if not name.startswith((".", "__MACOSX"))]


def _files(folder: Path, suffix: str) -> list[Path]:
    return [path for path in _children(folder) if path.suffix.lower() == suffix and path.is_file()]


def _with_annotations(folder: Path) -> list[Path]:
    return [folder, *(path for path in _children(folder) if path.name.lower() == "annotations")]


def _nearest(top: Path, sources_in: Callable[[Path], list[Path]]) -> list[Path]:
    """What the folder itself holds, or else what the folders in it do."""
    return sources_in(top) or [
        source for child in _children(top) if child.is_dir() for source in sources_in(child)
    ]


def _is_coco(path: Path) -> bool:
    """A usual name is enough, so that a damaged file gets the reader's message."""
    name = path.stem.lower()
    if name.startswith(_OTHER_COCO_TASKS):
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    is_results = head.lstrip().startswith(b"[")
    return not is_results and bool(_COCO_NAME.fullmatch(name) or _COCO_KEY.search(head))


def _coco(top: Path) -> list[Path]:
    def sources_in(folder: Path) -> list[Path]:
        files = [f for place in _with_annotations(folder) for f in _files(place, ".json")]
        files = [file for file in files if _is_coco(file)]
        return [file for file in files if not file.name.startswith("person_keypoints")] or files

    return _nearest(top, sources_in)


def _voc_lists(top: Path) -> list[Path]:
    def sources_in(folder: Path) -> list[Path]:
        lists = _files(folder / "ImageSets" / "Main", ".txt")
        # VOC has a list for each class too, such as cat_train.txt.
        return [file for file in lists if _SPLIT_WORD.fullmatch(file.stem.lower())] or lists

    return _nearest(top, sources_in)


def _voc_folders(top: Path) -> list[Path]:
    def sources_in(folder: Path) -> list[Path]:
        return [folder] if any(_files(place, ".xml") for place in _with_annotations(folder)) else []

    return _nearest(top, sources_in)


_LAYOUTS: tuple[Callable[[Path], list[Path]], ...] = (_coco, _voc_lists, _voc_folders)
"""Each gives the annotation files or folders that it sees in a folder. The first with any wins."""


def data_settings(path: str | os.PathLike[str], all_tests: bool = False) -> dict[str, Any]:
    """The DATASETS keys for a data set: validation on its first other split, or on `all_tests`."""
    splits = find_splits(path)
    train = splits.pop("train", None) or next(iter(splits.values()))
    tests = list(splits.values())
    return {"DATASETS.TRAIN": [train], "DATASETS.TEST": tests if all_tests else tests[:1]}
