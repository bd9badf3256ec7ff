"""One run on large 12-bit images with tiny objects, and what is then done with its model."""

import json

import numpy as np
import pytest
import tifffile
import torch
from commands import branch, final, launch
from tiny import THIN, words

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.loading.views import augmentation
from maskrcnn_benchmark.data.media import images
from maskrcnn_benchmark.data.media.images import to_rgb
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.export.onnx_file import resizing_graph
from maskrcnn_benchmark.export.runtime import Session
from maskrcnn_benchmark.reporting.history import read_summary
from maskrcnn_benchmark.runs.recipe import plan_for_data

SETTINGS = THIN | {
    "MODEL.ROI_BOX_HEAD.NUM_CLASSES": 2,
    "INPUT.MAX_SIZE_TEST": 96,
    "INPUT.CROP_SIZE": (64, 64),
    "INPUT.TILE_SCALE": 1.0,
    "SOLVER.CHECKPOINT_PERIOD": 2,
    "SOLVER.EVALUATIONS": 0,
    "TEST.MAX_DETECTIONS": 5,
}


def write_cells(folder, side, deep=True):
    (folder / "annotations").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for split, count in (("train", 2), ("val", 1)):
        (folder / split).mkdir()
        listed, objects = [], []
        for number in range(count):
            values = rng.integers(100, 300, (side, side), np.uint16)
            for x, y in rng.integers(side - 12, size=(9, 2)).tolist():
                values[y : y + 12, x : x + 12] = 3000
                ids = {"id": len(objects) + 1, "image_id": number, "category_id": 1, "iscrowd": 0}
                outline = [[x, y, x + 12, y, x + 12, y + 12, x, y + 12]]
                objects.append(ids | {"bbox": [x, y, 12, 12], "area": 144, "segmentation": outline})
            values = values if deep else (values >> 4).astype(np.uint8)
            tifffile.imwrite(folder / split / f"{number}.tif", values, tile=(64, 64))
            listed.append(
                {"id": number, "file_name": f"{number}.tif", "width": side, "height": side}
            )
        document = {
            "images": listed,
            "annotations": objects,
            "categories": [{"id": 1, "name": "c"}],
        }
        (folder / f"annotations/instances_{split}.json").write_text(json.dumps(document))
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    data = write_cells(folder / "data", 160)
    launch(
        "-m",
        "maskrcnn_benchmark",
        "train",
        "--data",
        data,
        *words(SETTINGS),
        "OUTPUT_DIR",
        folder / "run",
    )
    return folder / "run"


@pytest.mark.slow
def test_tiny_objects_make_a_run_train_on_windows(tmp_path):
    def planned(side, *more):
        data = tmp_path / str(side)
        data = data if data.exists() else write_cells(data, side, deep=False)
        plan = plan_for_data(data, None, ["MODEL.WEIGHT", "", "OUTPUT_DIR", str(tmp_path), *more])
        return plan.cfg.INPUT.TILE_SCALE, " ".join(plan.notes)

    scale, notes = planned(2000)
    assert scale == 1.7 and "trains on windows" in notes
    assert planned(400)[0] == 0
    for more in (("INPUT.TILE_SCALE", 0), ("INPUT.MIN_SIZE_TEST", 320)):
        scale, notes = planned(2000, *more)
        assert scale == 0 and "INPUT.TILE_SCALE 1.7 would" in notes


def test_windows_find_sparse_objects_and_shrink_huge_ones():
    rule = augmentation(
        load_config(None, words({"INPUT.TILE_SCALE": 1, "INPUT.CROP_SIZE": (64, 64)})), True
    )
    for side in (10, 500):
        boxes = np.array([[3000.0, 100, side, side]])
        drawn = [rule.draw((9000, 9000), np.random.default_rng(seed), boxes) for seed in range(40)]
        assert {view.size for view in drawn} == {(64, 64)}
        whole = [view for view in drawn if view.shows(boxes).all() and view.window[2] > side]
        assert 12 <= len(whole) <= 28


