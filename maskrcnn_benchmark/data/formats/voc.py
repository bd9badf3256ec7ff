"""Pascal VOC's layout: `Annotations/`, `JPEGImages/` and `ImageSets/Main/SPLIT.txt`.

A folder of XML files without a split file, as LabelImg and Roboflow write it, is one split.
Masks are in `SegmentationObject/`, where the value n is the XML file's object n, or are the
`<polygon>` elements that Roboflow and supervision add. Rotated boxes are roLabelImg's `<robndbox>`
elements, or boxes with CVAT's attribute `rotation`.
"""

import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from maskrcnn_benchmark.data.formats.builder import RARE_REPEATS, TableBuilder
from maskrcnn_benchmark.data.formats.cache import once
from maskrcnn_benchmark.data.formats.format import DatasetSpec, Format
from maskrcnn_benchmark.data.formats.mask_images import (
    CLASS_MASKS,
    OBJECT_MASKS,
    Region,
    Values,
    class_names_in,
    classes_under,
    read_values,
    regions_in,
    regions_of,
    void_values,
)
from maskrcnn_benchmark.data.formats.pairing import (
    LabelFiles,
    Pairs,
    absent_image,
    pair_files,
    tree_of,
)
from maskrcnn_benchmark.data.formats.parsing import (
    files_in,
    folded,
    folders_in,
    head,
    read_lines,
    read_xml,
)
from maskrcnn_benchmark.data.formats.voc_writer import write_voc
from maskrcnn_benchmark.data.rle import Rle
from maskrcnn_benchmark.data.rotation import Point, Rectangle
from maskrcnn_benchmark.data.splits import parse_entry, split_named
from maskrcnn_benchmark.data.table import Accounts, AnnotationTable
from maskrcnn_benchmark.errors import InputError

VOC_NAMES = (
    "aeroplane",
    "bicycle",
    "bird",
    "boat",
    "bottle",
    "bus",
    "car",
    "cat",
    "chair",
    "cow",
    "diningtable",
    "dog",
    "horse",
    "motorbike",
    "person",
    "pottedplant",
    "sheep",
    "sofa",
    "train",
    "tvmonitor",
)
_ROOT = re.compile(rb"<(\w+:)?annotation[\s>]")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_ROTATED_FIELDS = ("cx", "cy", "w", "h", "angle")
_SCORES = ("score", "confidence", "conf", "probability")
_MOSTLY = 0.8
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


class _Object(NamedTuple):
    """One `<object>`. Its box is x, y, width, height, counted from 0."""

    name: str
    box: tuple[float, float, float, float]
    difficult: bool
    is_swapped: bool = False
    polygons: Sequence[Sequence[float]] = ()
    region: Region | None = None
    score: float | None = None
    corners: Sequence[Point] | None = None
    """The corners of a rotated box. `box` is then the one before it was turned."""


class _Files(NamedTuple):
    """An image's id, with the paths of its XML file and of the image itself."""

    id: str
    label: str
    image: str


class _Annotation(NamedTuple):
    """The content of one XML file. The size is 0 where the file states none."""

    width: int
    height: int
    objects: list[_Object]
    repairs: Sequence[str] = ()
    is_complete: bool = True


