"""YOLO's labels: a text file for each image, with coordinates as shares of its size."""

import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from maskrcnn_benchmark.data.formats import dota
from maskrcnn_benchmark.data.formats.drawings import (
    Drawing,
    Shape,
    corners,
    normalized_name,
    tabulate,
)
from maskrcnn_benchmark.data.formats.foreign import why_not_read
from maskrcnn_benchmark.data.formats.format import Format
from maskrcnn_benchmark.data.formats.image_places import find_images
from maskrcnn_benchmark.data.formats.mask_pairing import pair_masks
from maskrcnn_benchmark.data.formats.pairing import (
    LabelFiles,
    Pairs,
    holds_images,
    pair_files,
    real_paths,
)
from maskrcnn_benchmark.data.formats.parsing import (
    head,
    read_lines,
    read_text,
)
from maskrcnn_benchmark.data.formats.writing import Destination, Instance
from maskrcnn_benchmark.data.formats.yolo_poses import refuse_poses
from maskrcnn_benchmark.data.formats.yolo_settings import (
    YAML_SUFFIXES,
    Settings,
    named_splits,
    read_settings,
    resolve,
    settings_files,
    settings_near,
    split_places,
)
from maskrcnn_benchmark.data.keypoint_lists import with_keypoint_lists
from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES, read_size
from maskrcnn_benchmark.data.outlines import Ring, bridged, clockwise, trace
from maskrcnn_benchmark.data.rle import polygon_lengths
from maskrcnn_benchmark.data.splits import split_in, split_named
from maskrcnn_benchmark.data.table import Accounts, AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.classes import Classes

_LABEL_LINE = re.compile(rb"\s*\d+(\.0*)?([ \t]+[-+.,\deE]+){4}")
_LABEL_SUFFIX = ".txt"
_ASKEW = 0.05
"""A rotated box may be askew by this share of its diagonal."""
_ASKEW_PIXELS = 2
"""A small one may be askew by this much, as it is if its corners were rounded to whole pixels."""
_MOSTLY = 0.9
"""This share of a table's polygons must be rectangles for them to be rotated boxes."""
_DECIMALS = 8
_MOST_SHARE = 2
"""A coordinate beyond this many image sizes is in pixels or percent."""


def read_yolo(source: Path, split: str | None = None) -> AnnotationTable:
    """Read a folder, a list of images, or a split of a YAML file or of a folder."""
    others = []
    if _is_settings(source):
        if split is None:
            raise InputError(f"{source} describes several splits. Name one, as in {source}#train.")
        settings = read_settings(source)
        places = split_places(source, split)
        parts = [
            _pairs_in_folder(place, is_given=True) if place.is_dir() else _pairs_in_list(place)
            for place in places
        ]
        pairs = functools.reduce(Pairs.joined, parts)
        others = list(map(str, places))
    else:
        settings = None
        if source.is_dir():
            pairs = _pairs_in_folder(source, is_given=False, split=split)
        else:
            pairs = _pairs_in_list(source)
    labels: dict[str, str | None] = dict.fromkeys(pairs.unlabelled)
    labels |= {image: label for label, image in pairs.images.items()}
    if not labels:
        raise InputError(
            f"{source} has no images for its labels. Put them in images/ beside labels/, or beside "
            "their labels."
        )
    near = functools.cache(lambda folder: settings or settings_near(Path(folder), pairs.top))
    root = os.path.commonpath({os.path.dirname(image) for image in labels})
    drawings = []
    used = {}
    for image, label in labels.items():
        size = read_size(image)
        shapes = []
        if label:
            nearest = near(os.path.dirname(label))
            used[os.path.dirname(label)] = nearest
            shapes = list(_shapes(Path(label), size, nearest, _distinct(nearest.classes)))
        file_name = image[len(os.path.join(root, "")) :]
        drawings.append(Drawing(file_name, width=size[0], height=size[1], shapes=shapes))
    every = list(used.values()) or [near(str(pairs.top))]
    if len({bool(nearest.classes) for nearest in every}) > 1:
        bare = next(folder for folder, nearest in used.items() if not nearest.classes)
        raise InputError(
            f"The labels in {bare} have no class names, but those in other folders do. Put the "
            "right classes.txt there."
        )
    if not any(_is_settings(Path(nearest.file)) for nearest in every):
        refuse_poses(list(labels.values()), drawings)
    _mark_rotated_boxes(drawings, is_stated=every[0].task == "obb")
    numbers = {shape.name for drawing in drawings for shape in drawing.shapes}
    names = [name for nearest in every for name in _distinct(nearest.classes).values()]
    table = tabulate(source, Path(root), drawings, names or sorted(numbers, key=int))
    table = _with_file_ids(table, [_distinct(nearest.classes) for nearest in every])
    if lists := every[0].kpt_names:
        by_name = {
            name: lists.get(str(n)) or lists.get(name) for n, name in every[0].classes.items()
        }
        first = next(iter(lists.values()))
        table = with_keypoint_lists(table, [by_name.get(n) or first for n in table.classes.names])
    others += {nearest.file for nearest in every if nearest.file}
    background = [image for image, label in labels.items() if not label]
    table = replace(table, accounts=Accounts(list(pairs.images), others, pairs.lone, background))
    if every[0].flip_idx and table.keypoints.shape[1]:
        return replace(table, keypoint_flips=tuple(every[0].flip_idx))
    return table