@pytest.mark.slow
def test_two_ranks_share_one_images_tiles_and_score_it_as_its_file(run, maskrcnn, tmp_path):
    code, text = maskrcnn(
        "test", run, "--output", tmp_path, "TEST.IMS_PER_BATCH", 1, "--label-images", 0
    )
    alone, shared = (
        json.loads((f / "inference/val/bbox.json").read_text()) for f in (tmp_path, run)
    )
    assert code == 0 and len(alone) == len(shared) > 10
    np.testing.assert_allclose([r["bbox"] for r in alone], [r["bbox"] for r in shared], atol=0.01)
    file, data = tmp_path / "inference/val/bbox.json", run.parent / "data"
    limit = "TEST.MAX_DETECTIONS", SETTINGS["TEST.MAX_DETECTIONS"]
    code, again = maskrcnn(
        "test", "--results", file, "--data", data, "--output", tmp_path / "again", *limit
    )
    assert code == 0 and "at most 5 detections" in text and "at most 5 detections" in again
    scores = [read_summary(folder)["results"]["val"] for folder in (tmp_path, tmp_path / "again")]
    assert scores[0]["bbox"] == pytest.approx(scores[1]["bbox"])


@pytest.mark.slow
def test_a_run_on_windows_resumes_exactly(run, maskrcnn, tmp_path):
    settings = words(SETTINGS | {"SOLVER.KEEP_CHECKPOINTS": 0})
    command = "train", "--skip-test", "--data", run.parent / "data", *settings, "OUTPUT_DIR"
    assert maskrcnn(*command, tmp_path / "a")[0] == 0
    assert maskrcnn(*command, branch(tmp_path / "a", 2, tmp_path / "b"))[0] == 0
    first, second = final(tmp_path / "a"), final(tmp_path / "b")
    torch.testing.assert_close(first["model"], second["model"], rtol=0, atol=0)
    assert read_summary(tmp_path / "b")["changes"] == []
    assert tuple(second["config"]["INPUT.INTENSITY_RANGE"]) == (100, 3000)


@pytest.mark.slow
def test_the_model_brings_its_range_and_tiles(run, monkeypatch, tmp_path):
    path, detector = run.parent / "data/val/0.tif", Detector.load(run)
    whole = detector.predict(path, 0)
    assert len(whole) > 10 and whole.image.max() == 255
    values = tifffile.imread(path)
    monkeypatch.setattr(images, "_READ_WHOLE", 100)
    for image in (path, values, torch.from_numpy(values.astype(np.float32))):
        np.testing.assert_array_equal(detector.predict(image, 0).boxes, whole.boxes)
    by_window = Detector.load(detector.export(tmp_path / "a.safetensors")).predict(path, 0, True)
    assert by_window.draw().size == (160, 160) and len(by_window.features) == len(by_window) > 10
    assert len(Detector.load(run, tiles=False).predict(path, 0)) == 10
    with pytest.raises(InputError, match="INPUT.INTENSITY_RANGE"):
        detector.predict(values * 20 + 5000)


def test_an_exported_graph_scales_deep_values_as_the_reader_does():
    cfg = load_config(None, ["INPUT.INTENSITY_RANGE", (-0.5, 1.25), "INPUT.TILE_SCALE", 1])
    values = np.random.default_rng(0).uniform(-1, 2, (30, 50, 3)).astype(np.float32)
    values[0, 0] = np.nan
    graph, pixels = Session(resizing_graph(cfg).SerializeToString()), to_rgb(values, (-0.5, 1.25))
    np.testing.assert_array_equal(graph.session.run(["resized"], {"image": values})[0], pixels)
    np.testing.assert_array_equal(graph(pixels)["resized"], pixels)
    cfg.INPUT.TILE_SCALE = 0.43
    assert Session(resizing_graph(cfg).SerializeToString())(pixels)["resized"].shape == (13, 22, 3)
