"""Find the images that show the same scene: near copies of one image, and frames of one video.

Images are compared by small grey thumbnails, and each with only a few others, so the cost is
linear. Shapes: I images, N pairs of images, S the side of a thumbnail.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from maskrcnn_benchmark.data.file_facts import file_facts
from maskrcnn_benchmark.data.formats.cache import once
from maskrcnn_benchmark.data.media.frames import FRAME_COMMENT
from maskrcnn_benchmark.data.media.images import open_reduced, read_leading_channels
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError

Scalar = TypeVar("Scalar", bound=np.generic)
Thumbnails = NDArray[np.uint8]  # [I, S, S]
Pairs = NDArray[np.int64]  # [N, 2] indices of images

COPY_SUFFIX = re.compile(r"\.rf\.[0-9a-f]{32}\.\w+$")
"""Roboflow's augmented copies of one image differ in this alone."""

_NUMBERED = re.compile(r"(.*?)(\d{1,18})(\D*)", re.DOTALL)
_VIDEO_IN_NAME = re.compile(r"[._-](mp4|m4v|mov|avi|mkv|webm|mpg|mpeg|wmv)[^/]{0,8}$", re.I)
"""Tools that cut a video into frames keep its suffix before the number, as in `clip_mp4-0012`."""
_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}-")
"""Label Studio puts such a random prefix before the name of each file that is uploaded."""

_SIDE = 32
_MOST_PIXELS = 100e6
_CHUNK = 4096
_FREQUENCIES = 12
"""Images are correlated by this many of their lowest spatial frequencies along each side."""
_HASH_TABLES = 12
_HASH_BITS = 20
_NEIGHBOURS = 2
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SAMPLED_PAIRS = 1000

# The distance of two images is one minus their correlation.
_COPY_DISTANCE = 0.1
_CUT_DISTANCE = 0.5
_CUT_FACTOR = 3
"""The frames at a cut are this far apart, and this many times as far as those before and after."""
_COPY_SHARE = 0.1
_FRAME_SHARE = 0.4
"""Copies and neighbouring frames are apart by at most this share of what is usual in the set."""
_LEAST_NEAR_FRAMES = 0.4
"""A series is a video if this share of its neighbours are that near."""
_UNIFORM = 0.9
"""A set is uniform if this share of all its pairs of thumbnails agree."""
_GREY_LEVELS = 6
_SHARE_OF_CONTRAST = 0.15
"""Two pixels of thumbnails agree if they differ by no more than the larger of these."""


def same_scene(tables: Sequence[AnnotationTable]) -> Pairs:
    """Find pairs of images that show the same scene. Indices run through all the tables.

    Not every such pair is listed, but the pairs connect all the images of a scene.
    """
    thumbnails = np.concatenate([_thumbnails(table) for table in tables])
    paths = [path for table in tables for path in table.image_paths(np.arange(len(table)))]
    return linked_images(thumbnails, paths)


def linked_images(thumbnails: Thumbnails, paths: Sequence[str]) -> Pairs:
    """Find the pairs of `same_scene` among images with these thumbnails and paths."""
    if len(paths) < 2:
        return np.zeros((0, 2), np.int64)
    spectra = np.concatenate([_spectra(chunk) for chunk in _chunks(thumbnails)])
    random = np.random.default_rng(0)
    first = random.integers(len(paths), size=_SAMPLED_PAIRS)
    second = (first + random.integers(1, len(paths), _SAMPLED_PAIRS)) % len(paths)
    sample = np.stack([first, second], axis=1)
    low, median = np.quantile(_distances(spectra, sample), [0.2, 0.5])
    # Where any two agree, as under a fixed camera, what tells them apart is too small to see here.
    is_uniform = _are_copies(thumbnails, spectra, sample, 0, True).mean() > _UNIFORM
    links = [
        pairs[_are_copies(thumbnails, spectra, pairs, _COPY_SHARE * low, not is_uniform)]
        for pairs in _candidate_pairs(spectra)
    ]
    return np.concatenate([*links, *_link_frames(spectra, paths, _FRAME_SHARE * median)])


def are_blank(table: AnnotationTable) -> NDArray[np.bool_]:
    """Whether each image is of one colour, [I]. Only those with flat thumbnails are read again."""
    found = np.ptp(_thumbnails(table), axis=(1, 2)) == 0
    found &= table.sizes.prod(axis=1, dtype=np.int64) <= _MOST_PIXELS
    for row in np.flatnonzero(found).tolist():
        with suppress(InputError):  # The checks report it.
            values = read_leading_channels(table.image_path(row), table.size(row))[:, :]
            found[row] = (values == values[0, 0]).all()
    return found


