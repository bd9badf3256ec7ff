"""Packages that only some data or some models need are imported only for those."""

import re
import sys

import pytest
from commands import CHECKOUT, python
from PIL import Image
from tiny import THIN, words

from maskrcnn_benchmark.data.media.video import Video
from maskrcnn_benchmark.errors import InputError

OPTIONAL = {
    *("av", "tifffile", "imagecodecs", "onnx", "onnx_ir", "onnxruntime", "onnxscript", "openvino"),
    *("transformers", "timm", "scipy", "wandb", "mlflow", "supervision", "trackers"),
    *("mlperf_logging", "cityscapesscripts", "matplotlib", "pandas"),
}

TRAIN_AND_PREDICT = """
import sys

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.cli import main

run, images, output, *settings = sys.argv[1:]
main(["train", "--config-file", "e2e_mask_rcnn_R_18_FPN_1x", "OUTPUT_DIR", run, *settings])
main(["predict", run, images, "--output", output])
assert list(Detector.load(run).stream(images))
print(*{name.partition(".")[0] for name in sys.modules})
"""


@pytest.mark.slow
def test_training_and_predicting_on_photos_import_no_optional_package(shapes, tmp_path):
    (tmp_path / "images").mkdir()
    Image.new("RGB", (64, 48), "teal").save(tmp_path / "images/a.jpg")
    folders = [tmp_path / name for name in ("run", "images", "output")]
    printed = python("-c", TRAIN_AND_PREDICT, *folders, *words(THIN | shapes))
    imported = set(printed.splitlines()[-1].split())
    assert "torch" in imported
    assert not imported & OPTIONAL


def test_a_video_without_pyav_is_one_clear_error(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match="a.mp4 needs PyAV.*pip install av"):
        Video(tmp_path / "a.mp4")


def test_an_opencv_that_does_not_load_is_one_clear_error(maskrcnn, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    for name in ("cli.predict", "reporting.drawing"):
        monkeypatch.delitem(sys.modules, f"maskrcnn_benchmark.{name}", raising=False)
    code, text = maskrcnn("predict", "stub://", tmp_path, "--output", tmp_path / "out")
    assert code == 2 and "--force-reinstall --no-deps opencv-python-headless" in text


def test_nothing_says_to_install_the_project_by_name():
    """It is not on PyPI, where anyone could take its name."""
    pages = [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")]
    sources = CHECKOUT.glob("maskrcnn_benchmark/**/*.py")
    by_name = re.compile(r"maskrcnn.benchmark\[|pip install[^\n]{0,6}maskrcnn")
    assert not [path for path in (*pages, *sources) if by_name.search(path.read_text("utf-8"))]