@once
def read_voc(
    source: Path, names: Sequence[str] | None = None, with_masks: bool = True
) -> tuple[AnnotationTable, list[str]]:
    """The table of a split file or a folder, and its image ids in their order there.

    Without `names`, a split file's classes come from all XML files, so that all splits agree.
    """
    place, split = parse_entry(source)
    if place.is_dir():
        pairs = pair_files(place, _LABEL_FILES)
        if pairs.lacks_all_images and all(map(_states_size, pairs.lone)):
            # Whatever needs the images says that they are missing.
            images = {label: absent_image(label, _named_image(Path(label))) for label in pairs.lone}
            pairs = Pairs(pairs.top, images)
        pairs = pairs.of_split(split)
        files, unread = _files_in_folder(pairs)
    else:
        pairs = pair_files(place.parent.parent.parent, _LABEL_FILES)
        files = _files_in_split(place, pairs)
        unread = []
    parsed = {label: _read_annotation(Path(label)) for _, label, _ in files}
    listed, others = _listed_names(pairs.top)
    if with_masks:
        for path in parsed:
            masks = _masks_of(path, pairs.top)
            if OBJECT_MASKS in masks:
                parsed[path], used = _with_masks(parsed[path], masks)
                others += used
        twin = pairs.top / "ImageSets/Segmentation" / place.name
        if twin.is_file():
            others.append(str(twin))
    if names is None:
        every = _all_objects([] if place.is_dir() else [*pairs.images, *pairs.lone], parsed)
        found = {item.name for item in every}
        # A folder sees only its own split's names, which say nothing of the other splits'.
        may_be_voc = not place.is_dir() and not any(item.corners for item in every)
        names = _class_names(found) if may_be_voc else sorted(found)
        if listed and found <= set(listed):
            names = listed

    folders = {os.path.dirname(image) for *_, image in files}
    root = Path(os.path.commonpath(folders)) if folders else pairs.top
    builder = TableBuilder(source, root, derives=True, kept_repeats=RARE_REPEATS)
    for label, name in enumerate(names, 1):
        builder.add_class(label, name)
    labels = {folded(name): label for label, name in enumerate(names, 1)}
    labels |= {name: label for label, name in enumerate(names, 1)}
    added = set()
    for id, path, image in files:
        width, height, objects, repairs, is_complete = parsed[path]
        builder.add_image(id, image[len(os.path.join(root, "")) :], width, height)
        if id in added:
            continue
        added.add(id)
        for repair in repairs:
            builder.add_repair(repair)
        if not is_complete:
            builder.mark_incomplete(id)
        for number, parsed_object in enumerate(objects, 1):
            name, box, difficult, is_swapped, polygons, region, score, corners = parsed_object
            if is_swapped:
                builder.add_repair(f"corners out of order, swapped: {path}, object {number}")
            label = labels.get(name) or labels.get(folded(name), 0)
            if not label:
                raise InputError(
                    f"{path} has an object named {name!r}, which is not among the data set's "
                    f"CLASSES ({', '.join(names)}). Correct the name, or add it there."
                )
            mask: Sequence[Sequence[float]] | Rle | None = None
            if polygons and with_masks:
                mask = polygons
            elif region:
                mask = region.mask
            builder.add_object(
                id,
                label,
                id=number,
                box=box,
                crowd=difficult,
                mask=mask,
                score=score,
                corners=corners,
            )
    table = replace(builder.build(), accounts=Accounts(list(parsed), others, unread))
    return table, list(dict.fromkeys(id for id, _, _ in files))


def _files_in_folder(pairs: Pairs) -> tuple[list[_Files], list[str]]:
    """The files of each labelled image in a folder, and the XML files that have no image."""
    images = dict(pairs.images)
    unread = []
    spare = defaultdict(list)
    if pairs.lone:
        for image in pairs.unlabelled:
            spare[folded(os.path.basename(image))].append(image)
    for label in pairs.lone:  # It may have been renamed, and still name its image inside.
        stated_name = PureWindowsPath(_named_image(Path(label))).name
        named = spare.pop(folded(stated_name), [])
        if len(named) == 1:
            images[label] = named[0]
        else:
            unread.append(label)
    if not images:
        raise InputError(
            f"The VOC XML files in {pairs.top} have no images. Put each beside its image, or the "
            "folders of XML files and of images beside each other."
        )
    start = len(os.path.join(os.path.commonpath({*map(os.path.dirname, images)}), ""))
    ids = {label: label[start:].rpartition(".")[0].replace(os.sep, "/") for label in images}
    return [_Files(ids[label], label, images[label]) for label in sorted(images)], unread