def _mark_rotated_boxes(drawings: Sequence[Drawing], is_stated: bool) -> None:
    """Mark the polygons as rotated boxes if they are OBB lines, or if `is_stated` says so.

    Those differ from polygons only in being rectangles, unless their image's edge cut them off.
    """
    polygons = [shape for drawing in drawings for shape in drawing.shapes if shape.is_outline]
    if {len(shape.points) for shape in polygons} != {4}:
        return
    a, b, c, d = np.array([shape.points for shape in polygons]).transpose(1, 0, 2)
    # A rectangle's diagonals have one middle and one length.
    first, second, apart = np.linalg.norm([c - a, d - b, a + c - b - d], axis=2)
    slack = np.maximum(_ASKEW * first, _ASKEW_PIXELS)
    is_rectangle = np.maximum(apart, np.abs(first - second)) <= slack
    if is_stated or is_rectangle.mean() >= _MOSTLY:
        for shape in polygons:
            shape.is_outline = False
            shape.is_rotated = True


def _with_file_ids(table: AnnotationTable, lists: Sequence[dict[int, str]]) -> AnnotationTable:
    """The table with each class's id set to its number in the label files.

    `lists` are the class names by number. Without any, a class's name is its number.
    """
    if any(lists):
        ids = Classes.union(
            Classes(tuple(map(normalized_name, n.values())), tuple(n)) for n in lists
        ).ids
    else:
        ids = tuple(map(int, table.classes.names))
    return replace(table, classes=replace(table.classes, ids=ids))


def _pairs_in_folder(folder: Path, is_given: bool, split: str | None = None) -> Pairs:
    """Pair a folder's images and labels. Only background images stay in `unlabelled`.

    Those are the ones among labelled images, or under the same `images/` as some. In a folder that
    a YAML file names (`is_given`), and that has no `images/`, they all are.
    """
    pairs = pair_files(folder, _LABEL_FILES).of_split(split)
    labelled = {Path(place) for place in map(os.path.dirname, pairs.images.values())}
    shared = {up for place in labelled for up in (place, *place.parents) if holds_images(up.name)}
    shared = {up for up in shared if up.is_relative_to(folder) or folder.is_relative_to(up)}
    is_whole = is_given and not any(up.is_relative_to(folder) and up != folder for up in shared)

    @functools.cache
    def is_background(name: str) -> bool:
        """Whether the images without labels in this folder count as background."""
        place = Path(name)
        if place in labelled or is_whole:
            return True
        above = [up for up in shared if place.is_relative_to(up)]
        inner = place.relative_to(folder).parts if place.is_relative_to(folder) else ()
        is_other_split = not is_given and any(split_named(n) in ("val", "test") for n in inner)
        return bool(above) and not is_other_split

    kept = [image for image in pairs.unlabelled if is_background(os.path.dirname(image))]
    masks = pair_masks(folder).files() if kept else set()
    kept = [image for image in kept if image not in masks]
    return replace(pairs, unlabelled=[image for image in kept if _is_decodable(image)])


def _is_decodable(image: str) -> bool:
    """Whether Pillow knows the image's suffix. It may not for a stray photo, such as a HEIC."""
    return os.path.splitext(image)[1].lower() in Image.registered_extensions()


