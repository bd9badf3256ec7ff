"""Which reader a path in DATASETS.TRAIN or DATASETS.TEST needs.

A file that describes several splits is followed by one of them, as in `data.yaml#val`.
"""

import os
import re
from pathlib import Path
from typing import Any

from maskrcnn_benchmark.data.formats.cvat import read_cvat
from maskrcnn_benchmark.data.formats.label_studio import is_label_studio, read_label_studio
from maskrcnn_benchmark.data.formats.labelme import is_labelme, read_labelme
from maskrcnn_benchmark.data.formats.parsing import children, files_in, files_under
from maskrcnn_benchmark.data.formats.yolo import is_image_list, is_yolo_folder, read_yolo
from maskrcnn_benchmark.data.formats.yolo_settings import YAML_SUFFIXES
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError

_SUFFIXES = (".json", ".txt", ".xml", *YAML_SUFFIXES)
_WITH_SPLIT = re.compile(r"(.*\.(?i:ya?ml|xml))#(train|val|test)")


def parse_entry(entry: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """The absolute path, and the split after it."""
    match = _WITH_SPLIT.fullmatch(os.fspath(entry))
    path, split = (match[1], match[2]) if match else (entry, None)
    return Path(os.path.abspath(os.path.expanduser(path))), split


def is_path(entry: str) -> bool:
    """Whether an entry is a path. A folder needs a slash, or it could hide a catalog's name."""
    path, _ = parse_entry(entry)
    is_folder = os.path.dirname(entry) != "" and os.path.isdir(path)
    return is_folder or path.name.lower().endswith(_SUFFIXES)


def identity(entry: str) -> tuple[str, str | None]:
    """Equal for all spellings of one entry."""
    path, split = parse_entry(entry)
    return (os.path.realpath(path), split) if is_path(entry) else (entry, None)


def with_annotations(folder: Path) -> list[Path]:
    return [folder, *(path for path in children(folder) if path.name.lower() == "annotations")]


def is_voc_folder(folder: Path) -> bool:
    return any(files_in(place, ".xml") for place in with_annotations(folder))


def factory_of(entry: str) -> tuple[str, dict[str, Any]]:
    """The class for a path, by its name in `data.datasets`, and its arguments."""
    path, split = parse_entry(entry)
    if (table := _read_tool_format(path, split)) is not None:
        return "TableDataset", {"table": table}
    if path.is_dir():
        return "PascalVOCDataset", {"data_dir": path, "split": str(path)}
    if path.suffix.lower() == ".txt":
        return "PascalVOCDataset", {"data_dir": path.parent.parent.parent, "split": str(path)}
    file = os.path.expanduser(entry)
    return "COCODataset", {
        "ann_file": file,
        "root": None,
        "remove_images_without_annotations": False,
    }


def _read_tool_format(path: Path, split: str | None) -> AnnotationTable | None:
    """None for COCO and VOC, which have data set classes of their own."""
    suffix = path.suffix.lower()
    if path.is_dir():
        if any(map(is_labelme, files_under(path, (".json",)))):
            return read_labelme(path)
        return read_yolo(path) if not is_voc_folder(path) and is_yolo_folder(path) else None
    if suffix in YAML_SUFFIXES:
        if split is None:
            raise InputError(f"{path} describes several splits. Name one, as in {path}#train.")
        return read_yolo(path, split)
    if suffix == ".xml":
        return read_cvat(path, split)
    if suffix == ".txt":
        return read_yolo(path) if is_image_list(path) else None
    if is_labelme(path):
        raise InputError(f"{path} is labelme's file for one image. Name its folder.")
    return read_label_studio(path) if is_label_studio(path) else None