def _files_in_split(split_file: Path, pairs: Pairs) -> list[_Files]:
    """The files of each id in a split file. A missing one gets the path where it should be."""
    labels = [*pairs.images, *pairs.lone, *pairs.ambiguous]
    by_id: dict[str, list[str]] = defaultdict(list)
    for label in labels:
        parts = Path(label).with_suffix("").parts[len(pairs.top.parts) :]
        by_id[folded("/".join(parts[1:])).strip()].append(label)
    files = []
    for id in read_lines(split_file):
        usual = os.path.join(pairs.top, "Annotations", f"{id}.xml")
        options = by_id.get(folded(id.replace("\\", "/")), [])
        options = [label for label in options if label in pairs.images] or options
        label = usual if usual in options or not options else options[0]
        if label in pairs.ambiguous:
            raise InputError(pairs.ambiguous[label])
        image = pairs.images.get(label) or os.path.join(pairs.top, "JPEGImages", f"{id}.jpg")
        files.append(_Files(id, label, image))
    return files


def _listed_names(top: Path) -> tuple[list[str], list[str]]:
    """Read LabelImg's `classes.txt`: the class names in order, and its path, if it exists."""
    file = top / "classes.txt"
    return (list(dict.fromkeys(read_lines(file))), [str(file)]) if file.is_file() else ([], [])


def _masks_of(label: str, top: Path) -> dict[str, str]:
    """An XML file's masks, by the name of their folder."""
    masks = _mask_files(top)
    if not masks:
        return {}
    path = Path(label).with_suffix("")
    keys = (
        (str(folder.parent), folded(path.relative_to(folder).as_posix()))
        for folder in path.parents[:-1]
    )
    return next((masks[key] for key in keys if key in masks), {})


@once
def _mask_files(top: Path) -> dict[tuple[str, str], dict[str, str]]:
    """Index the PNGs in VOC's mask folders under `top`.

    The key is the folder above those, and the image's id. The value has its masks by folder name.
    """
    kinds = {folded(kind): kind for kind in (OBJECT_MASKS, CLASS_MASKS)}
    found: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for folder, names in tree_of(top).files.items():
        place = Path(folder)
        mask_folder = next((up for up in (place, *place.parents) if folded(up.name) in kinds), None)
        if mask_folder:
            for path in (place / name for name in names if name.lower().endswith(".png")):
                id = folded(path.relative_to(mask_folder).with_suffix("").as_posix())
                found[str(mask_folder.parent), id][kinds[folded(mask_folder.name)]] = str(path)
    return dict(found)


def _with_masks(annotation: _Annotation, masks: dict[str, str]) -> tuple[_Annotation, list[str]]:
    """The annotation with its objects' masks, and the files that this took.

    CVAT numbers its masks apart from its boxes, so the n-th mask must lie in the n-th box to be
    its own. Any other goes to the box that it fills best, or else is one more object.
    """
    path = masks[OBJECT_MASKS]
    used = list(masks.values())
    values = read_values(path)
    if annotation.width and values.shape != (annotation.height, annotation.width):
        repair = f"mask is not of its image's size, dropped: {path}"
        return annotation._replace(repairs=[repair]), used
    top = next(up.parent for up in Path(path).parents if folded(up.name) == folded(OBJECT_MASKS))
    listed = class_names_in(top)
    regions = _object_regions(values, path, len(annotation.objects))
    names = [""] * len(regions)
    if listed and CLASS_MASKS in masks:
        used.append(listed.file)
        names = classes_under(regions, values, masks[CLASS_MASKS], listed)
    objects = list(annotation.objects)
    spare = []
    repairs = []

    def fit(region: Region, name: str, candidate: _Object) -> tuple[float, float]:
        """The `_overlap` of a region of class `name` with an object that may take it, or zeros."""
        is_other_class = listed and listed.are_colours and name not in ("", candidate.name)
        return (0, 0) if candidate.region or is_other_class else _overlap(region.box, candidate.box)

    for region, name in zip(regions, names, strict=True):
        index = region.value - 1
        if index < len(objects) and fit(region, name, objects[index])[0] >= _MOSTLY:
            objects[index] = objects[index]._replace(region=region)
        else:
            spare.append((region, name))
    for region, name in spare:
        fits = [min(fit(region, name, candidate)) for candidate in objects]
        if max(fits, default=0) >= _MOSTLY:
            index = fits.index(max(fits))
            objects[index] = objects[index]._replace(region=region)
        elif name:
            objects.append(_Object(name, region.box, difficult=False, region=region))
        else:
            repairs.append(f"mask has no box and no class, dropped: {path}, value {region.value}")
    return annotation._replace(objects=objects, repairs=repairs, is_complete=not repairs), used


