"""YCbCr whose chroma is subsampled without JPEG. The oracle is libtiff, through Pillow."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from maskrcnn_benchmark.data.media.images import to_rgb
from maskrcnn_benchmark.errors import InputError

WIDTH, HEIGHT, ROWS = 24, 20, 8
FULL, STUDIO = (0, 255, 128, 255, 128, 255), (16, 235, 128, 240, 128, 240)


def write(path, block, reference=FULL, is_packed=True, lost=0):
    across, down = block
    rng = np.random.default_rng(0)
    strips = []
    for top in range(0, HEIGHT, ROWS):
        blocks = min(ROWS, HEIGHT - top) // down * (WIDTH // across)
        strip = rng.integers(60, 200, blocks * (across * down + 2) - lost, np.uint8).tobytes()
        strips.append(zlib.compress(strip) if is_packed else strip)
    lengths = [len(strip) for strip in strips]
    offsets = 8 + np.cumsum([0, *lengths[:-1]])
    tags = {256: [WIDTH], 257: [HEIGHT], 258: [8, 8, 8], 259: [8 if is_packed else 1], 262: [6]}
    tags |= {273: offsets, 277: [3], 278: [ROWS], 279: lengths, 530: block}
    tags[532] = [number for level in reference for number in (level, 1)]
    body = b"".join(strips)
    entries = b""
    for code, values in tags.items():
        is_rational = code == 532
        data = struct.pack(f"<{len(values)}{'I' if is_rational else 'H'}", *values)
        entries += struct.pack("<HHI", code, *((5, 6) if is_rational else (3, len(values))))
        entries += data.ljust(4, b"\0") if len(data) <= 4 else struct.pack("<I", 8 + len(body))
        body += data
    start = b"II*\0" + struct.pack("<I", 8 + len(body))
    path.write_bytes(start + body + struct.pack("<H", len(tags)) + entries + bytes(4))
    return path


@pytest.mark.parametrize("reference", [FULL, STUDIO])
@pytest.mark.parametrize("block", [(1, 1), (2, 1), (2, 2), (4, 1), (4, 2), (4, 4)])
def test_the_pixels_are_libtiffs(tmp_path, block, reference):
    packed = write(tmp_path / "packed.tif", block, reference)
    shown = np.asarray(Image.open(packed).convert("RGB"), int)
    for path in (packed, write(tmp_path / "raw.tif", block, reference, is_packed=False)):
        assert np.abs(np.asarray(to_rgb(path)) - shown).max() <= 3


@pytest.mark.parametrize("lost", [1, 6 * WIDTH // 2])
def test_a_short_strip_is_one_error(tmp_path, lost):
    with pytest.raises(InputError, match=r"short\.tif cannot be read"):
        np.asarray(to_rgb(write(tmp_path / "short.tif", (2, 2), lost=lost)))


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_the_tag_means_nothing_in_an_rgb_file(tmp_path, compression):
    pixels = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
    path = tmp_path / "rgb.tif"
    tifffile.imwrite(path, pixels, compression=compression, extratags=[(529, "H", 2, (2, 2))])
    path.write_bytes(path.read_bytes().replace(b"\x11\x02\x03\0", b"\x12\x02\x03\0", 1))
    assert tifffile.TiffFile(path).pages.first.is_subsampled
    assert (np.asarray(to_rgb(path)) == pixels).all()
