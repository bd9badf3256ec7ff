"""What a YOLO data set says of itself: its `data.yaml`, or a bare list of class names."""

import itertools
import os
import re
from pathlib import Path
from typing import Annotated

import msgspec
import yaml

from maskrcnn_benchmark.data.checks.limits import MAX_KEYPOINTS
from maskrcnn_benchmark.data.formats.cache import once
from maskrcnn_benchmark.data.formats.parsing import children, files_in, head, read_text
from maskrcnn_benchmark.data.splits import SPLITS, split_in, split_named
from maskrcnn_benchmark.errors import InputError

YAML_SUFFIXES = (".yaml", ".yml")

_NAMES_KEY = re.compile(rb"""(^|[{,\r])\s*["']?(names|nc)["']?\s*:""", re.MULTILINE)
_NAME_LISTS = re.compile(r"classes\.txt|.*\.names|_darknet\.labels", re.IGNORECASE)
_INNER_FOLDER = re.compile(r"images|labels|obj(_.*)?", re.IGNORECASE)
_OF_ROBOFLOW = ("../train/images", "../valid/images", "../test/images")
_NO_VALUE = ("", "~", "null", "Null", "NULL")
_Index = Annotated[int, msgspec.Meta(ge=0)]


class Settings(msgspec.Struct):
    """The keys of a `data.yaml`. `splits` gathers its paths for `train`, `val` and `test`."""

    names: dict[_Index, str] | list[str] = []
    kpt_shape: tuple[Annotated[int, msgspec.Meta(ge=1, le=MAX_KEYPOINTS)], int] | None = None
    kpt_names: dict[str, list[str]] = {}
    flip_idx: list[_Index] = []
    task: object = ""
    """What the labels are for. "obb" says that lines of four corners are rotated boxes."""
    path: str = ""
    splits: dict[str, str | list[str]] = {}
    file: str = ""
    """Where these were read from."""

    @property
    def classes(self) -> dict[int, str]:
        """The class names by number. A blank name is left out, but keeps its number."""
        pairs = self.names.items() if isinstance(self.names, dict) else enumerate(self.names)
        return {index: name for index, name in sorted(pairs) if name.strip()}


@once
def settings_files(folder: Path) -> list[Path]:
    """A folder's `data.yaml`, or else its YAML files that have the key `names` or `nc`."""
    found = [path for path in files_in(folder, *YAML_SUFFIXES) if _NAMES_KEY.search(head(path))]
    usual = [path for path in files_in(folder, *YAML_SUFFIXES) if path.stem.lower() == "data"]
    return usual or found


def is_name_list(path: Path) -> bool:
    """Whether a file is named like a list of classes, such as `classes.txt` or `obj.names`."""
    return bool(_NAME_LISTS.fullmatch(path.name))


@once
def read_settings(path: Path) -> Settings:
    """Parse and validate a `data.yaml`."""
    try:
        # This loader leaves every scalar as text, so a class may be called "no" or "007".
        content = yaml.load(read_text(path), yaml.BaseLoader)
        if isinstance(content, dict):
            content = {key: value for key, value in content.items() if value not in _NO_VALUE}
            splits = {split_named(key): value for key, value in reversed(content.items())}
            content["file"] = str(path)
            content["splits"] = {split: value for split, value in splits.items() if split and value}
        settings = msgspec.convert(content, Settings, strict=False)
    except (yaml.YAMLError, msgspec.ValidationError, RecursionError) as error:
        fault = " ".join(str(error).split())
        raise InputError(f"{path} is not a YOLO data.yaml: {fault}. Correct it.") from error
    count, numbers = settings.kpt_shape or (0, 2)
    if numbers not in (2, 3):
        raise InputError(f"{path}: kpt_shape must be [keypoints, 2] or [keypoints, 3].")
    if count and settings.flip_idx and sorted(settings.flip_idx) != [*range(count)]:
        raise InputError(f"{path}: flip_idx must hold each number from 0 to {count - 1} once.")
    return settings


