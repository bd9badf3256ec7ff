"""Read COCO JSON, as the COCO data set and labelling tools write it, and write it."""

import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

import msgspec

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.formats import coco_rotation
from maskrcnn_benchmark.data.formats.builder import RARE_REPEATS, TableBuilder
from maskrcnn_benchmark.data.formats.cache import cached, once
from maskrcnn_benchmark.data.formats.format import Format
from maskrcnn_benchmark.data.formats.image_places import locate_images
from maskrcnn_benchmark.data.formats.labelme import is_labelme
from maskrcnn_benchmark.data.formats.orientation import orient
from maskrcnn_benchmark.data.formats.parsing import (
    HEAD_BYTES,
    head,
    read_json,
)
from maskrcnn_benchmark.data.formats.via import is_via
from maskrcnn_benchmark.data.formats.writing import Destination, Instance, Item
from maskrcnn_benchmark.data.rle import Rle
from maskrcnn_benchmark.data.rotation import Point
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.sides import swap_by_names
from maskrcnn_benchmark.utils.memory import collection_paused

_COCO_KEY = re.compile(rb'"(images|annotations|licenses)"\s*:\s*\[')
_CATEGORIES_KEY = re.compile(rb'"categories"\s*:\s*\[')
_COCO_NAME = re.compile(r"instances.*|.*\.coco|annotations|result")
_OTHER_COCO_TASKS = ("captions_", "panoptic_", "stuff_", "image_info_")
_ABSENT = msgspec.Raw()


class _Category(msgspec.Struct):
    id: int
    name: str | int
    keypoints: list[str | int] | None = None


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str = ""
    width: int | None = None
    height: int | None = None
    coco_url: str | None = None
    not_exhaustive_category_ids: list[int] | None = None
    """LVIS lists the classes of which the image has objects that nobody labelled."""

    @property
    def name(self) -> str:
        """LVIS names an image by its URL alone, which ends with its folder and file."""
        return self.file_name or "/".join((self.coco_url or "").split("/")[-2:])


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int
    id: int | str | None = None
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: bool | int | None = None
    ignore: bool | int | None = None
    """The flag of VOC's difficult objects, and of regions to ignore in sets of pedestrians."""
    # These two hold nearly all of a file's numbers. Decoding them an object at a time means that
    # the numbers never all exist as Python floats.
    segmentation: msgspec.Raw = msgspec.Raw(b"null")
    keypoints: msgspec.Raw = msgspec.Raw(b"null")
    score: msgspec.Raw = _ABSENT
    confidence: msgspec.Raw = _ABSENT
    attributes: msgspec.Raw = _ABSENT
    obb: msgspec.Raw = _ABSENT
    bbox_mode: msgspec.Raw = _ABSENT

    def is_crowd(self) -> bool | None:
        """Whether it is a crowd or is to be ignored like one. None if the file does not say."""
        if self.ignore:
            return True
        return None if self.iscrowd is None else bool(self.iscrowd)

    def listed_corners(self) -> list[Point] | None:
        """The corners of a rotated box in `obb`, or in the polygon beside five numbers."""
        corners = coco_rotation.listed_corners(self.obb)
        if corners is None and len(self.bbox or ()) == 5:
            return coco_rotation.listed_corners(self.segmentation)
        return corners

    def stated_score(self) -> float | None:
        """The annotation's `score` or `confidence`, or None if it does not mark a detection.

        CVAT keeps the score of a corrected shape, so one beside CVAT's `attributes` does not count.
        """
        text = self.score if len(self.score) else self.confidence
        if not len(text) or len(self.attributes):
            return None
        try:
            return msgspec.json.decode(text, type=float, strict=False)
        except msgspec.ValidationError:
            return None


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] | None = None


class _WrittenAnnotation(TypedDict):
    """An annotation as it is written, without its ids."""

    bbox: list[float]
    area: float
    iscrowd: int
    segmentation: object
    obb: NotRequired[list[float]]
    score: NotRequired[float]
    keypoints: NotRequired[list[float]]
    num_keypoints: NotRequired[int]


_BLANKS = (msgspec.Raw(b"{}"), msgspec.Raw(b'""'))
_decode_mask = msgspec.json.Decoder(
    list[list[float] | float | Rle] | Rle | None, strict=False
).decode
_decode_keypoints = msgspec.json.Decoder(list[float] | None, strict=False).decode