def _object_regions(values: Values, path: str, count: int) -> list[Region]:
    """The regions of a mask for `count` objects, without those of unlabelled pixels."""
    if values.min() >= 0 and values.max() <= count:
        return regions_of(values, path)  # Each value is an object's number, however thin it is.
    regions = regions_in(values, path)
    void = void_values([region.value for region in regions], path)
    return [region for region in regions if region.value not in void]


def _overlap(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """The share of each box that lies in the other, give or take a pixel."""
    starts = np.array([first[:2], second[:2]])
    sides = np.array([first[2:], second[2:]]) + 1
    common = ((starts + sides).min(axis=0) - starts.max(axis=0)).clip(min=0).prod()
    return common / sides[0].prod(), common / sides[1].prod()


def _all_objects(paths: Iterable[str], parsed: dict[str, _Annotation]) -> list[_Object]:
    """The objects in the `parsed` annotations and in the other XML files at `paths`."""
    annotations = list(parsed.values())
    for path in paths:
        if path not in parsed:
            # A faulty file is reported by the split that lists it.
            with suppress(InputError):
                annotations.append(_read_annotation(Path(path)))
    return [item for annotation in annotations for item in annotation.objects]


def _class_names(found: Collection[str]) -> Sequence[str]:
    """VOC's twenty classes if all names `found` are among them, or else those names, sorted."""
    return VOC_NAMES if all(folded(name) in VOC_NAMES for name in found) else sorted(found)


def _read_annotation(path: Path) -> _Annotation:
    """Parse one XML file: the image's size, and its objects."""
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
    """Parse an `<object>` element. `place` names it in errors."""
    name = _text(element, "name")
    flag = _text(element, "difficult")
    if not name:
        raise InputError(f"{place} has no <name>. Give it its class.")
    if flag.lower() not in _FLAGS:
        raise InputError(f"{place}: <difficult> is {flag!r}. It must be 0 or 1.")
    is_difficult = _FLAGS[flag.lower()]
    if element.find("{*}robndbox") is not None:
        # roLabelImg counts from 0, and its angle is in radians clockwise.
        x, y, width, height, angle = (
            _number(element, f"robndbox/{field}", place) for field in _ROTATED_FIELDS
        )
        box = x - width / 2, y - height / 2, width, height
        corners = _turned(box, math.degrees(angle))
        return _Object(name, box, is_difficult, score=_score(element), corners=corners)
    x1, y1, x2, y2 = (_number(element, f"bndbox/{corner}", place) for corner in _CORNERS)
    # VOC counts pixels from 1, and a box includes both of its corners.
    is_swapped = min(x2 - x1, y2 - y1) + 1 < 0
    if x2 + 1 < x1:
        x1, x2 = x2, x1
    if y2 + 1 < y1:
        y1, y2 = y2, y1
    box = x1 - 1, y1 - 1, x2 - x1 + 1, y2 - y1 + 1
    polygons = [
        [
            _parse_number(vertex.text or "", f"{place}: polygon/{vertex.tag}") - 1
            for vertex in polygon
        ]
        for polygon in element.findall("polygon")
        if polygon.find("x1") is not None
    ]
    found = _Object(name, box, is_difficult, is_swapped, polygons, score=_score(element))
    degrees = _rotation(element)
    return found._replace(corners=_turned(box, degrees)) if degrees else found


def _turned(box: tuple[float, float, float, float], degrees: float) -> list[Point]:
    """The corners of a box of x, y, width and height, turned clockwise about its centre."""
    x, y, width, height = box
    return Rectangle(x + width / 2, y + height / 2, width, height, degrees).corners()


def _rotation(element: ElementTree.Element) -> float:
    """The degrees by which CVAT's attribute turns an object's box."""
    for attribute in element.findall("attributes/attribute[name='rotation']"):
        with suppress(ValueError):
            return float(attribute.findtext("value", ""))
    return 0


def _score(element: ElementTree.Element) -> float | None:
    """The confidence that a detector adds to an object."""
    for child in element:
        if child.tag in _SCORES:
            with suppress(ValueError):
                return float(child.text or "")
    return None


def _text(element: ElementTree.Element, field: str) -> str:
    """The stripped text at a path such as "size/width", in any XML namespace. Empty if missing."""
    text = element.findtext("/".join("{*}" + tag for tag in field.split("/")), "")
    return unicodedata.normalize("NFC", text).strip()


def _number(element: ElementTree.Element, field: str, place: str) -> float:
    """The finite number at a path such as "bndbox/xmin". `place` names the element in the error."""
    return _parse_number(_text(element, field), f"{place}: {field}")


def _parse_number(text: str, place: str) -> float:
    """Parse text as a finite number. `place` names it in the error."""
    with suppress(ValueError):
        number = float(text)
        if math.isfinite(number):
            return number
    found = repr(text) if text else "missing"
    raise InputError(f"{place} is {found}. It must be a number such as 12 or 12.5.")


def _states_size(label: str) -> bool:
    """Whether an XML file gives its image's width and height."""
    annotation = _read_annotation(Path(label))
    return bool(annotation.width and annotation.height)


def _named_image(path: Path) -> str:
    """The `<filename>` in an XML file."""
    return _text(read_xml(path), "filename")


def _is_split_file(path: Path) -> bool:
    """Whether a path is a text file in `ImageSets/Main/`."""
    folders = [part.lower() for part in path.parent.parts[-2:]]
    return path.suffix.lower() == ".txt" and folders == ["imagesets", "main"]


def _why_skipped(path: Path) -> str:
    """Why a search skips this XML file or list, such as another task's. Empty if it is read."""
    if path.suffix.lower() == ".xml":
        is_listed = path.stem in _listed_for_other_tasks(path.parent.parent)
        return "it is listed for another of VOC's tasks" if is_listed else ""
    if path.parent.parent.name.lower() != "imagesets":
        return ""
    if not _is_split_file(path):
        return "it lists the images of another of VOC's tasks"
    has_splits = any(split_named(file.stem) for file in files_in(path.parent, ".txt"))
    return "it lists the images of one class" if has_splits and not split_named(path.stem) else ""


@once
def _listed_for_other_tasks(top: Path) -> set[str]:
    """The image ids that `ImageSets/` lists for tasks other than `Main`, such as `Action`.

    Only the lists of those splits count that the main task has too.
    """
    lists = [f for task in folders_in(top / "ImageSets") for f in files_in(task, ".txt")]
    main = {file.name for file in lists if _is_split_file(file)}
    others = (file for file in lists if file.name in main and not _is_split_file(file))
    return {line.split()[0] for file in others for line in read_lines(file)}


def _entry(path: Path, split: str | None) -> Path:
    """The path with its split appended, as `PATH#val`, if it has one."""
    return Path(f"{path}#{split}") if split else path


def _read(path: Path, split: str | None) -> AnnotationTable:
    """Read a split file or a folder with its masks, under the class names that it has."""
    return read_voc(_entry(path, split), None, True)[0]


def _factory(path: Path, split: str | None) -> DatasetSpec:
    """Choose the data set's class, which decides how it is scored.

    VOC's score is of boxes alone, so a data set of masks is scored by COCO's rules.
    """
    table = _read(path, split)
    if 2 * table.has_mask().sum() > len(table.labels):
        return "TableDataset", {"table": table}
    top = path if path.is_dir() else path.parent.parent.parent
    return "PascalVOCDataset", {"data_dir": top, "split": str(_entry(path, split))}


_LABEL_FILES = LabelFiles(".xml", lambda path: bool(_ROOT.search(head(path))), _named_image)
FORMAT = Format(
    "Pascal VOC",
    read=_read,
    recognises=_is_split_file,
    suffixes=(".txt",),
    label_files=_LABEL_FILES,
    why_skipped=_why_skipped,
    factory=_factory,
    writers={"voc": write_voc},
)
