"""Find the pictures of a TIFF, through tifffile.

A TIFF is a chain of directories, each with a plane of samples. A directory may be a picture, one
channel of a picture, a volume, or a smaller copy. Metadata such as ImageJ's or OME's says which.
"""

import functools
import math
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np

from maskrcnn_benchmark.data.checks import limits
from maskrcnn_benchmark.data.media.faults import FileName, check_count, check_size, naming_faults
from maskrcnn_benchmark.data.media.page import Page
from maskrcnn_benchmark.data.media.tiff_page import TiffPage
from maskrcnn_benchmark.data.media.tiff_planes import FileVersion, Plane, RowPlanes
from maskrcnn_benchmark.errors import InputError

if TYPE_CHECKING:
    import tifffile

SUFFIXES = (".tif", ".tiff", ".btf", ".tf8", ".svs", ".qptiff", ".lsm", ".stk")
"""The suffixes of TIFF, of BigTIFF, and of the microscopes and slide scanners that write one."""
SIGNATURES = (b"II", b"MM")

_SLIDE_EXTRAS = ("Thumbnail", "Label", "Macro", "Map")
"""tifffile's names for the overviews that a scanner stores beside a slide."""
_SCANNERS = ("svs", "qpi", "ndpi", "bif", "philips", "avs")
_FEW_BANDS = 16
_MANY_BANDS = 64
_HEADER_BYTES = 2**12
_OME_PIXELS = re.compile(r"<(?:\w+:)?Pixels\b[^>]*>")
_OME_SIZE = re.compile(r"""\bSize[CTZ]\s*=\s*["']\s*(\d+)""")
_OME_PLACE = re.compile(r"""\b(?:PlaneCount|NumPlanes|IFD)\s*=\s*["']\s*(\d+)""")


class _Stack(NamedTuple):
    """Pictures that share a header."""

    header: "tifffile.TiffPage"
    plane: Callable[[int], Plane | RowPlanes]
    """Makes the plane with a given number."""
    pictures: Sequence[Sequence[int]]
    """The numbers of the planes that are each picture's channels."""


