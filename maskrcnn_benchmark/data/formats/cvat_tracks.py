"""Turn the tracks of "CVAT for video" into the image elements of "CVAT for images"."""

import re
from bisect import bisect_left, bisect_right
from itertools import pairwise
from pathlib import Path
from xml.etree.ElementTree import Element

from maskrcnn_benchmark.data.formats.image_places import usual_folders
from maskrcnn_benchmark.data.formats.parsing import files_in
from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES
from maskrcnn_benchmark.errors import InputError

GAP = "gap"
"""The attribute of a frame that some track passes through without a shape."""

_FRAME = re.compile(r"frame_(\d+)", re.IGNORECASE)


def frames_of(source: Path, document: Element) -> list[Element]:
    """An image element for each frame that was saved with the tracks, or that has a shape."""
    if any(mode.text == "annotation" for mode in document.findall("meta//mode")):
        raise InputError(
            f'{source} numbers its images, and does not name them. Export it as "CVAT for images".'
        )
    subsets: dict[str, list[Element]] = {}
    for track in document.findall("track"):
        subsets.setdefault(track.get("subset", ""), []).append(track)
    try:
        return [
            frame
            for subset, tracks in subsets.items()
            for frame in _frames(source, document, subset, tracks)
        ]
    except (KeyError, ValueError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{source}: a track is malformed ({fault}). Correct it, or export it again."
        ) from error


def _frames(source: Path, document: Element, subset: str, tracks: list[Element]) -> list[Element]:
    """The `<image>` elements of one subset's frames, with the shapes that its tracks show there.

    A saved frame that a track passes through without a shape gets the attribute `GAP`.
    """
    names = _saved_frames(source, document, subset)
    sizes = {
        (size.findtext("width", ""), size.findtext("height", ""))
        for size in document.findall("meta//original_size")
    }
    width, height = sizes.pop() if len(sizes) == 1 else ("", "")

    def image(name: str) -> Element:
        """An empty `<image>` element for the frame with this file name."""
        return Element("image", name=name, subset=subset, width=width, height=height)

    frames = {number: image(name) for number, name in names.items()}
    saved = sorted(names)
    for track in tracks:
        shapes = {int(shape.attrib["frame"]): shape for shape in track if shape.tag != "attribute"}
        shown = {number for number, shape in shapes.items() if not _is_outside(shape)}
        for number in shown:
            shapes[number].set("label", track.attrib["label"])
            shapes[number].set("group_id", track.get("group_id", "0"))
            shapes[number].set("source", track.get("source", ""))
            frames.setdefault(number, image(f"frame_{number:06d}")).append(shapes[number])
        for number, following in pairwise(sorted(shapes)):
            if number in shown:
                for between in saved[bisect_right(saved, number) : bisect_left(saved, following)]:
                    frames[between].set(GAP, "1")
    return list(frames.values())


def _is_outside(shape: Element) -> bool:
    """Whether a track's shape is marked as out of view. A skeleton is when all its points are."""
    parts = shape.findall("points") if shape.tag == "skeleton" else [shape]
    return shape.get("outside") == "1" or all(part.get("outside") == "1" for part in parts)


def _saved_frames(source: Path, document: Element, subset: str) -> dict[int, str]:
    """The file name of each saved frame by its number, within the labelled part of the video."""
    for folder in usual_folders(source):
        names = {}
        for file in files_in(folder / subset, *IMAGE_SUFFIXES):
            if match := _FRAME.fullmatch(file.stem):
                names[int(match[1])] = file.name
        if names:
            break
    else:
        raise InputError(
            f"{source} holds video tracks, but no frames such as "
            f"{Path('images', subset, 'frame_000000.PNG')} lie beside it. "
            'Export it with "Save images".'
        )
    start, stop = (document.findtext(f"meta/*/{end}_frame") for end in ("start", "stop"))
    if not start or not stop:
        return names
    if (min(names), max(names)) == (int(start) + 1, int(stop) + 1):
        raise InputError(
            f"{source} counts frames from {start}, but the files in {folder} count from "
            f'{min(names)}. Export it with "Save images".'
        )
    step = re.search(r"step=([1-9]\d*)", document.findtext("meta/*/frame_filter") or "")
    labelled = range(int(start), int(stop) + 1, int(step[1]) if step else 1)
    return {number: name for number, name in names.items() if number in labelled}
