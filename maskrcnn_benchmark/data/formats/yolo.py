"""Read YOLO's labels: a text file for each image, with coordinates as shares of its size."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from maskrcnn_benchmark.data.formats.drawings import Drawing, Shape, corners, tabulate
from maskrcnn_benchmark.data.formats.format import Format
from maskrcnn_benchmark.data.formats.parsing import (
    children,
    files_in,
    files_under,
    folders_in,
    head,
    nearest,
    read_lines,
    read_text,
)
from maskrcnn_benchmark.data.formats.yolo_settings import (
    YAML_SUFFIXES,
    Settings,
    is_name_list,
    read_settings,
    resolve,
    settings_files,
    settings_near,
    split_places,
)
from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES, read_size
from maskrcnn_benchmark.data.splits import split_in, split_named
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError

_LABEL_LINE = re.compile(rb"\s*\d+(\.0*)?([ \t]+[-+.,\deE]+){4}")
_MOST_SHARE = 2
"""A coordinate beyond this many image sizes is in pixels or percent."""


def _is_folder(folder: Path) -> bool:
    """Whether it has labels in `labels/`, beside its images, or in its twin under `labels/`."""
    images = _image_folder(folder)
    labels = _label_folder(images)
    if labels != images:
        return any(not is_name_list(path) for path in files_under(labels, (".txt",)))
    stems = {path.stem for path in files_in(images, *IMAGE_SUFFIXES)}
    return any(path.stem in stems or _is_labels(path) for path in files_in(labels, ".txt"))


def _is_image_list(path: Path) -> bool:
    first = head(path).strip().split(b"\n")[0].decode(errors="replace")
    return path.parent.name != "Main" and first.strip().lower().endswith(IMAGE_SUFFIXES)


def read_yolo(source: Path, split: str | None = None) -> AnnotationTable:
    """Read a folder, a list of images or a YAML file's split. An unlabelled image is empty."""
    if split is None:
        if source.suffix.lower() in YAML_SUFFIXES and not source.is_dir():
            raise InputError(f"{source} describes several splits. Name one, as in {source}#train.")
        folder = source if source.is_dir() else source.parent
        places, settings = [source], settings_near(folder, _label_folder(_image_folder(folder)))
    else:
        splits, settings = split_places(source), read_settings(source)
        if split not in splits:
            raise InputError(f"{source} names no {split} data that exists. Correct its path there.")
        places = splits[split]
    images = [image for place in places for image in _images(place)]
    root = Path(os.path.commonpath([image.parent for image in images]))
    folders = {image.parent for image in images}
    label_folders = {folder: _label_folder(folder) for folder in folders}
    unclaimed = {
        (path.parent, path.stem): path
        for folder in sorted(set(label_folders.values()))
        for path in files_in(folder, ".txt")
    }
    labels = [unclaimed.get((label_folders[image.parent], image.stem)) for image in images]
    names = _distinct(settings.classes)
    drawings = []
    for image, path in zip(images, labels, strict=True):
        size = read_size(image)
        shapes = list(_shapes(path, size, settings, names)) if path else []
        drawings.append(Drawing(image.relative_to(root).as_posix(), *size, shapes))
    # A list of images may well leave out some of a folder's.
    spare = set(unclaimed.values()) - set(labels) if all(map(Path.is_dir, places)) else set()
    repairs = [
        f"labels without an image, dropped: {p}" for p in sorted(spare) if p and _is_labels(p)
    ]
    numbers = {shape.name for drawing in drawings for shape in drawing.shapes}
    classes = list(names.values()) or sorted(numbers, key=int)
    keypoint_names = next(iter(settings.kpt_names.values()), [])
    table = tabulate(source, root, drawings, classes, keypoint_names, repairs)
    if settings.flip_idx and table.keypoints.shape[1]:
        return dataclasses.replace(table, keypoint_flips=tuple(settings.flip_idx))
    return table


def _is_labels(path: Path) -> bool:
    return bool(_LABEL_LINE.match(head(path)))


def _image_folder(folder: Path) -> Path:
    return next((p for p in children(folder) if p.name.lower() == "images" and p.is_dir()), folder)


def _label_folder(images: Path) -> Path:
    """The same path with `labels` for its last `images`, or `labels/` inside, or the folder."""
    parts = images.parts
    twins = [
        Path(*parts[:n], name, *parts[n + 1 :])
        for n in reversed(range(len(parts)))
        if parts[n].lower() == "images"
        for name in ("labels", "Labels")
    ]
    return next((path for path in (*twins[:2], images / "labels") if path.is_dir()), images)


def _images(place: Path) -> list[Path]:
    if place.is_dir():
        images = list(files_under(_image_folder(place), IMAGE_SUFFIXES))
    else:
        images = [resolve(line, place.parent) or place.parent / line for line in read_lines(place)]
    if not images:
        raise InputError(
            f"{place} has no images. Put them in images/ beside labels/, or beside their labels."
        )
    return images


def _distinct(names: dict[int, str]) -> dict[int, str]:
    counts = Counter(name.strip() for name in names.values())
    return {
        n: name if counts[name.strip()] == 1 else f"{name} (id {n})" for n, name in names.items()
    }


def _shapes(
    path: Path, size: tuple[int, int], settings: Settings, names: dict[int, str]
) -> Iterator[Shape]:
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            index, *values = map(float, line.split())
        except ValueError as error:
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
    width, height = size
    count, step = settings.kpt_shape or (0, 2)
    is_polygon = not count and len(values) >= 6 and len(values) % 2 == 0
    if not is_polygon and len(values) not in (4, 4 + count * step):
        others = f"keypoints {count * step} more" if count else "a polygon three or more x, y pairs"
        raise InputError(
            f"{place} has {len(values)} numbers after the class. A box takes 4, and {others}. "
            "Keypoints must match kpt_shape in data.yaml, and scores must be left out."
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
        visibility = flag[0] if flag else 2 * (min(x, y) >= 0 and max(x, y) > 0)
        keypoints += (x * width, y * height, visibility) if visibility else (0, 0, 0)
    return Shape(name, [(x * width, y * height) for x, y in box], keypoints=keypoints)


def _recognises(path: Path) -> bool:
    if path.is_dir():
        return _is_folder(path)
    return path.suffix.lower() == ".txt" and _is_image_list(path)


def _splits(file: Path) -> list[str]:
    places = split_places(file)
    return [split for split in places if split == "train" or places[split] != places.get("train")]


def _sources_in(folder: Path) -> list[Path]:
    inner = folders_in(folder / "images") + folders_in(folder)
    splits = [child for child in inner if split_in(child.name) and _is_folder(child)]
    if splits or not _is_folder(folder):
        return splits
    lists = [file for file in files_in(folder, ".txt") if split_named(file.stem)]
    return lists if any(map(_is_image_list, lists)) else [folder]


FORMAT = Format(
    "YOLO",
    recognises=_recognises,
    read=read_yolo,
    suffixes=(".txt", *YAML_SUFFIXES),
    find_files=lambda top: nearest(top, settings_files),
    find_folders=lambda top: nearest(top, _sources_in),
    splits=dict.fromkeys(YAML_SUFFIXES, _splits),
)
