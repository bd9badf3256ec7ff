"""One picture in every depth, layout and container that is read."""

import struct
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
import tifffile
from PIL import ExifTags, Image

_LEVELS = np.random.default_rng(0).integers(0, 4, (6, 8, 3)) * 85
RGB = _LEVELS.repeat(8, 0).repeat(8, 1).astype(np.uint8)
"""[48, 64, 3] in blocks, so that a palette, two bits a value and JPEG can all hold it."""
GREY = RGB[..., 0]
NO_DATA = 42113


class Form(NamedTuple):
    """How a file is written, and what it is read with to give `RGB` or `GREY` again."""

    write: object
    shown: np.ndarray = RGB
    limits: tuple = ()
    channels: tuple = ()
    tolerance: int = 0


def in_depth(values, kind):
    """The values in a type, with the range that gives the bytes back."""
    if kind == "uint8":
        return values, ()
    if kind == "uint16":
        return values.astype(kind) * 257, ()
    if kind.startswith("float"):
        return ((values + 0.5) / 256).astype(kind), (0, 1)
    low = -128 if kind.startswith("int") else 0
    step = 1 if kind == "int8" else 16
    return ((values.astype(int) + low) * step).astype(kind), (low * step, (low + 256) * step)


def stored_for(orientation, shown):
    """What a file with this EXIF orientation stores, by the table in the TIFF specification."""
    swapped = shown.swapaxes(0, 1)
    return {
        1: shown,
        2: shown[:, ::-1],
        3: shown[::-1, ::-1],
        4: shown[::-1],
        5: swapped,
        6: swapped[::-1],
        7: swapped[::-1, ::-1],
        8: swapped[:, ::-1],
    }[orientation].copy()


MATRICES = {
    2: (-1, 0, 0, 1),
    3: (-1, 0, 0, -1),
    4: (1, 0, 0, -1),
    5: (0, 1, 1, 0),
    6: (0, 1, -1, 0),
    7: (0, -1, -1, 0),
    8: (0, -1, 1, 0),
}
"""The track matrix of ISO 14496-12 for each orientation."""


def write_video(path, frames, codec="ffv1", stored="bgr0", given="rgb24", **more):
    """`times` are in milliseconds. `aspect` is a pixel's width over its height."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 20, more.get("options", {}))
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = stored
        container.metadata.update(more.get("metadata", {}))
        if "aspect" in more:
            stream.codec_context.sample_aspect_ratio = more["aspect"]
        if "times" in more:
            stream.codec_context.time_base = Fraction(1, 1000)
        for number, values in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(values), given)
            if "times" in more:
                frame.pts, frame.time_base = more["times"][number], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    if "orientation" in more:
        content = bytearray(Path(path).read_bytes())
        a, b, c, d = (value << 16 for value in MATRICES[more["orientation"]])
        struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, a, b, 0, c, d)
        Path(path).write_bytes(content)
    return path


def _tiff(values, **options):
    return lambda path: tifffile.imwrite(path, values, **options)


def _pillow(values, mode=None, **options):
    image = Image.fromarray(values)
    image = image.quantize(64) if mode == "P" else image.convert(mode)
    return lambda path: image.save(path, **options)


def _opencv(values, *options):
    return lambda path: cv2.imwrite(str(path), np.atleast_3d(values)[..., ::-1], options)


def _video(values, *arguments, **options):
    return lambda path: write_video(path, [values], *arguments, **options)


def _with_copies(*order):
    def write(path):
        with tifffile.TiffWriter(path) as file:
            for step in order:
                file.write(RGB[::step, ::step], subfiletype=int(step > 1), metadata=None)

    return write


def _below_its_thumbnail(path):
    with tifffile.TiffWriter(path) as file:
        file.write(RGB[::4, ::4], subfiletype=1, subifds=1, metadata=None)
        file.write(RGB, metadata=None)


def _slide(path):
    """Aperio's order: the slide, its thumbnail, a smaller level, and the photo of its label."""
    options = {"description": "Aperio Image Library v12\r\n64x48", "metadata": None}
    with tifffile.TiffWriter(path) as file:
        file.write(RGB, tile=(16, 16), **options)
        file.write(RGB[::4, ::4], **options)
        file.write(RGB[::2, ::2], tile=(16, 16), **options)
        file.write(~RGB[:20, :20], subfiletype=1, **options)


