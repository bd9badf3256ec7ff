"""What a YOLO data set says of itself: its `data.yaml`, or a bare list of class names."""

import os
import re
from pathlib import Path
from typing import Annotated

import msgspec
import yaml

from maskrcnn_benchmark.data.checks.limits import MAX_KEYPOINTS
from maskrcnn_benchmark.data.formats.parsing import children, files_in, head, read_text
from maskrcnn_benchmark.data.splits import split_in, split_named
from maskrcnn_benchmark.errors import InputError

YAML_SUFFIXES = (".yaml", ".yml")

_NAMES_KEY = re.compile(rb"""(^|[{,\r])\s*["']?(names|nc)["']?\s*:""", re.MULTILINE)
_NAME_LISTS = re.compile(r"classes\.txt|.*\.names|_darknet\.labels", re.IGNORECASE)
_INNER_FOLDER = re.compile(r"images|obj_.*", re.IGNORECASE)
_Index = Annotated[int, msgspec.Meta(ge=0)]


class Settings(msgspec.Struct):
    names: dict[_Index, str] | list[str] = []
    kpt_shape: tuple[Annotated[int, msgspec.Meta(ge=1, le=MAX_KEYPOINTS)], int] | None = None
    kpt_names: dict[str, list[str]] = {}
    flip_idx: list[_Index] = []
    path: str = ""
    splits: dict[str, str | list[str]] = {}

    @property
    def classes(self) -> dict[int, str]:
        """Blank lines in a list of names keep their number."""
        pairs = self.names.items() if isinstance(self.names, dict) else enumerate(self.names)
        return {index: name for index, name in sorted(pairs) if name.strip()}


def settings_files(folder: Path) -> list[Path]:
    found = [path for path in files_in(folder, *YAML_SUFFIXES) if _NAMES_KEY.search(head(path))]
    usual = [path for path in files_in(folder, *YAML_SUFFIXES) if path.stem.lower() == "data"]
    return usual or found


def is_name_list(path: Path) -> bool:
    return bool(_NAME_LISTS.fullmatch(path.name))


def read_settings(path: Path) -> Settings:
    try:
        # This loader leaves every scalar as text, so a class may be called "no" or "007".
        content = yaml.load(read_text(path), yaml.BaseLoader)
        if isinstance(content, dict):
            splits = {split_named(key): value for key, value in content.items()}
            content = {key: value for key, value in content.items() if value not in ("", "null")}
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


def settings_near(folder: Path, labels: Path) -> Settings:
    """The settings in the folder, its labels' folder or the top of its data set, if any."""
    places = [folder, labels, folder / "labels"]
    for inner in (folder, folder.parent):
        if not (split_in(inner.name) or _INNER_FOLDER.fullmatch(inner.name)):
            break
        places += [inner.parent, inner.parent / "labels"]
    for place in places:
        if files := settings_files(place):
            return read_settings(files[0])
        if lists := [path for path in children(place) if is_name_list(path)]:
            return Settings(read_text(lists[0]).splitlines())
    return Settings()


def split_places(path: Path) -> dict[str, list[Path]]:
    """The folders and image lists of each split in a YAML file.

    Exports name "val" and "test" whether they have them or not, so an absent one is left out.
    """
    settings, places = read_settings(path), {}
    for split, written in settings.splits.items():
        names = [written] if isinstance(written, str) else written
        found = [resolve(name, path.parent, settings.path) for name in names]
        if all(found):
            places[split] = [place for place in found if place]
        elif split == "train" or any(found):
            raise InputError(
                f"{path}: {split} is {names[found.index(None)]}, which does not exist. "
                "Write it relative to that file."
            )
    return places


def resolve(name: str, here: Path, base: str = "") -> Path | None:
    """The longest tail of a path that lies under `here`, or else the path as written.

    Exports keep the folders of the machine that made them, and Roboflow's start with `../`.
    """
    written = Path(base.replace("\\", "/"), name.strip().replace("\\", "/"))
    parts = [part for part in written.parts if part not in ("..", written.anchor)]
    tails = [Path(*parts[start:]) for start in range(len(parts))]
    # A tail of one part, such as "images", says too little to overrule a path that exists.
    options = [*tails[:-1], written, *tails[-1:]]
    found = next((here / option for option in options if os.path.exists(here / option)), None)
    return found and Path(os.path.abspath(found))