def _pairs_in_list(file: Path) -> Pairs:
    """Pair the images that a text file lists with their labels. Its folder may hold others."""
    images = _listed_images(file)
    inside = os.path.join(file.parent, "")
    labels: dict[str, str] = {}
    scopes = {file.parent if i.startswith(inside) else Path(os.path.dirname(i)) for i in images}
    for pairs in (pair_files(scope, _LABEL_FILES) for scope in sorted(scopes)):
        labels |= dict(zip(real_paths(pairs.images.values()), pairs.images, strict=True))
        if pairs.ambiguous:
            raise InputError(next(iter(pairs.ambiguous.values())))
    found = dict(zip(real_paths(images), images, strict=True))
    paired = {labels[real]: image for real, image in found.items() if real in labels}
    return Pairs(file.parent, paired, unlabelled=[i for r, i in found.items() if r not in labels])


def _listed_images(file: Path) -> list[str]:
    """The paths in a list. Those of another machine are looked for as any format's images are."""
    lines = read_lines(file)
    paths = [resolve(line, file.parent) for line in lines]
    if all(paths):
        return list(map(str, paths))
    root, names = find_images(file, [line.replace("\\", "/") for line in lines], None)
    return [str(path or root / name) for path, name in zip(paths, names, strict=True)]


def _distinct(names: dict[int, str]) -> dict[int, str]:
    """Class names by number, in which a name that occurs twice gets its number appended."""
    counts = Counter(name.strip() for name in names.values())
    return {
        n: name if counts[name.strip()] == 1 else f"{name} (id {n})" for n, name in names.items()
    }


def _shapes(
    path: Path, size: tuple[int, int], settings: Settings, names: dict[int, str]
) -> Iterator[Shape]:
    """Yield a shape for each line of a label file, in the pixels of an image of `size` (W, H)."""
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            index, *values = map(float, line.split())
        except ValueError as error:
            if cause := why_not_read(path):
                raise InputError(f"{path} {cause}.") from error
            raise InputError(
                f"{place}: {error}. A line is a class's number and coordinates such as 0.25, "
                "with spaces between them."
            ) from error
        if not index.is_integer() or index < 0 or (names and int(index) not in names):
            raise InputError(
                f"{place}: there is no class {index:g}. Classes count from 0"
                + (f", and {len(names)} are named. Add its name, or correct it." if names else ".")
            )
        yield _shape(names.get(int(index), str(int(index))), values, size, settings, place)


def _shape(
    name: str, values: Sequence[float], size: tuple[int, int], settings: Settings, place: str
) -> Shape:
    """Convert the numbers after a line's class to a box, a pose or a polygon, in pixels.

    `place` names the line in errors.
    """
    width, height = size
    count, step = settings.kpt_shape or (0, 2)
    is_polygon = not count and len(values) >= 6 and len(values) % 2 == 0
    if not is_polygon and len(values) not in (4, 4 + count * step):
        others = f"keypoints {count * step} more" if count else "a polygon three or more x, y pairs"
        raise InputError(
            f"{place} has {len(values)} numbers after the class. A box takes 4, and {others}. "
            "Keypoints must match kpt_shape in data.yaml. If one number is a score, these are "
            "predictions: correct them first, and then the scores must be left out."
        )
    outline = values if is_polygon else values[:4]
    if wild := [value for value in outline if not abs(value) < _MOST_SHARE]:
        raise InputError(
            f"{place}: {wild[0]:g} is not a share of the image's size, from 0 to 1. Divide pixels "
            "by the width and height. Keypoints need kpt_shape in data.yaml."
        )
    if is_polygon:
        pairs = zip(values[::2], values[1::2], strict=True)
        return Shape(name, [(x * width, y * height) for x, y in pairs], is_outline=True)
    x, y, across, down = values[:4]
    box = corners(x - across / 2, y - down / 2, x + across / 2, y + down / 2)
    keypoints: list[float] = []
    for start in range(4, len(values), step):
        x, y, *flag = values[start : start + step]
        if flag:
            visibility = flag[0]
        elif min(x, y) >= 0 and max(x, y) > 0:
            visibility = 2
        else:
            visibility = 0
        keypoints += (x * width, y * height, visibility) if visibility else (0, 0, 0)
    return Shape(name, [(x * width, y * height) for x, y in box], keypoints=keypoints)