_TIFF_LAYOUTS = {
    "raw": {},
    "big-endian": {"byteorder": ">", "bigtiff": True},
    "strips": {"rowsperstrip": 7, "compression": "lzw"},
    "tiles": {"tile": (32, 48), "compression": "zlib"},
}
_DEPTHS = (
    *("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "float32", "float64"),
)


def _tiffs_by_depth():
    for kind in _DEPTHS:
        values, limits = in_depth(RGB, kind)
        planes = values.transpose(2, 0, 1)
        for name, layout in _TIFF_LAYOUTS.items():
            rgb = {"photometric": "rgb", **layout}
            yield f"{kind}-{name}.tif", Form(_tiff(values, **rgb), RGB, limits)
            yield f"{kind}-{name}-grey.tif", Form(_tiff(planes[0], **layout), GREY, limits)
            separate = _tiff(planes, planarconfig="separate", **rgb)
            yield f"{kind}-{name}-planes.tif", Form(separate, RGB, limits)
        if kind in ("uint8", "int8", "uint16", "int16", "float32"):
            negative = in_depth(~GREY, kind)[0]
            white = _tiff(negative, photometric="miniswhite", byteorder=">")
            yield f"{kind}-white-is-zero.tif", Form(white, GREY, limits)


def _tiffs_by_channels():
    for kind in ("uint8", "uint16", "float32"):
        values, limits = in_depth(np.dstack([~RGB[..., :2], RGB[..., ::-1]]), kind)
        planes = values.transpose(2, 0, 1)
        grey = {"photometric": "minisblack"}
        writers = {
            "interleaved": _tiff(values, planarconfig="contig", **grey),
            "separate": _tiff(planes, planarconfig="separate", **grey),
            "imagej": _tiff(planes, imagej=True, metadata={"axes": "CYX"}),
            "one-header": _tiff(planes, imagej=True, truncate=True, metadata={"axes": "CYX"}),
            "ome": _tiff(planes, ome=True, compression="zlib", metadata={"axes": "CYX"}),
            "named-axes": _tiff(planes, metadata={"axes": "CYX"}),
            "array": _tiff(values),
            "named-array": _tiff(values, metadata={"axes": "YXC"}),
            "packed-array": _tiff(values, compression="zlib"),
        }
        for name, write in writers.items():
            yield f"{kind}-bands-{name}.tif", Form(write, RGB, limits, (5, 4, 3))
        yield f"{kind}-one-band.tif", Form(writers["imagej"], GREY, limits, (5,))


def _tiffs_by_colour():
    ramp = np.tile(np.arange(2**16, dtype=np.uint16)[::-1], (3, 1))
    opaque = np.full_like(GREY, 255)
    for bits in (2, 4):
        packed = GREY // (255 // (2**bits - 1))
        yield f"{bits}-bits.tif", Form(_tiff(packed, bitspersample=bits), GREY)
    yield "12-bits.tif", Form(_tiff(GREY.astype(np.uint16) * 16, bitspersample=12), GREY)
    for packing in ("raw", "group3", "group4", "packbits"):
        write = _pillow(GREY > 128, compression=packing)
        yield f"1-bit-{packing}.tif", Form(write, (GREY > 128) * np.uint8(255))
    for packing in ("zstd", "lzma", "packbits", "png"):
        yield f"{packing}.tif", Form(_tiff(RGB, compression=packing))
    yield "predictor.tif", Form(_tiff(RGB, compression="lzw", predictor=True))
    yield "jpeg-by-libtiff.tif", Form(_pillow(RGB, compression="jpeg", quality=98), tolerance=4)
    jpeg = {"compression": "jpeg", "compressionargs": {"level": 98}, "subsampling": (1, 1)}
    yield "jpeg-tiles.tif", Form(_tiff(RGB, tile=(16, 16), **jpeg), tolerance=4)
    yield "palette.tif", Form(_pillow(RGB, "P"))
    negative = ~(GREY.astype(np.uint16) * 257)
    yield "16-bit-palette.tif", Form(_tiff(negative, photometric="palette", colormap=ramp), GREY)
    yield "cmyk.tif", Form(_pillow(RGB, "CMYK"))
    yield "ycbcr.tif", Form(_pillow(RGB, "YCbCr"), tolerance=3)
    yield "alpha.tif", Form(_tiff(np.dstack([RGB, opaque])))
    yield "grey-alpha.tif", Form(_pillow(GREY, "LA"), GREY)
    yield "pyramid.tif", Form(_with_copies(1, 2, 4))
    yield "thumbnail-first.tif", Form(_with_copies(4, 1))
    yield "below-its-thumbnail.tif", Form(_below_its_thumbnail)
    yield "slide.svs", Form(_slide)
    yield "tiff-called.png", Form(_tiff(RGB))


def _photos():
    deep = RGB.astype(np.uint16) * 16
    for suffix in ("png", "bmp", "ppm", "jp2"):
        yield f"rgb.{suffix}", Form(_pillow(RGB))
        yield f"grey.{suffix}", Form(_pillow(GREY), GREY)
    for suffix, *options in (("png",), ("ppm",), ("jp2", cv2.IMWRITE_JPEG2000_COMPRESSION_X1000)):
        options += [1000] if options else []
        yield f"deep.{suffix}", Form(_opencv(deep, *options), RGB, (0, 4096))
    for suffix in ("png", "pgm"):
        yield f"deep-grey.{suffix}", Form(_opencv(deep[..., 0]), GREY, (0, 4096))
    for suffix in ("png", "gif", "bmp"):
        yield f"palette.{suffix}", Form(_pillow(RGB, "P"))
    yield "alpha.png", Form(_pillow(np.dstack([RGB, ~GREY])))
    yield "in-alpha.png", Form(_pillow(np.dstack([~RGB, GREY])), GREY, (), (4,))
    yield "grey-alpha.png", Form(_pillow(GREY, "LA"), GREY)
    yield "rgb.webp", Form(_pillow(RGB, lossless=True))
    yield "rgb.jpg", Form(_pillow(RGB, quality=98, subsampling=0), tolerance=4)
    yield "grey.jpg", Form(_pillow(GREY, quality=98), GREY, tolerance=2)
    yield "cmyk.jpg", Form(_pillow(RGB, "CMYK", quality=98), tolerance=4)
    yield "png-called.tif", Form(_pillow(RGB, format="PNG"))


def _videos():
    twelve = GREY.astype(np.uint16) * 16
    lossless = {"options": {"qp": "0"}}
    yield "rgb.mkv", Form(_video(RGB))
    yield "grey.avi", Form(_video(GREY, "ffv1", "gray", "gray"), GREY)
    yield "16-bits.mkv", Form(_video(twelve, "ffv1", "gray16le", "gray16le"), GREY, (0, 4096))
    in_twelve = _video(twelve, "ffv1", "gray12le", "gray12le")
    yield "12-bits.mkv", Form(in_twelve, GREY)
    yield "12-bits-with-range.mkv", Form(in_twelve, GREY, (0, 4096))
    deep = _video(RGB.astype(np.uint16) * 16, "ffv1", "rgb48le", "rgb48le")
    yield "16-bit-rgb.mkv", Form(deep, RGB, (0, 4096))
    yield "10-bits.mkv", Form(_video(RGB, "ffv1", "yuv444p10le"), tolerance=2)
    for suffix in ("mp4", "mov", "ts", "flv", "h264"):
        yield f"h264.{suffix}", Form(_video(RGB, "libx264", "yuv444p", **lossless), tolerance=2)


def _turned():
    for orientation in range(2, 9):
        stored = stored_for(orientation, RGB)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        yield f"turned-{orientation}.png", Form(_pillow(stored, exif=exif))
        for kind in ("uint8", "float32"):
            values, limits = in_depth(stored, kind)
            write = _tiff(values, photometric="rgb", extratags=[(274, "H", 1, orientation)])
            yield f"turned-{orientation}-{kind}.tif", Form(write, RGB, limits)
        video = _video(stored, "png", "rgb24", orientation=orientation)
        yield f"turned-{orientation}.mov", Form(video)


FORMS = dict(
    (
        *_tiffs_by_depth(),
        *_tiffs_by_channels(),
        *_tiffs_by_colour(),
        *_photos(),
        *_videos(),
        *_turned(),
    )
)