class TiffPages:
    """The pages of a TIFF: every picture at its full size, in the order of the file."""

    def __init__(self, stream: IO[bytes], path: FileName) -> None:
        """Open and check the TIFF file, and group its directories into stacks of pictures."""
        import tifffile

        tifffile.logger().disabled = True  # Its lines name no file. Faults are raised here.
        self._path = path
        self._version = FileVersion.of(path)
        # Each file stands for itself, though a microscope's metadata may name others.
        self._file = tifffile.TiffFile(stream, _multifile=False, is_mmstack=False, is_ndtiff=False)
        if not self._file.pages:
            raise ValueError("it has no pages")
        self._check_header(self._file.pages.first)
        directories = self._count_directories(stream)
        self._check_ome()
        self._stacks = self._described_stacks(directories) or self._plain_stacks(directories)
        self._count = sum(len(stack.pictures) for stack in self._stacks)
        check_count(path, self._count, limits.MAX_PAGES, "pages")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Page]:
        pictures = ((stack, planes) for stack in self._stacks for planes in stack.pictures)
        for number, (stack, planes) in enumerate(pictures):
            name = f"{self._path}, page {number}," if self._count > 1 else self._path
            with naming_faults(name):
                picture = [stack.plane(plane_number) for plane_number in planes]
                page = TiffPage(self._path, name, stack.header, picture)
            yield page

    def _check_header(self, header: "tifffile.TiffPage") -> None:
        """Refuse a directory over the limits, or one whose samples are not integers or floats."""
        check_size(self._path, (header.imagewidth, header.imagelength), by_window=True)
        check_count(self._path, header.samplesperpixel, limits.MAX_CHANNELS, "channels")
        check_count(self._path, header.imagedepth, limits.MAX_PAGES, "pages")
        if not header.imagedepth:
            raise ValueError("it has no pages")
        if header.dtype is None or header.dtype.kind not in "buif":
            kind = header.dtype or f"{header.bitspersample} bits"
            raise InputError(
                f"The image {self._path} has samples of {kind}, which are not read. Save it with "
                "integers or floats."
            )

    def _count_directories(self, stream: IO[bytes]) -> int:
        """Count the file's directories by following their chain, and refuse a broken chain.

        tifffile would end it without a word where the file was cut.
        """
        form = self._file.tiff
        offset = self._file.pages.first.offset
        seen = set()
        while offset and offset not in seen:
            seen.add(offset)
            check_count(self._path, len(seen), limits.MAX_PAGES, "pages or more")
            try:
                stream.seek(offset)
                (tags,) = struct.unpack(form.tagnoformat, stream.read(form.tagnosize))
                stream.seek(offset + form.tagnosize + tags * form.tagsize)
                (offset,) = struct.unpack(form.offsetformat, stream.read(form.offsetsize))
            except struct.error:
                raise ValueError(f"it was cut short after {len(seen) - 1} page(s)") from None
        if offset:
            raise ValueError("its pages run in a circle")
        return len(seen)

    def _check_ome(self) -> None:
        """Refuse OME metadata that claims too many planes, as tifffile makes a list that long."""
        text = self._file.ome_metadata or ""
        sizes = (_OME_SIZE.findall(pixels) for pixels in _OME_PIXELS.findall(text))
        planes = sum(math.prod(map(int, sides)) for sides in sizes)
        most = max([planes, *map(int, _OME_PLACE.findall(text))])
        check_count(self._path, most, limits.MAX_PAGES, "pages")

    def _described_stacks(self, directories: int) -> list[_Stack]:
        """The stacks that the file's metadata describes. None if it is absent or does not fit."""
        if not self._file.flags - {"uniform", "geotiff", "gdal", "volumetric"}:
            return []
        try:
            every = self._file.series
        except (ValueError, TypeError):  # Its description only looks like metadata.
            return []
        if any(self._overstates(series, directories) for series in every):
            return []
        if any(series.kind in ("generic", "uniform") for series in every):
            return []
        if sum(len(level) for series in every for level in series.levels) < directories:
            return []
        return [
            self._stack_of(series)
            for series in every
            if not _is_auxiliary(series.keyframe)
            and not (series.kind in _SCANNERS and series.name in _SLIDE_EXTRAS)
        ]

    def _overstates(self, series: "tifffile.TiffPageSeries", directories: int) -> bool:
        """Whether a series claims more planes than the file has.

        That happens when one page was saved with the description of its stack.
        """
        if series.kind not in ("imagej", "shaped"):
            return False
        if series.dataoffset is None:
            return series.size > directories * series.keyframe.size
        if series.dataoffset + series.nbytes <= self._version.size:
            return False
        self._check_not_cut(series.size // series.keyframe.size, directories)
        return True

    def _check_not_cut(self, stated: int, directories: int) -> None:
        """Refuse a stack of `stated` planes, which lacks some of them, if it was cut short.

        A stack behind one directory was cut if the file has room for more planes than that one.
        """
        room = (directories + 1) * self._file.pages.first.nbytes + _HEADER_BYTES
        if stated > directories and self._version.size > room:
            raise ValueError(f"it was cut short of its {stated} pages")

    def _stack_of(self, series: "tifffile.TiffPageSeries") -> _Stack:
        """Divide one of tifffile's series into pictures, with a channel axis gathered into each."""
        header = series.keyframe
        self._check_header(header)
        depth = header.imagedepth
        count = series.size // header.size * depth
        check_count(self._path, count, limits.MAX_PAGES, "pages")
        is_behind_one_header = header.is_final and series.dataoffset is not None

        def plane(number: int) -> Plane:
            """The plane with this number in the series, in which each slice of a volume counts."""
            index, slice_number = divmod(number, depth)
            if is_behind_one_header:
                return Plane(self._version, header, slice_number, following=index)
            directory = series[index]
            assert directory is not None
            return Plane(self._version, directory, slice_number)

        sides, axes = _axes_of_planes(series, count)
        numbers = np.arange(count).reshape(sides)
        if sides and _has_bands_for_columns(series, sides[-1]):
            rows = numbers.reshape(-1, sides[-1]).tolist()
            pictures = [[number] for number in range(len(rows))]
            return _Stack(header, lambda n: RowPlanes([plane(row) for row in rows[n]]), pictures)
        channels = 1
        if "C" in axes and header.samplesperpixel == 1:  # A page in colour is a picture by itself.
            numbers = np.moveaxis(numbers, axes.index("C"), -1)
            channels = numbers.shape[-1]
        pictures = numbers.reshape(-1, channels).tolist()
        if not is_behind_one_header:  # The other planes of an OME series lie in other files.
            present = (
                [n for n in picture if series[n // depth] is not None] for picture in pictures
            )
            pictures = [picture for picture in present if picture]
        return _Stack(header, plane, pictures)

    def _plain_stacks(self, directories: int) -> list[_Stack]:
        """A stack for each directory that is not marked as a smaller copy or as a mask."""
        import tifffile

        pages = self._file.pages
        first = pages.first
        stated = (self._file.imagej_metadata or {}).get("images")
        if isinstance(stated, int):
            self._check_not_cut(stated, directories)
        headers = [pages.get(number).aspage() for number in range(directories)]
        if first.subifds and all(
            map(_is_auxiliary, headers)
        ):  # A picture may hang below its thumbnail.
            headers += [page.aspage() for page in tifffile.TiffPages(first)]
        originals = [header for header in headers if not _is_auxiliary(header)]
        stacks = []
        for header in originals or [max(headers, key=lambda header: header.size)]:
            self._check_header(header)
            plane = functools.partial(Plane, self._version, header)
            stacks.append(_Stack(header, plane, np.arange(header.imagedepth)[:, None].tolist()))
        return stacks


def _is_auxiliary(header: "tifffile.TiffPage") -> bool:
    """Whether a directory is marked as a smaller copy of a picture, or as its transparency mask."""
    return header.is_reduced or header.is_mask


def _axes_of_planes(series: "tifffile.TiffPageSeries", count: int) -> tuple[tuple[int, ...], str]:
    """The lengths and letters of the leading axes, over which the `count` planes are spread."""
    for leading in range(len(series.shape) + 1):
        if math.prod(series.shape[:leading]) == count:
            return series.shape[:leading], series.axes[:leading]
    return (count,), "I"


def _has_bands_for_columns(series: "tifffile.TiffPageSeries", pages: int) -> bool:
    """Whether an array [H, W, C] was saved as H pages, each too narrow to be a picture."""
    header = series.keyframe
    if header.samplesperpixel > 1:
        return False
    if series.axes.endswith("YXC"):
        return True
    side = min(pages, header.imagelength)
    if header.imagewidth <= _FEW_BANDS:
        return header.imagewidth < side
    return series.axes.endswith("QYX") and header.imagewidth <= min(_MANY_BANDS, side // 4)