def write_yolo(destination: Destination) -> None:
    """Write Ultralytics' layout. All its lines are of one kind: poses, polygons or boxes."""
    items = [item for split_items in destination.splits.values() for item in split_items]
    objects = [instance for item in items for instance in item.instances if not instance.is_crowd]
    posed = next((instance for instance in objects if instance.keypoints[:, 2].any()), None)
    is_outlined = not posed and 2 * sum(instance.has_mask for instance in objects) >= max(
        len(objects), 1
    )
    settings: dict[str, object] = {}
    if posed:
        numbers = range(len(destination.classes))
        names = destination.keypoint_names
        settings["kpt_shape"] = [len(names), 3]
        settings["kpt_names"] = {n: _keypoint_list(destination, n + 1) for n in numbers}
        flips = next(i.table.keypoint_flips for i in items if i.table.keypoint_names == names)
        if flips:
            settings["flip_idx"] = list(flips)
    line = functools.partial(_line, is_posed=bool(posed), is_outlined=is_outlined)
    _write_layout(destination, line, settings)


def write_yolo_obb(destination: Destination) -> None:
    """Write Ultralytics' layout, with the four corners of a rotated box on each line."""
    _write_layout(destination, _rotated_line, {"task": "obb"})


def _write_layout(
    destination: Destination,
    line: Callable[[Instance, Destination], str],
    further_settings: dict[str, object],
) -> None:
    """Write the images, a `line` for each object that is no crowd, and `data.yaml`."""
    for split, items in destination.splits.items():
        for item in items:
            lines = []
            for instance in item.instances:
                if instance.is_crowd:
                    what = "crowds or difficult objects were left out, and are now background"
                    destination.lose(what)
                else:
                    lines.append(line(instance, destination))
            destination.write(f"labels/{split}/{item.stem}.txt", "".join(lines))
            destination.add_image(item, f"images/{split}")
    settings: dict[str, object] = {split: f"images/{split}" for split in destination.splits}
    if "train" in settings:  # Ultralytics requires both.
        settings.setdefault("val", settings["train"])
    settings["names"] = dict(enumerate(destination.classes.names))
    settings |= further_settings
    destination.write("data.yaml", yaml.safe_dump(settings, allow_unicode=True, sort_keys=False))


def _rotated_line(instance: Instance, destination: Destination) -> str:
    """One object's line of four corners, which are not clipped. Empty if it is left out.

    Ultralytics takes corners outside the image, as long as the upright box around them has its
    centre in the image, and is no larger than that.
    """
    shares = destination.as_rotated_box(instance) / instance.size
    if np.abs(shares).max() >= _MOST_SHARE:
        destination.lose("objects that reach an image's length beyond it were left out")
        return ""
    return _format_line(instance, shares.ravel().tolist())


def _format_line(instance: Instance, numbers: Sequence[float]) -> str:
    """A line of the object's class, followed by these numbers."""
    texts = (np.format_float_positional(number, _DECIMALS, trim="-") for number in numbers)
    return f"{instance.label - 1} {' '.join(texts)}\n"


def _line(instance: Instance, destination: Destination, is_posed: bool, is_outlined: bool) -> str:
    """One object's line in a label file: a box, a pose or a polygon. Empty if it is left out.

    Ultralytics passes over a whole image for one coordinate outside it, so all are clipped.
    """
    written = np.reshape(instance.corners, (2, 2))
    box = written.clip(0, instance.size)
    destination.lose_rotation(instance)
    if (box[1] <= box[0]).any():
        destination.lose("objects with no area inside their image were left out")
        return ""
    if np.abs(box - written).max() > 1:
        destination.lose("boxes were cut off at the edge of their image")
    if is_outlined:
        ring = _outline(instance, destination)
        if ring is None:
            destination.lose("boxes without a mask became rectangular masks")
            ring = np.array(corners(*box.ravel()))
        elif np.abs([ring.min(axis=0), ring.max(axis=0)] - box).max() > 1:
            destination.lose("boxes became the bounds of their masks")
        numbers = (ring / instance.size).ravel().tolist()
    else:
        if instance.has_mask:
            destination.lose("masks became boxes")
        numbers = (np.array([box.mean(axis=0), box[1] - box[0]]) / instance.size).ravel().tolist()
    if is_posed:
        numbers += _pose(instance, destination)
    return _format_line(instance, numbers)


