import json

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.catalog import build_datasets
from maskrcnn_benchmark.data.checks.overview import check_data
from maskrcnn_benchmark.data.loading import views
from maskrcnn_benchmark.data.media import images
from maskrcnn_benchmark.data.media.images import is_high_bit_depth, open_image, read_image, to_rgb
from maskrcnn_benchmark.errors import InputError

BYTES = np.random.default_rng(0).integers(0, 256, (70, 90, 3), np.uint8)
TWELVE = BYTES.astype(np.uint16) * 16
WRITERS = {
    "rgb.png": lambda path, values: cv2.imwrite(path, values[..., ::-1]),
    "rgb.ppm": lambda path, values: cv2.imwrite(path, values[..., ::-1]),
    "rgb.jp2": lambda path, values: cv2.imwrite(
        path, values[..., ::-1], [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000]
    ),
    "lzw.tif": lambda path, values: cv2.imwrite(path, values[..., ::-1]),
    "raw.tif": lambda path, values: tifffile.imwrite(path, values, photometric="rgb"),
    "big-endian.TIFF": lambda path, values: tifffile.imwrite(path, values, byteorder=">"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_deep_colours_keep_their_low_bits(tmp_path, name):
    WRITERS[name](str(path := tmp_path / name), TWELVE)
    assert is_high_bit_depth(path)
    np.testing.assert_array_equal(read_image(path, (90, 70), (0, 4096)), BYTES)
    with Image.open(path) as opened:
        np.testing.assert_array_equal(to_rgb(opened, (0, 4096)), BYTES)
        opened.load()
        np.testing.assert_array_equal(to_rgb(opened, (0, 4096)), BYTES)
    with pytest.raises(InputError, match="nearly black. Set INPUT.INTENSITY_RANGE"):
        read_image(path)


@pytest.mark.parametrize("kind", ["uint16", "int16", "int32", "uint32", "float32", "float64"])
def test_any_depth_follows_the_range(tmp_path, kind):
    values = (TWELVE[..., 0] + 100).astype(kind)
    tifffile.imwrite(tmp_path / "a.tif", values)
    for image in (tmp_path / "a.tif", values):
        np.testing.assert_array_equal(to_rgb(image, (100, 4196)), BYTES[..., [0, 0, 0]])


def test_values_past_the_range_are_clipped_and_missing_ones_black():
    values = np.array([[-1, 0.25, 0.5, 2, np.nan, np.inf, -3.4e38]], np.float32)
    assert to_rgb(values, (0, 1))[0, :, 0].tolist() == [0, 64, 128, 255, 0, 255, 0]


def test_without_a_range_the_high_byte_is_kept_if_it_shows_the_image():
    np.testing.assert_array_equal(to_rgb(TWELVE * 16 + 7), BYTES)
    np.testing.assert_array_equal(to_rgb(BYTES // 32 * np.uint16(257)), BYTES // 32)
    hot = TWELVE.copy()
    hot[5, 5] = 65535
    for values, problem in ((hot, "black"), (TWELVE * 4, "black"), (TWELVE // 2 + 30000, "flat")):
        with pytest.raises(InputError, match=f"nearly {problem}"):
            to_rgb(values)
    with pytest.raises(InputError, match="range is unknown"):
        to_rgb(BYTES / 255)


@pytest.mark.parametrize("limits", [(0, 255), (20000, 60000), (3800, 16000), (0, 80000)])
def test_an_image_of_another_depth_is_refused(limits):
    with pytest.raises(InputError, match="leaves mostly"):
        to_rgb(TWELVE, limits)


def test_an_empty_frame_and_the_high_byte_on_request_are_not():
    assert to_rgb(TWELVE // 200 + 205, (200, 3000)).max() <= 2
    np.testing.assert_array_equal(to_rgb(TWELVE, (0, 65536)), BYTES // 16)


def test_no_data_is_black_in_a_file_that_keeps_its_high_byte(tmp_path):
    values = TWELVE[..., 0] * 16
    values[0, 0] = 65535
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, "65535")])
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif")[0, :3, 0], [0, *BYTES[0, 1:3, 0]])


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"byteorder": ">"},
        {"tile": (32, 16)},
        {"tile": (16, 48), "compression": "lzw", "predictor": True},
        {"rowsperstrip": 9, "compression": "zlib"},
        {"planarconfig": "separate"},
        {"planarconfig": "separate", "tile": (16, 16), "compression": "zlib"},
    ],
    ids=str,
)
def test_windows_equal_slices_of_the_whole(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(images, "_READ_WHOLE", 100)
    stored = np.dstack([TWELVE, TWELVE[..., :2]])
    stored = stored.transpose(2, 0, 1) if "planarconfig" in layout else stored
    options = {"planarconfig": "contig", "photometric": "minisblack"} | layout
    tifffile.imwrite(path := tmp_path / "a.tif", stored, **options)
    image, rng = open_image(path, (90, 70), (0, 4096), (1, 2, 3)), np.random.default_rng(0)
    assert not isinstance(image, np.ndarray) and image.shape == BYTES.shape
    for _ in range(30):
        window = tuple(slice(*sorted(rng.integers(100, size=2))) for _ in "yx")
        np.testing.assert_array_equal(image[window], BYTES[window])
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(InputError, match="a.tif cannot be read"):
        open_image(path)


def test_shrinking_in_bands_gives_the_same_pixels(monkeypatch):
    view = views.View((90, 70), (20, 14), crop=(3, 5, 80, 60))
    whole, banded = np.zeros((2, 14, 20, 3), np.uint8)
    view.render(BYTES, whole)
    monkeypatch.setattr(views, "_BAND_PIXELS", 500)
    view.render(BYTES, banded)
    np.testing.assert_array_equal(banded, whole)


def test_the_range_holds_sparse_objects_but_not_hot_pixels(tmp_path):
    rng, listed, objects = np.random.default_rng(0), [], []
    for number in range(4):
        values = rng.integers(200, 260, (300, 300), np.uint16)
        values[100:106, 50:56], values[7, 9] = 3000, 65535
        tifffile.imwrite(tmp_path / f"{number}.tif", values)
        listed.append({"id": number, "file_name": f"{number}.tif", "width": 300, "height": 300})
        box = {"bbox": [50, 100, 6, 6], "area": 36, "iscrowd": 0}
        objects.append({"id": number + 1, "image_id": number, "category_id": 1, **box})
    document = {"images": listed, "annotations": objects, "categories": [{"id": 1, "name": "a"}]}
    (tmp_path / "a.json").write_text(json.dumps(document))
    cfg = load_config(None, ["DATASETS.TRAIN", (str(tmp_path / "a.json"),)])
    assert build_datasets(cfg, True, measures=True)[0].table.intensity_range == (200, 3000)
    assert not check_data(cfg)["sets"][0]["findings"]
    with pytest.raises(InputError, match="INPUT.INTENSITY_RANGE"):
        build_datasets(cfg, True)