@once
def read_coco(
    ann_file: str | os.PathLike[str], root: str | os.PathLike[str] | None = None
) -> AnnotationTable:
    """Read and validate a file. Without `root`, its images are looked for in the usual places.

    Images are needed only where the file lacks their size; `validate` reports missing ones.
    """
    source = Path(ann_file)
    folder = None if root is None else Path(root)
    try:
        with collection_paused():
            table = cached(source, lambda: _collect(source, folder).assemble())
    except OSError as error:
        raise InputError(
            f"Cannot read the annotation file {source}: {error.strerror}. "
            "Put the data set there, or correct its entry in DATASETS."
        ) from error
    return orient(
        locate_images(table, folder),
        lambda swapped: locate_images(_collect(source, folder).assemble(swapped), folder),
    )


def _collect(source: Path, root: Path | None) -> TableBuilder:
    """Parse a COCO file, and add its categories, images and annotations to a new builder."""
    content = read_json(source, _File, "a COCO annotation file")
    builder = TableBuilder(source, root, kept_repeats=RARE_REPEATS)
    for category in content.categories:
        keypoint_names = [str(name) for name in category.keypoints or ()]
        builder.add_class(category.id, str(category.name), keypoint_names)
    for image in content.images:
        builder.add_image(_normalized_id(image.id), image.name, image.width, image.height)
        if image.not_exhaustive_category_ids:
            builder.mark_incomplete(_normalized_id(image.id))
    angles = []  # those that do not state their unit
    for position, annotation in enumerate(content.annotations or ()):
        box = annotation.bbox
        corners = annotation.listed_corners()
        blank = corners is not None or annotation.segmentation in _BLANKS
        if corners is None and box and len(box) == 5:
            corners = coco_rotation.from_five_numbers(box)
            if annotation.bbox_mode != coco_rotation.CENTRE_AND_DEGREES:
                angles.append(box[4])
        elif corners is None:
            corners = coco_rotation.from_attributes(box, annotation.attributes)
        try:
            mask = None if blank else _decode_mask(annotation.segmentation)
            keypoints = _decode_keypoints(annotation.keypoints)
            if type(mask) is list and mask and type(mask[0]) is float:
                mask = [mask]  # a lone polygon
            builder.add_object(
                _normalized_id(annotation.image_id),
                annotation.category_id,
                id=None if annotation.id is None else _normalized_id(annotation.id),
                box=box,
                area=annotation.area,
                crowd=annotation.is_crowd(),
                mask=mask,
                keypoints=keypoints,
                score=annotation.stated_score(),
                corners=corners,
            )
        except (msgspec.ValidationError, TypeError) as error:
            raise InputError(
                f"{source}: the segmentation or keypoints of annotations[{position}] (id "
                f"{annotation.id}) are malformed ({error}). A segmentation is a list of "
                "[x, y, x, y, ...] polygons, or RLE; keypoints are [x, y, visibility, ...]."
            ) from error
    coco_rotation.refuse_radians(source, angles)
    return builder


def withholds_labels(path: Path) -> bool:
    """Whether the file has no list of annotations at all, as those of COCO's test sets."""
    return read_json(path, _File, "a COCO annotation file").annotations is None


def _normalized_id(value: int | str) -> int | str:
    """Turn an id that spells an integer into one, so that "7" and 7 are the same id.

    "007" stays text, so that results can repeat it.
    """
    if type(value) is str and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value):
        return int(value)
    return value


def _recognises(path: Path) -> bool:
    """Whether a file is COCO JSON, by the keys at its start or by its name.

    A usual name is enough, so that a damaged file gets the reader's message.
    """
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    start = head(path)
    if start.lstrip().startswith(b"[") or is_labelme(path) or is_via(path):
        return False
    # A short file of categories alone is the notes.json of Label Studio's YOLO export.
    has_long_list = path.stat().st_size > HEAD_BYTES and _CATEGORIES_KEY.search(start)
    return bool(_COCO_NAME.fullmatch(path.stem.lower()) or _COCO_KEY.search(start) or has_long_list)


def _why_skipped(path: Path) -> str:
    """Why a search skips this COCO file, such as one of captions. Empty if it is to be read."""
    if path.name.lower().startswith(_OTHER_COCO_TASKS):
        return "it is for another of COCO's tasks"
    twin = path.with_name(path.name.replace("person_keypoints", "instances", 1))
    if twin != path and twin.is_file():
        return "the instances beside it are read. To train on keypoints, name it"
    return ""


