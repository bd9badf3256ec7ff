"""detectron2's weights in every command."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from commands import branch, final, python
from tiny import tiny_config

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.config.detectron2 import zoo
from maskrcnn_benchmark.data.catalog import build_datasets
from maskrcnn_benchmark.data.preparation.shapes import CLASS_NAMES, write_shapes
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer
from maskrcnn_benchmark.weights.importers import detectron2
from maskrcnn_benchmark.weights.sources import read_source

NAMES = ("star", "a", "b", "circle", "c")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_shapes(folder := tmp_path_factory.mktemp("shapes"), 4, 2)
    return folder


@pytest.mark.slow
def test_the_recorded_numbers(shared):
    assert " 0 failed" in python(shared("detectron2/check.py"))


@pytest.mark.slow
def test_a_checkpoint_finds_its_config_and_takes_names(maskrcnn, their_run, data, tmp_path):
    words = {"MODEL.CLASS_NAMES": NAMES, "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.3}
    for model in (their_run, their_run / "model_final.pth"):
        detector = Detector.load(model, words)
        assert (tuple(detector.class_names), detector.cfg.MODEL.ROI_HEADS.SCORE_THRESH) == (
            NAMES,
            0.3,
        )
    with pytest.raises(InputError, match="gives 4 classes, but the model has 5"):
        Detector.load(their_run, {"MODEL.CLASS_NAMES": str(data)})
    with pytest.raises(InputError, match="no place for .*later"):
        Detector.load(their_run, {"MODEL.ROI_HEADS.NAME": "StandardROIHeads"})
    pairs = [word for pair in words.items() for word in pair]
    code, said = maskrcnn("test", their_run / "model_final.pth", "--data", data, *pairs)
    assert code == 0 and (their_run / "scores_1/summary.json").is_file(), said
    code, said = maskrcnn("test", their_run)
    assert code == 2 and "'shapes_val'" in said and "--data" in said


@pytest.mark.slow
def test_its_run_folder_is_never_overwritten(maskrcnn, their_run, data):
    before = (their_run / "model_final.pth").read_bytes()
    words = ["--config-file", their_run / "config.yaml", "OUTPUT_DIR", their_run]
    for more in ([], ["--data", data]):
        code, said = maskrcnn("train", *more, *words, "SOLVER.MAX_ITER", 1)
        assert code == 2 and "would be overwritten" in said, said
    assert (their_run / "model_final.pth").read_bytes() == before


@pytest.mark.slow
def test_fine_tuning_takes_its_architecture_and_rows(maskrcnn, their_run, data, tmp_path):
    words = ["MODEL.WEIGHT", their_run / "model_final.pth", "MODEL.CLASS_NAMES", NAMES]
    words += ["SOLVER.MAX_ITER", 1, "SOLVER.BASE_LR", 0, "OUTPUT_DIR", run := tmp_path / "run"]
    code, said = maskrcnn("train", "--data", data, *words)
    assert code == 0 and "Rows kept by name: circle, star" in said, said
    old, new = final(their_run)["model"], final(run)["model"]
    rows = new["roi_heads.box.later.1.predictor.cls_score.weight"]
    assert torch.equal(
        rows[[0, 1, 4]], old["roi_heads.box_predictor.2.cls_score.weight"][[5, 3, 0]]
    )
    assert torch.equal(new["backbone.fpn.fpn_layer1.weight"], old["backbone.fpn_output2.weight"])
    assert tuple(Detector.load(run).class_names) == CLASS_NAMES
    assert "already complete" in maskrcnn("train", "--data", data, *words)[1]


@pytest.mark.slow
def test_a_config_trains_on_named_data(maskrcnn, recorded, case, data, tmp_path, monkeypatch):
    (coco := tmp_path / "sets/coco/annotations").mkdir(parents=True)
    for split in ("train", "val"):
        (coco.parent / f"{split}2017").symlink_to(data / split)
        (coco / f"instances_{split}2017.json").symlink_to(
            data / f"annotations/instances_{split}.json"
        )
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path / "sets"))
    file = recorded["write_configs"](case("retinanet_r50_fpn"), tmp_path)
    words = [
        "--config-file",
        file,
        "MODEL.WEIGHTS",
        "",
        "SOLVER.MAX_ITER",
        2,
        "SOLVER.BASE_LR",
        1e-5,
    ]
    words += ["SOLVER.IMS_PER_BATCH", 2, "INPUT.MIN_SIZE_TRAIN", (96,)]
    named = ["DATASETS.TRAIN", ("coco_2017_train",), "DATASETS.TEST", ("coco_2017_val",)]
    named += ["MODEL.RETINANET.NUM_CLASSES", 4]
    for number, more in enumerate((named, ["--data", data])):
        code, said = maskrcnn("train", *words, "OUTPUT_DIR", run := tmp_path / str(number), *more)
        assert code == 0, said
        assert final(run)["config"]["MODEL.RETINANET.NUM_CLASSES"] == 5
        assert final(run)["model"]["rpn.mean_positives"] != 100


@pytest.mark.slow
def test_an_exported_file_keeps_its_rules(maskrcnn, their_run, recorded, tmp_path):
    code, said = maskrcnn("export", their_run, "--output", file := tmp_path / "model.onnx")
    assert code == 0, said
    image = recorded["make_image"](0, 260, 200)
    eager, exported = (Detector.load(model).predict(image, 0) for model in (their_run, file))
    np.testing.assert_allclose(exported.boxes, eager.boxes, atol=0.1)
    assert eager.masks.any() and (exported.masks != eager.masks).sum() <= 1e-3 * eager.masks.sum()


@pytest.mark.slow
def test_results_lose_the_half_pixel_of_keypoints(recorded, case, tmp_path):
    people = case("keypoint_r50_fpn")
    recorded["write_zoo_file"](file := tmp_path / "model.pkl", recorded["make_state"](people))
    detector = Detector.load(file, config_file=recorded["write_configs"](people, tmp_path))
    found = detector.predict(recorded["make_image"](0, 260, 200), 0)
    written = np.reshape([one["keypoints"] for one in found.to_coco()], found.keypoints.shape)
    np.testing.assert_allclose(written[..., :2], found.keypoints[..., :2] - 0.5, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["", "cut short", "other content"])
def test_a_download_is_verified(recorded, case, tmp_path, monkeypatch, fault):
    state = recorded["make_state"](case("mask_r50_fpn"))
    for leaf in ("weight", "bias"):
        rows = state[key := f"roi_heads.box_predictor.cls_score.{leaf}"]
        state[key] = np.zeros((81, *rows.shape[1:]), np.float32)
    recorded["write_zoo_file"](file := tmp_path / "served.pkl", state)
    content, name = file.read_bytes(), "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x"
    digest = hashlib.md5(content + b"x" * (fault == "other content")).hexdigest()[:6]
    monkeypatch.setitem(zoo._table("models"), name, [f"1/model_final_{digest}.pkl"])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            assert self.path == f"/{name}/1/model_final_{digest}.pkl"
            self.send_response(200)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content[: len(content) // (2 if fault == "cut short" else 1)])

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MASKRCNN_DETECTRON2_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("TORCH_MODEL_ZOO", str(cache := tmp_path / "cache"))
        try:
            if fault:
                with pytest.raises(
                    InputError, match="MD5" if "other" in fault else "Cannot download"
                ):
                    read_source(zoo.SCHEME + name, None)
                assert not list(cache.glob("model_*"))
                return
            for source in (name, f"{name}/1/model_final_{digest}.pkl"):
                read = read_source(zoo.SCHEME + source, None)
                assert (read["class_names"][-1], read["class_ids"][-1]) == ("toothbrush", 90)
                assert read["own_settings"]["SOLVER.MAX_ITER"] == 270_000
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "names", [("gamma", "beta", "running_mean", "running_var"), ("s", "b", "rm", "riv")]
)
def test_backbones_keep_their_statistics(names, tmp_path, monkeypatch):
    blobs = {f"res2_0_branch2a_bn_{name}": np.full(2, n + 2.0) for n, name in enumerate(names)}
    monkeypatch.setattr(detectron2, "read_url", lambda url, apart: {"model": blobs})
    read = read_source("detectron2://ImageNetPretrained/FAIR/X-101-32x8d.pkl", None)
    leaves = ("weight", "bias", "running_mean", "running_var")
    assert [read["model"][f"layer1.0.bn1.{leaf}"][0] for leaf in leaves] == [2, 3, 4, 5]
    wanted = {"MODEL.FROZEN_BN_EPS": 1e-5, "MODEL.RESNETS.STRIDE_IN_1X1": False}
    assert wanted.items() <= read["conventions"].items()


@pytest.mark.slow
def test_a_data_sets_classes_follow_their_ids(their_run, tmp_path):
    write_shapes(tmp_path / "own", 2, 1)
    for file in (tmp_path / "own/annotations").iterdir():
        content = json.loads(file.read_text())
        content["categories"].insert(0, {"id": 9, "name": "last"})
        file.write_text(json.dumps(content))
    detector = Detector.load(their_run, {"MODEL.CLASS_NAMES": str(tmp_path / "own")})
    assert detector.class_names == [*CLASS_NAMES, "last"]
    detector.cfg.defrost()
    detector.cfg.DATASETS.TEST = (str(tmp_path / "own/annotations/instances_val.json"),)
    assert build_datasets(detector.cfg, False)[0].classes == detector.classes


@pytest.mark.slow
def test_a_stray_key_of_ours_does_not_hide_their_config(their_run, tmp_path):
    (folder := tmp_path / "copy").mkdir()
    (folder / "model_final.pth").write_bytes((their_run / "model_final.pth").read_bytes())
    text = (their_run / "config.yaml").read_text()
    (folder / "config.yaml").write_text(f"{text}\nMODEL.WEIGHT: start.pkl\n")
    assert Detector.load(folder).cfg.MODEL.RULES == "detectron2"
    (folder / "config.yaml").write_text("MODEL: {WEIGHT: start.pkl}")
    with pytest.raises(InputError, match="config.yaml is not that project's config"):
        Detector.load(folder)


@pytest.mark.slow
def test_our_checkpoints_ignore_a_config_beside_them(their_run):
    cfg = tiny_config()
    DetectronCheckpointer(cfg, build_detection_model(cfg), save_dir=their_run).save("own")
    assert Detector.load(their_run / "own.pth").cfg.MODEL.RULES == "original"


@pytest.mark.slow
def test_weights_alone_start_a_run_that_resumes(maskrcnn, their_run, data, tmp_path):
    words = ["MODEL.WEIGHT", their_run / "model_final.pth", "SOLVER.IMS_PER_BATCH", 1, "SEED", 0]
    words += [
        "DATASETS.TRAIN",
        (str(data / "annotations/instances_train.json"),),
        "DATASETS.TEST",
        (),
    ]
    words += ["SOLVER.MAX_ITER", 2, "SOLVER.CHECKPOINT_PERIOD", 1, "INPUT.MIN_SIZE_TRAIN", (96,)]
    assert maskrcnn("train", *words, "OUTPUT_DIR", run := tmp_path / "run")[0] == 0
    code, said = maskrcnn(
        "train", *words, "OUTPUT_DIR", again := branch(run, 1, tmp_path / "again")
    )
    assert code == 0 and final(again)["config"]["MODEL.CASCADE_ON"], said
    torch.testing.assert_close(final(again)["model"], final(run)["model"], rtol=0, atol=0)