def _outline(instance: Instance, destination: Destination) -> Ring | None:
    """An object's mask as one polygon inside the image, or None if it has no mask."""
    rings = [np.reshape(polygon, (-1, 2)) for polygon in instance.polygons]
    is_inside = all(np.abs(ring - ring.clip(0, instance.size)).max() <= 1 for ring in rings)
    if len(rings) > 1:  # In one polygon, the overlap of two parts would be a hole.
        rings = list(map(clockwise, rings))
        apart = sum(_pixel_count([polygon], instance.size) for polygon in instance.polygons)
        is_inside = is_inside and apart == _pixel_count(instance.polygons, instance.size)
    if instance.has_pixels or not is_inside:
        rings = trace(instance.window())
    if not rings:
        return None
    if len(rings) > 1:
        destination.lose("masks with several parts or holes became one polygon, joined by lines")
    outline = bridged(rings).clip(0, instance.size)
    destination.count_polygons(instance, [outline])
    return outline


def _pixel_count(polygons: Sequence[Sequence[float]], size: tuple[int, int]) -> int:
    """How many pixels the polygons cover together, in an image of `size` (width, height)."""
    return int(polygon_lengths(polygons, size)[1::2].sum())


def _keypoint_list(destination: Destination, label: int) -> list[str]:
    """A class's keypoint names, padded with blanks, since YOLO gives all classes as many."""
    names = destination.classes.keypoints_of(label) or destination.keypoint_names
    blanks = [""] * (len(destination.keypoint_names) - len(names))
    return list(names) + blanks


def _pose(instance: Instance, destination: Destination) -> list[float]:
    """An object's keypoints as x, y, visibility, ..., in shares of its image's size."""
    names = _keypoint_list(destination, instance.label)
    class_keypoints = instance.table.classes.keypoints_of(instance.label)
    points = np.zeros((len(names), 3))
    for name, (x, y, visibility) in zip(class_keypoints, instance.keypoints, strict=False):
        if (
            visibility
            and name in names
            and 0 <= x <= instance.size[0]
            and 0 <= y <= instance.size[1]
        ):
            points[names.index(name)] = x / instance.size[0], y / instance.size[1], visibility
        elif visibility:
            destination.lose("keypoints outside their image, or of another list, were left out")
    return points.ravel().tolist()


def _is_labels(path: Path) -> bool:
    """Whether a text file is empty, or starts with a line of YOLO's labels."""
    start = head(path)
    return not start.strip() or (bool(_LABEL_LINE.match(start)) and not dota.is_dota(path))


def _is_settings(path: Path) -> bool:
    """Whether a path has the suffix of a YAML file, and is not a folder."""
    return path.suffix.lower() in YAML_SUFFIXES and not path.is_dir()


def _is_image_list(path: Path) -> bool:
    """Whether a text file starts with an image's path, and is not one of VOC's lists."""
    first = head(path).strip().split(b"\n")[0].decode(errors="replace").strip().lower()
    return first.endswith(IMAGE_SUFFIXES) and path.parent.parent.name.lower() != "imagesets"


def _recognises(path: Path) -> bool:
    """Whether a file is a data set's YAML file, or a list of images."""
    if _is_settings(path):
        return path in settings_files(path.parent)
    return path.suffix.lower() == ".txt" and path.is_file() and _is_image_list(path)


def _why_skipped(path: Path) -> str:
    """Why a search skips this list of images, or this YAML file. Empty if it is to be read.

    A list is a split only if it is named for one, and if some of its images have labels. Roboflow
    puts a `data.yaml` beside DOTA's labels too.
    """
    if _is_settings(path) and _recognises(path):
        in_dota = pair_files(path.parent, dota.LABEL_FILES).images.keys()
        if in_dota and pair_files(path.parent, _LABEL_FILES).images.keys() <= in_dota:
            return "the labels beside it are DOTA's"
    if path.suffix.lower() != ".txt" or not _is_image_list(path):
        return ""
    if not split_in(path.stem):
        return "it lists images, but its name is no split's"
    with suppress(InputError):
        return "" if _pairs_in_list(path).images else "the images that it lists have no YOLO labels"
    return ""


_LABEL_FILES = LabelFiles(_LABEL_SUFFIX, _is_labels)
FORMAT = Format(
    "YOLO",
    read=read_yolo,
    recognises=_recognises,
    suffixes=(*YAML_SUFFIXES, ".txt"),
    label_files=_LABEL_FILES,
    splits=lambda file: named_splits(file) if _is_settings(file) else None,
    why_skipped=_why_skipped,
    writers={"yolo": write_yolo, "yolo-obb": write_yolo_obb},
)