def write_coco(destination: Destination) -> None:
    """Write COCO's own layout: `annotations/instances_SPLIT.json`, and the images in `SPLIT/`."""
    classes = destination.classes
    categories = []
    category_ids = _category_ids(destination)
    for label, (number, name) in enumerate(zip(category_ids, classes.names, strict=True), 1):
        names = classes.keypoints_of(label) or destination.keypoint_names
        category: dict[str, object] = {"id": number, "name": name, "supercategory": ""}
        if names:
            category.update(keypoints=names, skeleton=[])
        categories.append(category)
    for split, items in destination.splits.items():
        images: list[dict[str, object]] = []
        annotations: list[dict[str, object]] = []
        for image_id, item in zip(_image_ids(items), items, strict=True):
            destination.add_image(item, split)
            width, height = item.size
            images.append(
                {"id": image_id, "file_name": item.name, "width": width, "height": height}
            )
            for instance in item.instances:
                # Ids count from 1, since pycocotools takes a match with the id 0 for a miss.
                ids = {"id": len(annotations) + 1, "image_id": image_id}
                ids["category_id"] = category_ids[instance.label - 1]
                annotations.append({**ids, **_annotation(instance, destination)})
        content = {"info": {}, "licenses": [], "categories": categories, "images": images}
        # Escaped to ASCII, since pycocotools opens a file in the locale's encoding.
        text = json.dumps(content | {"annotations": annotations}, separators=(",", ":"))
        destination.write(f"annotations/instances_{split}.json", text)
    tables = {item.table for items in destination.splits.values() for item in items}
    if any(t.keypoint_flips not in ((), swap_by_names(t.keypoint_names)) for t in tables):
        destination.lose("list of mirrored keypoints (flip_idx), for which COCO has no field")


def _category_ids(destination: Destination) -> Sequence[int]:
    """The category ids to write: the classes' own, raised to count from 1 if one of them is 0.

    CVAT takes the id 0 for no label.
    """
    ids = destination.classes.ids
    if 0 not in ids:
        return ids
    rise = 1 - min(ids)
    destination.lose(f"category ids were raised by {rise}, since CVAT refuses the id 0", len(ids))
    return [id + rise for id in ids]


def _image_ids(items: Sequence[Item]) -> Sequence[int | str]:
    """The image ids to write: the images' own if they are distinct integers, or else 1, 2, ..."""
    ids = [item.table.image_ids[item.row] for item in items]
    is_usable = len({id for id in ids if isinstance(id, int)}) == len(ids)
    return ids if is_usable else range(1, len(ids) + 1)


def _annotation(instance: Instance, destination: Destination) -> _WrittenAnnotation:
    """An object's COCO annotation without its ids, with keypoints in its category's order."""
    table = instance.table
    index = instance.index
    mask: object = table.segmentation(index, instance.size)
    if instance.has_pixels and not instance.is_crowd:  # COCO lists the counts of crowds alone.
        width, height = instance.size
        counts = rle.compress_lengths(table.run_lengths(index), instance.size)
        mask = {"size": [height, width], "counts": counts}
    annotation: _WrittenAnnotation = {
        "bbox": table.boxes[index].tolist(),
        "area": float(table.areas[index]),
        "iscrowd": int(instance.is_crowd),
        "segmentation": mask,
    }
    if table.is_rotated:  # Other tools take the corners for a polygon.
        annotation["obb"] = table.polygons(index)[0]
    if instance.score is not None:
        annotation["score"] = instance.score
    names = destination.classes.keypoints_of(instance.label) or destination.keypoint_names
    if names:
        points = [(x, y, math.ceil(seen)) for x, y, seen in instance.keypoints.tolist()]
        listed = table.classes.keypoints_of(instance.label)
        points = points[: len(listed)]
        if listed != names:
            by_name = dict(zip(listed, points, strict=True))
            points = [by_name.pop(name, (0, 0, 0)) for name in names]
            if lost := sum(seen > 0 for _, _, seen in by_name.values()):
                destination.lose("keypoints have names that the rest of the data lacks", lost)
        annotation["keypoints"] = [value for point in points for value in point]
        annotation["num_keypoints"] = sum(seen > 0 for _, _, seen in points)
    return annotation


FORMAT = Format(
    "COCO",
    read=lambda path, _: read_coco(path, None),
    recognises=_recognises,
    suffixes=(".json",),
    why_skipped=_why_skipped,
    factory=lambda path, _: ("COCODataset", {"ann_file": path, "root": None}),
    writers={"coco": write_coco},
)