def settings_near(labels: Path, top: Path) -> Settings:
    """Read the nearest `data.yaml` or list of classes, from the folder `labels` up to `top`.

    The settings are empty if there is none.

    Where `top` is only a split's folder, the data set goes on above it.
    """
    for _ in range(2):
        if split_in(top.name) or _INNER_FOLDER.fullmatch(top.name):
            top = top.parent
    above = [folder for folder in (labels, *labels.parents) if folder.is_relative_to(top)]
    folders = above or [labels, top]
    places = [place for folder in folders for place in (folder, folder / "labels")]
    for place in places:
        if files := settings_files(place):
            return read_settings(files[0])
        if lists := [path for path in children(place) if is_name_list(path)]:
            return Settings(read_text(lists[0]).splitlines(), file=str(lists[0]))
        file = place / "labels.txt"
        if file.is_file() and b"_background_" not in head(file):
            return Settings(read_text(file).splitlines(), file=str(file))
    return Settings()


def named_splits(path: Path) -> list[str]:
    """The splits of a YAML file, without one that repeats `train`.

    Roboflow's exports name a validation and a test folder whether they have them or not.
    """
    settings = read_settings(path)
    splits = settings.splits
    is_roboflows = splits.get("train") == "../train/images"

    def is_left_out(split: str) -> bool:
        """Whether a split repeats `train`, or is one that Roboflow names but did not export."""
        places = [_resolve_split_path(name, path) for name in _as_list(splits[split])]
        if is_roboflows and splits[split] in _OF_ROBOFLOW[1:] and not any(places):
            return True
        trained = [_resolve_split_path(name, path) for name in _as_list(splits.get("train", []))]
        return split != "train" and places == trained and all(places)

    return [split for split in SPLITS if split in splits and not is_left_out(split)]


def split_places(path: Path, split: str) -> list[Path]:
    """The folders and image lists of one split in a YAML file."""
    settings = read_settings(path)
    places = []
    if not settings.splits.get(split):
        raise InputError(f"{path} names no {split} data. Add it there.")
    for name in _as_list(settings.splits[split]):
        place = _resolve_split_path(name, path)
        if place is None:
            raise InputError(
                f"{path}: {split} is {name}, which does not exist. Write it relative to that file."
            )
        places.append(place)
    return places


def _resolve_split_path(name: str, file: Path) -> Path | None:
    """The existing folder or list that the path `name` in a YAML `file` stands for, or None.

    A path of another machine may not end up at a place that another of its paths stands for.
    """
    settings = read_settings(file)
    here = file.parent
    if name in _OF_ROBOFLOW and not settings.path and (here / "train/images").is_dir():
        inside = Path(os.path.abspath(here / name.removeprefix("../")))
        return inside if inside.is_dir() else None  # What lies above is another data set's.
    place = resolve(name, here, settings.path)
    if os.path.exists(here / settings.path / name) or os.path.exists(here / name):
        return place
    named = set(map(split_named, Path(name).parts[-2:])) - {None}
    if place and named and named.isdisjoint(map(split_named, place.parts[-2:])):
        return None  # `images` is not `train/images`.
    others = {Path(other) for names in settings.splits.values() for other in _as_list(names)}
    taken = (resolve(str(other), here, settings.path) for other in others - {Path(name)})
    return None if place in taken else place


def _as_list(written: str | list[str]) -> list[str]:
    """A split's path or paths, as a list."""
    return [written] if isinstance(written, str) else written


def resolve(name: str, here: Path, base: str = "") -> Path | None:
    """The path as written if it exists, or else its longest tail that lies under `here`.

    Exports keep the folders of the machine that made them, and Roboflow's start with `../`.
    """
    written = Path(base.replace("\\", "/"), name.strip().replace("\\", "/"))
    parts = [part for part in written.parts if part not in ("..", written.anchor)]
    options = itertools.chain([written], (Path(*parts[start:]) for start in range(len(parts))))
    found = next((here / option for option in options if os.path.exists(here / option)), None)
    return None if found is None else Path(os.path.abspath(found))
