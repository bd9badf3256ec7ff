"""A model of chosen channels, from training to its exported file, on stacks."""

import json

import numpy as np
import pytest
import tifffile
from PIL import Image
from tiny import THIN, words

from maskrcnn_benchmark import Detector, fit
from maskrcnn_benchmark.errors import InputError

SETTINGS = THIN | {
    "MODEL.ROI_BOX_HEAD.NUM_CLASSES": 2,
    "INPUT.CROP_SIZE": (64, 64),
    "SOLVER.EVALUATIONS": 0,
}


def cell(seed):
    """[C, H, W], whose object shows only in the second channel. The others are far brighter."""
    values = np.random.default_rng(seed).integers(600, 700, (4, 64, 96)).astype(np.uint16)
    values[1, 16:48, 24:72] = 3000
    values[[0, 2, 3]] += 40_000
    return values


def write_composite(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, values, imagej=True, metadata={"axes": "TCYX"[-values.ndim :]})
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("composites")
    (folder / "labels").mkdir()
    for number in range(6):
        write_composite(folder / f"images/{number}.tif", cell(number))
        (folder / f"labels/{number}.txt").write_text("0 .5 .5 .5 .5\n")
    return folder


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    fit(data, folder, overrides=SETTINGS | {"INPUT.CHANNELS": (2,)})
    return folder


def test_check_takes_all_channels_or_the_chosen_ones(maskrcnn, data, tmp_path):
    assert maskrcnn("check", data)[0] == 0
    assert maskrcnn("check", data, "INPUT.CHANNELS", "(2,)")[0] == 0
    code, text = maskrcnn("check", data, "INPUT.CHANNELS", "(1, 2, 3, 5)")
    assert code == 2 and "has 4 channel(s)" in text
    assert maskrcnn("convert", data, "--format", "coco", "--output", tmp_path / "coco")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["", ".safetensors", ".onnx"])
def test_a_model_brings_its_channels(run, data, tmp_path, suffix):
    detector = Detector.load(run)
    if suffix:
        detector = Detector.load(detector.export(tmp_path / f"a{suffix}"))
    assert detector.cfg.INPUT.INTENSITY_RANGE == (600, 3000)
    for image in (data / "images/0.tif", cell(0).transpose(1, 2, 0)):
        is_object = detector.predict(image).image > 128
        assert is_object[16:48, 24:72].all() and is_object.mean() == 0.25


@pytest.mark.slow
def test_a_run_keeps_its_channels_when_it_resumes(maskrcnn, run, data):
    command = "train", "--data", data, *words(SETTINGS), "OUTPUT_DIR", run
    code, text = maskrcnn(*command, "INPUT.CHANNELS", "(1,)")
    assert code == 2 and "INPUT.CHANNELS" in text and "cannot be resumed" in text


@pytest.mark.slow
def test_predict_takes_every_page_and_names_what_it_leaves_out(maskrcnn, run, tmp_path):
    pages = np.stack([cell(seed) for seed in range(3)])
    stack = write_composite(tmp_path / "in/stack.tif", pages)
    (tmp_path / "in/scan.czi").write_bytes(b"ZISRAWFILE")
    output = tmp_path / "out"
    code, text = maskrcnn("predict", run, stack.parent, "--output", output, "--threshold", 0)
    assert code == 0 and "scan.czi" in text
    listed = json.loads((output / "images.json").read_text())["images"]
    assert [(image["id"], image["frame"]) for image in listed] == [(1, 0), (2, 1), (3, 2)]
    detector = Detector.load(run)
    alone = detector.predict(list(pages.transpose(0, 2, 3, 1)), 0)
    for found, wanted in zip(detector.stream(stack, 0), alone, strict=True):
        np.testing.assert_array_equal(found.boxes, wanted.boxes)
    drawn = [np.asarray(found.draw()) for found in alone]
    np.testing.assert_array_equal(tifffile.imread(output / "stack.tif"), drawn)
    with pytest.raises(InputError, match="has 3 pages.*stream"):
        detector.predict(stack)


@pytest.mark.slow
def test_pre_labelled_pages_keep_their_channels_and_depth(maskrcnn, run, tmp_path):
    pages = np.stack([cell(seed) for seed in range(2)])
    stack = write_composite(tmp_path / "stack.tif", pages)
    flags = "--output", tmp_path / "out", "--format", "yolo", "--threshold", 0, "--no-pictures"
    assert maskrcnn("predict", run, stack, *flags)[0] == 0
    saved = [tifffile.imread(path) for path in sorted(tmp_path.glob("out/**/*.tif"))]
    np.testing.assert_array_equal(saved, pages.transpose(0, 2, 3, 1))


def test_a_stack_in_a_data_set_is_refused(maskrcnn, tmp_path):
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    Image.new("RGB", (96, 64), "teal").save(tmp_path / "images/a.png")
    tifffile.imwrite(tmp_path / "images/b.tif", np.zeros((5, 64, 96), np.uint8))
    for name in "ab":
        (tmp_path / f"labels/{name}.txt").write_text("0 .5 .5 .5 .5\n")
    code, text = maskrcnn("check", tmp_path)
    assert code == 2 and "b.tif has 5 pages" in text
