"""No page and no channel is dropped in silence, and nothing over a limit is decoded."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from pictures import GREY, NO_DATA, RGB, write_video
from PIL import Image

from maskrcnn_benchmark.data.checks import limits
from maskrcnn_benchmark.data.formats import mask_images
from maskrcnn_benchmark.data.media.frames import count_frames, read_frames
from maskrcnn_benchmark.data.media.images import check_image, read_image, read_values, to_rgb
from maskrcnn_benchmark.errors import InputError

STACK = np.stack([GREY // 2 + number for number in range(6)])


def write_apart(path, pages, **options):
    with tifffile.TiffWriter(path) as file:
        for page in pages:
            file.write(page, **options)


def animation(path, **options):
    first, *others = map(Image.fromarray, STACK)
    first.save(path, save_all=True, append_images=others, **options)


STACKS = {
    "array.tif": lambda path: tifffile.imwrite(path, STACK),
    "plain.tif": lambda path: tifffile.imwrite(path, STACK, metadata=None, compression="lzw"),
    "appended.tif": lambda path: write_apart(path, STACK),
    "stale-metadata.tif": lambda path: write_apart(
        path, STACK, metadata=None, description="ImageJ=1.54\nimages=1\n"
    ),
    "imagej.tif": lambda path: tifffile.imwrite(
        path, STACK.reshape(2, 3, 48, 64), imagej=True, metadata={"axes": "TZYX"}
    ),
    "one-header.tif": lambda path: tifffile.imwrite(
        path, STACK, imagej=True, truncate=True, metadata={"axes": "TYX"}
    ),
    "ome.tif": lambda path: tifffile.imwrite(path, STACK, ome=True, metadata={"axes": "ZYX"}),
    "volume.tif": lambda path: tifffile.imwrite(path, STACK, volumetric=True, tile=(4, 16, 16)),
    "raw-volume.tif": lambda path: tifffile.imwrite(path, STACK, volumetric=True),
    "pillow.tif": animation,
    "film.gif": animation,
    "film.png": animation,
    "film.webp": lambda path: animation(path, lossless=True),
}


@pytest.mark.parametrize("name", STACKS)
def test_every_page_is_read_or_the_stack_is_refused(tmp_path, name):
    STACKS[name](path := tmp_path / name)
    frames = list(read_frames(path))
    assert [frame.number for frame in frames] == list(range(count_frames(path)))
    np.testing.assert_array_equal([frame.pixels[..., 1] for frame in frames], STACK)
    for read in (read_image, check_image, mask_images.read_values):
        with pytest.raises(InputError, match=f"{name} has 6 pages"):
            read(path)


@pytest.mark.parametrize("packing", [None, "zlib"])
@pytest.mark.parametrize(
    "description", ["ImageJ=1.54\nimages=6\nchannels=6\n", '{"shape": [6, 48, 64]}', '{"shape": [6']
)
def test_a_page_that_kept_its_stacks_description_is_one_image(tmp_path, description, packing):
    options = {"description": description, "metadata": None, "compression": packing}
    tifffile.imwrite(tmp_path / "a.tif", GREY, **options)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif")[..., 0], GREY)


def test_pages_of_other_sizes_keep_their_order(tmp_path):
    pages = [GREY, GREY[::2, ::2], ~GREY]
    write_apart(tmp_path / "a.tif", pages, metadata=None)
    for frame, page in zip(read_frames(tmp_path / "a.tif"), pages, strict=True):
        np.testing.assert_array_equal(frame.pixels[..., 0], page)


@pytest.mark.parametrize("name", ["array.tif", "plain.tif", "imagej.tif", "one-header.tif"])
def test_a_cut_stack_is_damaged(tmp_path, name):
    STACKS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match="cut short"):
        list(read_frames(path))


@pytest.mark.parametrize(("axes", "kind"), [("TCYX", "imagej"), ("TCYX", "ome"), ("CZYX", "ome")])
def test_each_page_has_its_own_channels(tmp_path, axes, kind):
    values = STACK.reshape(3, 2, 48, 64)
    stored = values.swapaxes(0, 1) if axes[0] == "C" else values
    options = {kind: True, "photometric": "minisblack", "metadata": {"axes": axes}}
    tifffile.imwrite(path := tmp_path / "a.tif", stored, **options)
    with pytest.raises(InputError, match="has 2 channels.*INPUT.CHANNELS"):
        list(read_frames(path))
    pixels = np.stack([frame.pixels for frame in read_frames(path, None, (), (2, 1))])
    np.testing.assert_array_equal(pixels[..., :2], values[:, ::-1].transpose(0, 2, 3, 1))
    assert not pixels[..., 2].any()
    with pytest.raises(InputError, match=r"has 2 channel\(s\), but INPUT.CHANNELS is \(3,\)"):
        list(read_frames(path, None, (), (3,)))


def test_a_fourth_band_is_refused_and_transparency_is_not(tmp_path):
    cut_out = np.zeros_like(GREY)
    cut_out[9:30, 9:30] = 128
    cut_out[10:29, 10:29] = 255
    tifffile.imwrite(tmp_path / "alpha.tif", np.dstack([RGB, cut_out]))
    np.testing.assert_array_equal(read_image(tmp_path / "alpha.tif"), RGB)
    tifffile.imwrite(tmp_path / "infrared.tif", np.dstack([RGB, GREY]))
    for read in (read_image, check_image):
        with pytest.raises(InputError, match="infrared.tif has 4 channels"):
            read(tmp_path / "infrared.tif")
    bands = np.dstack([RGB, RGB[..., :2]])
    with pytest.raises(InputError, match="has 5 channels"):
        to_rgb(bands)
    np.testing.assert_array_equal(to_rgb(bands, (), (4, 5, 3)), RGB)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("int16", "32767"),
        ("int16", "-9999.0"),
        ("uint16", "60000.0"),
        ("int32", "2147483647"),
        ("float32", "-3.4028234663852886e+38"),
        ("float32", "-9999.9"),
        ("float64", "nan"),
    ],
)
def test_no_data_is_missing_and_zero_is_not(tmp_path, kind, text):
    values = np.array([[float(text), 0, 100]]).astype(kind)
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(NO_DATA, "s", 0, text)])
    np.testing.assert_array_equal(read_values(tmp_path / "a.tif").ravel(), [np.nan, 0, 100])
    assert read_image(tmp_path / "a.tif", None, (-128, 128))[0, :, 0].tolist() == [0, 128, 228]


@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize("kind", ["bool", "uint8", "int16", "uint32", "int64", "uint64", "float64"])
def test_a_masks_numbers_are_those_that_it_stores(tmp_path, kind, photometric):
    numbers = np.pad([[1, 0, 1 if kind == "bool" else 100]], 2)
    tifffile.imwrite(tmp_path / "a.tif", numbers.astype(kind), photometric=photometric)
    np.testing.assert_array_equal(mask_images.read_values(str(tmp_path / "a.tif")), numbers)


def test_a_masks_huge_numbers_stay_apart_and_fractions_are_refused(tmp_path):
    tifffile.imwrite(path := str(tmp_path / "a.tif"), np.array([[0, 1, 2**32 + 1, 2**40, 2]]))
    assert mask_images.read_values(path).tolist() == [[0, 1, 3, 4, 2]]
    tifffile.imwrite(path, np.array([[0, 0.4, 0.9]]))
    with pytest.raises(InputError, match="a.tif has fractions"):
        mask_images.read_values(path)


def write_tags(path, changed, data=b"x"):
    """A TIFF of 64x64 bytes in one tile, but for the `changed` tags."""
    tags = {256: 64, 257: 64, 258: 8, 259: 8, 262: 1, 277: 1, 322: 64, 323: 64} | changed
    tags |= {324: 8 + 2 + 12 * (len(tags) + 2) + 4, 325: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, tags[tag]) for tag in sorted(tags))
    path.write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + data)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({322: 8192, 323: 8192}, "pieces of 8192x8192"),
        ({322: 0, 323: 0}, "cannot be read"),
        ({277: 60_000}, "60,000 channels"),
        ({256: 70_000}, "65,535 a side"),
        ({256: 60_000, 257: 60_000}, "2,000,000,000 pixels"),
        ({256: 640}, "tiles or strips are missing"),
        ({32997: 2**30}, "pages"),
        ({262: 32803}, "colour space CFA"),
        ({258: 64, 339: 6}, "complex64"),
    ],
    ids=str,
)
def test_a_tiffs_header_is_refused_with_its_cause(tmp_path, changed, message):
    write_tags(tmp_path / "a.tif", {}, zlib.compress(bytes(64 * 64)))
    assert not read_image(tmp_path / "a.tif").any()
    write_tags(tmp_path / "a.tif", changed)
    with pytest.raises(InputError, match=f"a.tif.*{message}"):
        check_image(tmp_path / "a.tif")


def test_a_tile_is_not_decoded_past_its_size(tmp_path):
    Image.new("L", (3000, 3000)).save(tile := io.BytesIO(), "JPEG")
    write_tags(tmp_path / "a.tif", {259: 7}, tile.getvalue())
    with pytest.raises(InputError, match="claims to be 3000x3000"):
        read_image(tmp_path / "a.tif")


def test_metadata_cannot_ask_for_endless_pages(tmp_path):
    STACKS["ome.tif"](path := tmp_path / "a.tif")
    text = tifffile.tiffcomment(path).replace('SizeT="1"', 'SizeT="2000000000"')
    tifffile.tiffcomment(path, text)
    with pytest.raises(InputError, match="12,000,000,000 pages"):
        list(read_frames(path))


def test_a_tiff_is_not_decoded_past_the_limit_on_bytes(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "a.tif", RGB, tile=(16, 16), compression="zlib")
    for most, message in ((5000, "too large to be decoded whole"), (500, "pieces of 16x16")):
        monkeypatch.setattr(limits, "MAX_DECODED_BYTES", most)
        with pytest.raises(InputError, match=message):
            read_image(tmp_path / "a.tif")


def test_images_and_frames_share_their_limits(tmp_path, monkeypatch):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    write_video(tmp_path / "a.mp4", [RGB], "libx264", "yuv420p")
    for name, limit in (("MAX_SIDE", 60), ("MAX_PIXELS", 3000)):
        with monkeypatch.context() as patch:
            patch.setattr(limits, name, limit)
            for path in tmp_path.iterdir():
                with pytest.raises(InputError, match=f"{path.name} is 64x48, and the limit is"):
                    next(read_frames(path))
