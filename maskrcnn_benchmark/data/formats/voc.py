"""Read Pascal VOC's layout: `Annotations/`, `JPEGImages/` and `ImageSets/Main/SPLIT.txt`.

A folder of XML files without a split file, as LabelImg and Roboflow write it, is one split.
"""

import math
import os
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from maskrcnn_benchmark.data.formats.builder import TableBuilder
from maskrcnn_benchmark.data.formats.format import Format
from maskrcnn_benchmark.data.formats.parsing import (
    annotation_files,
    children,
    files_in,
    folded,
    nearest,
    read_lines,
    read_xml,
)
from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES
from maskrcnn_benchmark.data.splits import split_named
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError

VOC_NAMES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


class _Object(NamedTuple):
    name: str
    box: tuple[float, float, float, float]
    difficult: bool


class _Annotation(NamedTuple):
    width: int
    height: int
    objects: list[_Object]


class _Stems:
    """A folder's files by their names without a suffix. Earlier `suffixes` are preferred."""

    def __init__(self, folder: Path, suffixes: Sequence[str]) -> None:
        files = children(folder)
        self.paths = [p for suffix in suffixes for p in files if p.suffix.lower() == suffix]
        self._exact = {path.stem: path for path in reversed(self.paths)}
        self._folded = {folded(path.stem): path for path in reversed(self.paths)}
        self.folder, self._suffix = folder, suffixes[0]

    def find(self, stem: str) -> Path:
        """The file, or the path where it should be."""
        usual = self.folder / f"{stem}{self._suffix}"
        return self._exact.get(stem) or self._folded.get(folded(stem), usual)


def read_voc(source: Path, names: Sequence[str] | None = None) -> tuple[AnnotationTable, list[str]]:
    """The table of a split file or a folder, and its image ids in their order there.

    Without `names`, classes come from the whole of `Annotations/`, so that all splits agree.
    """
    whole = source.is_dir()
    if whole:
        files = _first_filled(source, ("Annotations", "annotations"), (".xml",))
        images = _first_filled(source, ("JPEGImages", "images"), IMAGE_SUFFIXES)
        ids = [path.stem for path in files.paths]
        if not ids:
            raise InputError(
                f"{source} holds no VOC XML files. Name an annotation file in DATASETS."
            )
    else:
        ids = read_lines(source)
        folder = Path(os.path.abspath(source)).parent.parent.parent
        files = _Stems(folder / "Annotations", (".xml",))
        images = _Stems(folder / "JPEGImages", IMAGE_SUFFIXES)
    parsed = {path: _read_annotation(path) for path in map(files.find, ids)}
    if names is None:
        found = _all_names(files.paths, parsed)
        # A folder sees only its own split's names, which say nothing of the other splits'.
        names = sorted(found) if whole else _class_names(found)

    builder = TableBuilder(source, images.folder)
    for label, name in enumerate(names, 1):
        builder.add_class(label, name)
    labels = {folded(name): label for label, name in enumerate(names, 1)}
    labels |= {name: label for label, name in enumerate(names, 1)}
    added = set()
    for id in ids:
        path = files.find(id)
        width, height, objects = parsed[path]
        builder.add_image(id, os.path.relpath(images.find(id), images.folder), width, height)
        if id in added:
            continue
        added.add(id)
        for number, (name, box, difficult) in enumerate(objects, 1):
            label = labels.get(name) or labels.get(folded(name), 0)
            if not label:
                raise InputError(
                    f"{path} has an object named {name!r}, which is not among the data set's "
                    f"CLASSES ({', '.join(names)}). Correct the name, or add it there."
                )
            area = max(box[2], 0) * max(box[3], 0)
            builder.add_object(id, label, id=number, box=box, area=area, crowd=difficult)
    return builder.build(), list(dict.fromkeys(ids))


def _first_filled(top: Path, folders: Sequence[str], suffixes: Sequence[str]) -> _Stems:
    """The first of `folders` that has such files, or else `top` itself."""
    filled = (stems for name in folders if (stems := _Stems(top / name, suffixes)).paths)
    return next(filled, None) or _Stems(top, suffixes)


def _all_names(paths: Iterable[Path], parsed: dict[Path, _Annotation]) -> set[str]:
    annotations = list(parsed.values())
    for path in paths:
        if path not in parsed:
            # A faulty file is reported by the split that lists it.
            with suppress(InputError):
                annotations.append(_read_annotation(path))
    return {item.name for annotation in annotations for item in annotation.objects}


def _class_names(found: Collection[str]) -> Sequence[str]:
    return VOC_NAMES if all(folded(name) in VOC_NAMES for name in found) else sorted(found)


def _read_annotation(path: Path) -> _Annotation:
    if not os.path.exists(path):
        raise InputError(
            f"Cannot read {path}: it does not exist. Each line of a split file must be the name "
            "of a file in Annotations/, without .xml."
        )
    root = read_xml(path)
    if root.tag.rpartition("}")[2] != "annotation":
        raise InputError(f"{path} is not a VOC annotation: it must start with <annotation>.")
    width, height = (
        round(_number(root, field, str(path))) if _text(root, field) else 0
        for field in ("size/width", "size/height")
    )
    elements = enumerate(root.findall("{*}object"), 1)
    return _Annotation(width, height, [_object(e, f"{path}, object {n}") for n, e in elements])


def _object(element: ElementTree.Element, place: str) -> _Object:
    name, flag = _text(element, "name"), _text(element, "difficult")
    if not name:
        raise InputError(f"{place} has no <name>. Give it its class.")
    if flag.lower() not in _FLAGS:
        raise InputError(f"{place}: <difficult> is {flag!r}. It must be 0 or 1.")
    x1, y1, x2, y2 = (
        _number(element, f"bndbox/{corner}", place) for corner in ("xmin", "ymin", "xmax", "ymax")
    )
    # VOC counts pixels from 1, and a box includes both of its corners.
    return _Object(name, (x1 - 1, y1 - 1, x2 - x1 + 1, y2 - y1 + 1), _FLAGS[flag.lower()])


def _text(element: ElementTree.Element, field: str) -> str:
    text = element.findtext("/".join("{*}" + tag for tag in field.split("/")), "")
    return unicodedata.normalize("NFC", text).strip()


def _number(element: ElementTree.Element, field: str, place: str) -> float:
    text = _text(element, field)
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    found = repr(text) if text else "missing"
    raise InputError(f"{place}: {field} is {found}. It must be a number such as 12 or 12.5.")


def _is_folder(path: Path) -> bool:
    return bool(annotation_files(path, ".xml"))


def _lists_in(folder: Path) -> list[Path]:
    lists = files_in(folder / "ImageSets" / "Main", ".txt")
    # VOC has a list for each class too, such as cat_train.txt.
    return [file for file in lists if split_named(file.stem)] or lists


def _find_folders(top: Path) -> list[Path]:
    return nearest(top, lambda outer: nearest(outer, lambda f: [f] if _is_folder(f) else []))


def _factory(path: Path) -> tuple[str, dict[str, Any]]:
    top = path if path.is_dir() else path.parent.parent.parent
    return "PascalVOCDataset", {"data_dir": top, "split": str(path)}


FORMAT = Format(
    "Pascal VOC",
    recognises=_is_folder,
    read=lambda path, _: read_voc(path)[0],
    suffixes=(".txt",),
    find_files=lambda top: nearest(top, _lists_in),
    find_folders=_find_folders,
    factory=_factory,
)