@once
def _thumbnails(table: AnnotationTable) -> Thumbnails:
    """The grey thumbnail of each image, from the cache on disk where it has one."""
    found = file_facts("thumbnails", table.root, table.file_names, lambda r: _thumbnail(table, r))
    return np.frombuffer(b"".join(found), np.uint8).reshape(-1, _SIDE, _SIDE)


def _thumbnail(table: AnnotationTable, row: int) -> bytes:
    """The bytes of one image's grey thumbnail, [S, S].

    A huge or unreadable image gets a blank one, which is like no other.
    """
    path = table.image_path(row)
    size = table.size(row)
    width, height = size
    if width * height > _MOST_PIXELS:
        return bytes(_SIDE**2)
    factor = next((factor for factor in (8, 4, 2) if min(size) >= 3 * _SIDE * factor), None)
    try:
        reduced = open_reduced(path, size, factor) if factor else None
        values = np.asarray(reduced.pixels if reduced else read_leading_channels(path, size)[:, :])
    except InputError:  # The checks report it.
        return bytes(_SIDE**2)
    is_deep = values.dtype != np.uint8
    if is_deep:
        values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    small = cv2.resize(values, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    grey = small @ _LUMA if small.ndim == 3 else small
    if is_deep:
        grey = 255 * (grey - grey.min()) / (np.ptp(grey) or 1)
    return grey.round().astype(np.uint8).tobytes()


def _chunks(array: NDArray[Scalar]) -> Iterator[NDArray[Scalar]]:
    """Cut an array along its first axis into pieces that are small enough to work on at once."""
    return (array[start : start + _CHUNK] for start in range(0, len(array), _CHUNK))


def _spectra(thumbnails: Thumbnails) -> NDArray[np.float32]:
    """Each thumbnail's lowest cosine frequencies, as [I, F, F] of unit length, or zeros if blank.

    Each coefficient is weighted by its frequency. Otherwise lighting and vignetting, which distinct
    images share, would outweigh what they show.
    """
    frequencies = np.arange(_FREQUENCIES, dtype=np.float32)
    places = (np.arange(_SIDE, dtype=np.float32) + 0.5) / _SIDE
    cosines = np.cos(np.pi * np.outer(frequencies, places))
    pixels = thumbnails - thumbnails.mean(axis=(1, 2), keepdims=True, dtype=np.float32)
    spectra = cosines @ pixels @ cosines.T * np.hypot(frequencies[:, None], frequencies)
    lengths = np.linalg.norm(spectra, axis=(1, 2), keepdims=True)
    return spectra / np.maximum(lengths, 1)


def _distances(spectra: NDArray[np.float32], pairs: Pairs) -> NDArray[np.float32]:
    """One minus the correlation of each pair's spectra, [N]."""
    return np.concatenate([1 - spectra[part].prod(1).sum((1, 2)) for part in _chunks(pairs)])


def _candidate_pairs(spectra: NDArray[np.float32]) -> Iterator[Pairs]:
    """Yield chunks of pairs that may be copies, by locality-sensitive hashing with hyperplanes.

    The hashes ignore mirrors, which change only signs, and quarter turns, which also transpose.
    """
    magnitudes = np.abs(spectra)
    features = (magnitudes + magnitudes.transpose(0, 2, 1)).reshape(len(spectra), -1)
    features -= features.mean(axis=0)
    random = np.random.default_rng(0)
    found = []
    for _ in range(_HASH_TABLES):
        sides = features @ random.standard_normal((features.shape[1], _HASH_BITS + 1), np.float32)
        hashes = (sides[:, 1:] > 0) @ (1 << np.arange(_HASH_BITS))
        order = np.lexsort((sides[:, 0], hashes))
        for step in range(1, _NEIGHBOURS + 1):
            first, second = order[:-step], order[step:]
            found.append(np.minimum(first, second) * len(spectra) + np.maximum(first, second))
    return _chunks(np.stack(np.divmod(np.unique(np.concatenate(found)), len(spectra)), axis=1))


def _are_copies(
    thumbnails: Thumbnails,
    spectra: NDArray[np.float32],
    pairs: Pairs,
    limit: float,
    by_pixels: bool,
) -> NDArray[np.bool_]:
    """Whether one image of each pair is the other, up to mirrors, turns, brightness and contrast.

    Distinct images with one background correlate well too. So a pair's distance must be below the
    `limit`, or with `by_pixels`, every pixel of its thumbnails must agree.
    """
    first, second = spectra[pairs[:, 0]], spectra[pairs[:, 1]]
    signs = {1: np.ones(_FREQUENCIES, np.float32)}
    signs[-1] = np.resize(np.array([1, -1], np.float32), _FREQUENCIES)
    are_copies = np.zeros(len(pairs), bool)
    for axes in (0, 1, 2), (0, 2, 1):
        products = first * second.transpose(axes)
        for down, across in (1, 1), (1, -1), (-1, 1), (-1, -1):
            distances = 1 - products @ signs[across] @ signs[down]
            are_copies |= distances < limit
            alike = np.flatnonzero(by_pixels & (distances < _COPY_DISTANCE))
            turned = thumbnails[pairs[alike, 1]].transpose(axes)[:, ::down, ::across]
            are_copies[alike] |= _agree_everywhere(thumbnails[pairs[alike, 0]], turned)
    return are_copies


def _agree_everywhere(first: Thumbnails, second: Thumbnails) -> NDArray[np.bool_]:
    """Whether the thumbnails of each pair agree in all pixels, up to brightness and contrast."""
    pixels = np.stack([first, second]).reshape(2, len(first), _SIDE**2).astype(np.float32)
    pixels -= pixels.mean(axis=2, keepdims=True)
    contrasts = pixels.std(axis=2)
    pixels /= contrasts[..., None]
    allowed = np.maximum(_GREY_LEVELS / contrasts.max(axis=0), _SHARE_OF_CONTRAST)
    return np.abs(pixels[0] - pixels[1]).max(axis=1) <= allowed


def _link_frames(
    spectra: NDArray[np.float32], paths: Sequence[str], limit: float
) -> Iterator[Pairs]:
    """Link the neighbours in each series of numbered files, if they are frames of one video.

    Cameras number their photos too, so unless the files say that they are frames, they must be
    less than the `limit` apart.
    """
    videos: dict[str, list[int]] = defaultdict(list)
    for name, series in _numbered_series(paths):
        if _VIDEO_IN_NAME.search(name) or _is_saved_frame(paths[series[0]]):
            videos[name] += series  # Its frames may lie in several folders.
        elif len(series) > 1:
            pairs = _neighbours(series)
            distances = _distances(spectra, pairs)
            if np.mean(distances < limit) < _LEAST_NEAR_FRAMES:
                yield pairs[distances < limit]
            elif 2 * len(series) > len(paths):  # It may hold several videos, one after another.
                yield pairs[~_are_cuts(distances)]
            else:
                yield pairs
    yield from map(_neighbours, videos.values())


def _are_cuts(distances: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Whether a new scene begins within each pair of neighbouring frames, [N].

    A cut is one leap between calm frames. Several leaps in a row are something that moves fast.
    """
    padded = np.pad(distances, 1, constant_values=np.inf)
    beside = np.maximum(padded[:-2], padded[2:])
    return distances >= np.maximum(_CUT_DISTANCE, _CUT_FACTOR * beside)


def _neighbours(series: Sequence[int]) -> Pairs:
    """Pair each image of a series with the next one."""
    return np.array(list(pairwise(series)), np.int64).reshape(-1, 2)


def _numbered_series(paths: Sequence[str]) -> Iterator[tuple[str, list[int]]]:
    """Yield each series of files in a folder whose names differ only in their last number.

    A series is the part of the names before that number, and the files' indices in the numbers'
    order. Of Roboflow's copies of one image it has one.
    """
    found: dict[tuple[str, str, str], dict[int, int]] = defaultdict(dict)
    prefixes = Counter(_upload_prefix(path) for path in paths)
    for index, path in enumerate(paths):
        folder, name = os.path.split(path)
        prefix = _upload_prefix(path)
        if prefixes[prefix] == 1:  # A prefix that recurs is a video's name.
            name = name.removeprefix(prefix)
        stem = os.path.splitext(COPY_SUFFIX.sub(".jpg", name))[0]
        if match := _NUMBERED.fullmatch(stem):
            before, number, after = match.groups()
            found[before, after, folder][int(number)] = index
    for (before, _, _), numbered in found.items():
        yield before, [numbered[number] for number in sorted(numbered)]


def _upload_prefix(path: str) -> str:
    """The random prefix that Label Studio may have put before a file's name, or ""."""
    match = _UPLOAD_PREFIX.match(os.path.basename(path))
    return match[0] if match else ""


def _is_saved_frame(path: str) -> bool:
    """Whether this package saved the file as a frame of a video or a page of a stack."""
    if re.search(r"_page_\d{6,}\.(png|tif)$", path):
        return True
    if not re.search(r"_\d{6,}\.jpg$", path):
        return False
    try:
        with Image.open(path, formats=["JPEG"]) as image:
            return image.info.get("comment") == FRAME_COMMENT
    except (OSError, Image.DecompressionBombError):  # The checks report it.
        return False
