"""Images of more than three channels, from their files to an exported model."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from tiny import THIN, tiny_config

from maskrcnn_benchmark import Detector, fit
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.loading.fast_rendering import render
from maskrcnn_benchmark.data.loading.views import BRIGHTNESS, CONTRAST, HUE, View
from maskrcnn_benchmark.data.media import images
from maskrcnn_benchmark.data.media.bands import bands_in, picture_of
from maskrcnn_benchmark.data.media.images import Reduced, read_image, to_rgb
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.export.onnx_file import resizing_graph
from maskrcnn_benchmark.export.runtime import Session
from maskrcnn_benchmark.runs.recipe import plan_for_data
from maskrcnn_benchmark.runs.train import start_run
from maskrcnn_benchmark.structures.image_list import ImageBatch, InputFormat

FIVE = (1, 2, 3, 4, 5)
LIMITS = (0, 256, 1000, 1256, 2000, 2256, 3000, 3256, 4000, 4256)
BYTES = np.random.default_rng(0).integers(256, size=(64, 96, 5), dtype=np.uint8)
VALUES = BYTES + np.array(LIMITS[::2], np.uint16)
SETTINGS = THIN | {
    "MODEL.ROI_BOX_HEAD.NUM_CLASSES": 2,
    "INPUT.CROP_SIZE": (64, 64),
    "INPUT.COPY_PASTE_PROB_TRAIN": 1.0,
    "INPUT.HUE": 0.1,
    "SOLVER.MAX_ITER": 2,
    "SOLVER.EVALUATIONS": 0,
}
PLANES = {"metadata": {"axes": "CYX"}}
LAYOUTS = {
    "interleaved": {"planarconfig": "contig"},
    "planes": {"planarconfig": "separate"},
    "imagej": {"imagej": True, **PLANES},
    "ome": {"ome": True, **PLANES},
}


def write(path, values, layout="imagej", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    stored = values if layout == "interleaved" else values.transpose(2, 0, 1)
    tifffile.imwrite(path, stored, photometric="minisblack", **LAYOUTS[layout], **options)
    return path


def scene(seed):
    """Five bands on five scales. The object shows only in the last, and the others are noise."""
    noise = np.random.default_rng(seed).integers(100, 200, (64, 96, 5))
    values = (noise * (1, 3, 30, 300, 1)).astype(np.uint16)
    values[16:48, 24:72, 4] = 900
    return values


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bands")
    (folder / "labels").mkdir()
    for number in range(6):
        write(folder / f"images/{number}.tif", scene(number), list(LAYOUTS)[number % 4])
        (folder / f"labels/{number}.txt").write_text("0 .25 .25 .75 .25 .75 .75 .5 .5 .25 .75\n")
    return folder


@pytest.fixture(scope="module")
def detector(data, tmp_path_factory):
    return fit(data, tmp_path_factory.mktemp("run"), overrides=SETTINGS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_band_has_its_own_range(tmp_path, layout):
    path = write(tmp_path / "a.tif", VALUES, layout)
    assert bands_in(path) == 5
    np.testing.assert_array_equal(read_image(path, None, LIMITS, FIVE), BYTES)
    with pytest.raises(InputError, match="ranges for 5 channels, but 4 are read"):
        read_image(path, None, LIMITS, FIVE[:4])


def test_alpha_is_not_a_band(tmp_path):
    opaque = np.full((64, 96), 255, np.uint8)
    tifffile.imwrite(tmp_path / "rgba.tif", np.dstack([BYTES[..., :3], opaque]))
    tifffile.imwrite(tmp_path / "infrared.tif", BYTES[..., :4])
    extras = ["unspecified"] * 4 + ["unassalpha"]
    write(tmp_path / "masked.tif", np.dstack([BYTES, opaque]), "interleaved", extrasamples=extras)
    counts = [bands_in(tmp_path / f"{name}.tif") for name in ("rgba", "infrared", "masked")]
    assert counts == [0, 4, 5]


def test_one_empty_band_is_no_fault_but_another_scale_is():
    values = VALUES.copy()
    values[..., 4] //= 20
    assert not to_rgb(values, LIMITS, FIVE)[..., 4].any()
    with pytest.raises(InputError, match="mostly white"):
        to_rgb(VALUES + 9000, LIMITS, FIVE)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_picture_shows_the_chosen_bands(tmp_path, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(images, "_READ_WHOLE", 100)
    image = to_rgb(write(tmp_path / "a.tif", VALUES), LIMITS, FIVE)
    assert image.shape == BYTES.shape
    for shown, wanted in {(): [0, 1, 2], (4,): [4, 4, 4], (3, 0, 4): [3, 0, 4]}.items():
        np.testing.assert_array_equal(picture_of(image, shown), BYTES[..., wanted])


@pytest.mark.parametrize("size", [(30, 20), (120, 80)])
def test_each_band_is_augmented_as_a_grey_image_is(size):
    def rendered(view, image):
        slow = np.empty((*view.shape, image.shape[2]), np.uint8)
        fast = np.empty_like(slow)
        view.render(image, slow)
        render(view, Reduced(image), fast)
        return np.stack([slow, fast]).astype(int)

    colours = ((CONTRAST, 0.8), (BRIGHTNESS, 1.2))
    view = View((96, 64), size, (True, False), colours, crop=(6, 4, 90, 60))
    smooth = np.sort(BYTES, axis=1) // np.array(FIVE, np.uint8)
    bands = rendered(replace(view, colours=(*colours, (HUE, 0.3))), smooth)
    for index in range(5):
        grey = rendered(view, smooth.take([index] * 3, axis=2))
        np.testing.assert_allclose(bands[..., index], grey[..., 0], atol=2)


@pytest.mark.parametrize("bgr", [False, True])
def test_widened_weights_divide_their_response_to_grey(tmp_path, bgr):
    plain = {"INPUT.PIXEL_MEAN": [0.5] * 3, "INPUT.PIXEL_STD": [60.0] * 3, "INPUT.TO_BGR255": bgr}
    rgb = start_run(tiny_config(settings=plain | {"OUTPUT_DIR": ""}))
    torch.save(rgb.checkpointer.contents(), tmp_path / "rgb.pth")
    shares = (4, 1, 1, 1, 3)
    settings = {"INPUT.CHANNELS": FIVE, "INPUT.CHANNEL_SHARES": shares, "OUTPUT_DIR": ""}
    wide = start_run(tiny_config(settings=settings | {"MODEL.WEIGHT": tmp_path / "rgb.pth"}))

    def response(run, *levels):
        pixels = torch.tensor(levels, dtype=torch.uint8).expand(1, 8, 8, -1)
        form = InputFormat.of(run.cfg.INPUT)
        batch = ImageBatch(pixels, torch.tensor([[8.0, 8.0]]), [(8, 8)], form)
        return run.model.backbone.body.stem.conv1(run.model.input_adapter(batch))

    torch.testing.assert_close(response(wide, *[90] * 5), response(rgb, 90, 90, 90))
    torch.testing.assert_close(response(wide, 0, 0, 0, 0, 100), response(rgb, 30, 30, 30))
    torch.testing.assert_close(response(wide, 100, 0, 0, 0, 0), response(rgb, 60, 30, 30))
    assert wide.model.backbone.body.stem.conv1.weight.requires_grad


def test_the_data_chooses_bands_ranges_and_pictures(detector, data, tmp_path):
    options = detector.cfg.INPUT
    assert (options.CHANNELS, options.SHOWN_CHANNELS) == (FIVE, (5,))
    assert options.CHANNEL_SHARES == (0.01, 0.01, 0.01, 0.01, 1)
    assert options.INTENSITY_RANGE == (100, 199, 300, 597, 3000, 5970, 30000, 59700, 100, 900)
    given = ["MODEL.WEIGHT", "", "INPUT.CHANNELS", (5, 1, 2, 3), "OUTPUT_DIR", tmp_path]
    options = plan_for_data(data, None, given).cfg.INPUT
    assert (options.CHANNEL_SHARES, options.SHOWN_CHANNELS) == ((1, 0.01, 0.01, 0.01), ())


def test_files_arrays_and_tensors_give_the_same(detector, data):
    wanted = detector.predict(data / "images/0.tif", 0)
    assert len(wanted) and (wanted.image > 128).mean() == 0.25
    assert wanted.draw().size == (96, 64)
    for image in (scene(0), torch.from_numpy(scene(0)).permute(2, 0, 1)):
        np.testing.assert_array_equal(detector.predict(image, 0).boxes, wanted.boxes)
    with pytest.raises(InputError, match=r"has 3 channel\(s\)"):
        detector.predict(BYTES[..., :3])


def test_bands_are_seen_in_tiles(detector):
    tiled = Detector.load(detector.cfg.OUTPUT_DIR, {"TEST.TILE_SCALE": 1}, tiles=True)
    assert len(tiled.predict(np.tile(scene(0), (1, 2, 1)), 0))


def test_an_exported_file_takes_the_same_images(detector, data, tmp_path):
    path = data / "images/0.tif"
    exported = Detector.load(detector.export(tmp_path / "a.onnx", path, batch=True))
    found = exported.predict(path, 0)
    wanted = Detector.load(detector.cfg.OUTPUT_DIR, {"DTYPE": "float32"}).predict(path, 0)
    np.testing.assert_allclose(found.scores, wanted.scores, atol=1e-3)
    np.testing.assert_array_equal(found.image, wanted.image)


@pytest.mark.parametrize("count", [2, 5])
def test_a_graph_applies_each_range_to_the_files_own_values(count):
    settings = ["INPUT.CHANNELS", FIVE[:count], "INPUT.INTENSITY_RANGE", LIMITS[: 2 * count]]
    cfg = load_config(None, [*settings, "INPUT.TILE_SCALE", 1])
    session = Session(resizing_graph(cfg).SerializeToString())
    is_read = np.arange(max(count, 3)) < count
    wanted = BYTES[..., : len(is_read)] * is_read
    values = np.float32(VALUES[..., : len(is_read)] * is_read)
    np.testing.assert_array_equal(session.session.run(["resized"], {"image": values})[0], wanted)
    np.testing.assert_array_equal(session(wanted)["resized"], wanted)
