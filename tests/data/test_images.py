import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from maskrcnn_benchmark.data.media.images import check_image, read_image, read_size
from maskrcnn_benchmark.errors import InputError

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8))


@pytest.mark.parametrize(
    "name", ["RGB.jpg", "L.jpg", "CMYK.jpg", "RGBA.png", "LA.png", "P.png", "1.png", "RGB.webp"]
)
def test_every_mode_gives_pillows_rgb(tmp_path, name):
    PICTURE.convert(name.split(".")[0]).save(tmp_path / name)
    pixels = read_image(tmp_path / name, (40, 24))
    assert pixels.dtype == np.uint8
    assert pixels.flags.c_contiguous
    assert pixels.flags.writeable
    with Image.open(tmp_path / name) as image:
        np.testing.assert_array_equal(pixels, image.convert("RGB"))


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
def test_sixteen_bits_are_scaled(tmp_path, name):
    Image.fromarray(np.array([[0, 256, 32768, 65535]], np.uint16)).save(tmp_path / name)
    assert read_image(tmp_path / name)[0, :, 1].tolist() == [0, 1, 128, 255]


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_annotated_size_chooses_the_orientation(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / name
    PICTURE.save(path, exif=exif)
    with Image.open(path) as stored:
        shown = ImageOps.exif_transpose(stored)
        assert read_size(path) == shown.size
        np.testing.assert_array_equal(read_image(path), shown)
        np.testing.assert_array_equal(read_image(path, shown.size), shown)
        if shown.size != stored.size:
            np.testing.assert_array_equal(read_image(path, stored.size), stored)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("length", [0, 30, -40])
def test_a_truncated_file_is_named(tmp_path, name, length):
    path = tmp_path / name
    PICTURE.save(path, comment=b"\xff\xd9")  # an end marker in the header, as a thumbnail has
    check_image(path, PICTURE.size)
    path.write_bytes(path.read_bytes()[:length])
    for read in (read_image, check_image):
        with pytest.raises(InputError, match=name):
            read(path, PICTURE.size)


def test_a_wrong_size_is_named(tmp_path):
    PICTURE.save(tmp_path / "a.jpg")
    with pytest.raises(InputError, match=r"a.jpg is 40x24, but its annotations say 24x40"):
        read_image(tmp_path / "a.jpg", (24, 40))
