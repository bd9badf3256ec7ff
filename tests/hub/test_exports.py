"""An exported Hub detector predicts as its model does, or is refused."""

import json
import shutil

import numpy as np
import pytest
import torch
from small_hub import SIDE, open_small

import maskrcnn_benchmark
from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.data.preparation.shapes import write_shapes
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.export.checking import textured
from maskrcnn_benchmark.structures.model_info import info_of

pytestmark = pytest.mark.slow


def test_a_folder_keeps_what_its_run_knew_and_no_path(maskrcnn, small, tmp_path):
    secret = tmp_path / "secret"
    write_shapes(secret, 4, 2, SIDE)
    start = shutil.copytree(small("rt_detr"), secret / "start")
    about = json.loads((start / "config.json").read_text())
    about["backbone_config"]["_name_or_path"] = str(secret / "backbone")
    (start / "config.json").write_text(json.dumps(about))
    words = ["MODEL.WEIGHT", start, "SOLVER.MAX_ITER", 1, "MODEL.HUB.DETECTIONS_PER_IMG", 7]
    words += ["MODEL.MASK_ON", False]  # A folder has no place for an attached head.
    code, said = maskrcnn("train", "--data", secret, *words, "OUTPUT_DIR", secret / "run")
    assert code == 0, said

    run = Detector.load(secret / "run")
    wanted = run.predict(textured(80, 120), 0).to_coco()
    assert len(wanted) == 7 and run.thresholds
    for name in ("folder", "model.safetensors"):
        exported = Detector.load(path := run.export(tmp_path / name))
        assert exported.predict(textured(80, 120), 0).to_coco() == wanted
        assert exported.thresholds == run.thresholds
        info, original = info_of(exported.model), info_of(run.model)
        assert info.trained_scale == original.trained_scale
        assert info.data_record["trained"] == original.data_record["trained"]
        for file in path.iterdir() if path.is_dir() else [path]:
            assert b"secret" not in file.read_bytes()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"INPUT.INTENSITY_RANGE": (100, 4000)}, "deep images"),
        ({"INPUT.TILE_SCALE": 1.0}, "tiles"),
        ({"TEST.TILES": "always"}, "tiles"),
        ({"TEST.BBOX_AUG.ENABLED": True}, "test-time augmentation"),
        ({"INPUT.ANTIALIAS": False}, "antialiases"),
    ],
)
def test_a_folder_that_transformers_would_misread_is_refused(small, tmp_path, overrides, message):
    with pytest.raises(InputError, match=f"{message}.*safetensors"):
        Detector.load(small("detr"), overrides).export(tmp_path / "folder")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("antialias", [False, True])
def test_a_folder_of_rf_detr_shrinks_images_as_its_model_does(small, tmp_path, antialias):
    detector = Detector.load(small("rf_detr"), {"INPUT.ANTIALIAS": antialias})
    folder = detector.export(tmp_path / "folder")
    assert antialias == Detector.load(folder).cfg.INPUT.ANTIALIAS

    image = np.random.default_rng(0).integers(256, size=(5 * SIDE, 5 * SIDE, 3), dtype=np.uint8)
    model, processor = open_small("rf_detr", folder)
    with torch.no_grad():
        output = model(**processor(image, return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(output, 0)
    ours = detector.predict(image, 0).scores
    np.testing.assert_allclose(ours, theirs["scores"][: len(ours)], atol=0.01)


@pytest.fixture(scope="module")
def of_windows(small, tmp_path_factory):
    """A model of one size that sees images in tiles, and its ONNX file."""
    detector = Detector.load(small("rt_detr"), {"INPUT.TILE_SCALE": 1.0})
    return detector, detector.export(tmp_path_factory.mktemp("windows") / "model.onnx")


@pytest.mark.parametrize("size", [(60, SIDE), (150, 130)])
def test_an_onnx_file_sees_tiles_as_its_model_does(of_windows, size):
    detector, file = of_windows
    ours, theirs = (model.predict(textured(*size), 0) for model in (detector, Detector.load(file)))
    assert len(ours) > 5
    np.testing.assert_allclose(theirs.scores, ours.scores, atol=1e-3)
    np.testing.assert_allclose(theirs.boxes, ours.boxes, atol=0.1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"TEST.TILES": "never"}, "would squeeze"),
        ({"TEST.BBOX_AUG.ENABLED": True}, "no test-time augmentation"),
    ],
)
def test_an_onnx_file_refuses_what_its_graph_cannot_do(of_windows, overrides, message):
    with pytest.raises(InputError, match=message):
        Detector.load(of_windows[1], overrides)
    with pytest.raises(InputError, match=message):
        Detector.load(of_windows[1]).evaluate(overrides=overrides)


def test_an_onnx_file_holds_no_path(of_windows, small):
    content = of_windows[1].read_bytes()
    for path in (small("rt_detr"), torch.__path__[0], maskrcnn_benchmark.__path__[0]):
        assert str(path).encode() not in content
