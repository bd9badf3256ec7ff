"""Scripts written for the original and its forks."""

import json

import numpy as np
import pytest
import torch
from commands import CHECKOUT, rows
from tiny import THIN, tiny_config, words

from maskrcnn_benchmark import amp
from maskrcnn_benchmark.data import make_data_loader
from maskrcnn_benchmark.engine.inference import inference
from maskrcnn_benchmark.engine.trainer import do_train
from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.solver import make_lr_scheduler, make_optimizer
from maskrcnn_benchmark.utils.checkpoint import DetectronCheckpointer
from maskrcnn_benchmark.utils.devices import deterministic
from maskrcnn_benchmark.utils.imports import import_file

MASK, RETINA = "e2e_mask_rcnn_R_18_FPN_1x", "retinanet/retinanet_R-50-FPN_1x"


def script(shapes, folder):
    cfg = tiny_config(MASK, shapes | {"OUTPUT_DIR": str(folder)})
    cfg.freeze()
    torch.manual_seed(0)
    model = build_detection_model(cfg)
    optimizer = make_optimizer(cfg, model)
    scheduler = make_lr_scheduler(cfg, optimizer)
    checkpointer = DetectronCheckpointer(cfg, model, optimizer, scheduler, cfg.OUTPUT_DIR, True)
    return cfg, model, make_data_loader(cfg), (optimizer, scheduler, checkpointer, "cpu", 100)


@pytest.mark.slow
def test_both_signatures_train_alike_and_validation_changes_nothing(shapes, tmp_path):
    cfg, first, loader, solver = script(shapes, tmp_path / "a")
    validation = make_data_loader(cfg, is_train=False, is_for_period=True)
    assert do_train(cfg, first, loader, validation, *solver, 2, {"iteration": 0}) is None
    _, second, loader, solver = script(shapes, tmp_path / "b")
    arguments = {"iteration": 0}
    assert do_train(second, loader, *solver, arguments) is None
    assert arguments["iteration"] == 4 == loader.iters_per_epoch
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    checked = rows(tmp_path / "a", "validation/loss")
    assert [row["iteration"] for row in checked] == [2, 4]
    assert 0 < checked[0]["validation/loss_mask"] < checked[0]["validation/loss"]


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "stopped", "steps"), [(1, True, 2), (9, False, 4)])
@pytest.mark.parametrize("fork", ["reference", "nvidia"])
def test_callbacks_count_from_zero_and_stop_the_run(shapes, tmp_path, stop, stopped, steps, fork):
    cfg, model, loader, solver = script(shapes, tmp_path)
    seen = []

    def end(iteration):
        seen.append(iteration)
        model.eval()
        return iteration == stop

    more = (lambda iteration: None, end) if fork == "reference" else (False, cfg, None, end, True)
    assert do_train(model, loader, *solver, {"iteration": 0}, *more) is stopped
    assert seen == list(range(steps))
    assert torch.load(tmp_path / "model_final.pth")["iteration"] == steps


def test_amp_gives_true_gradients_and_skips_overflows():
    model = torch.nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    model, optimizer = amp.initialize(model, optimizer, opt_level="O1")
    before = model.weight.detach().clone()
    for factor, change in [(1e6, 0), (2**-6, 2**-5)]:
        optimizer.zero_grad()
        for _ in range(2):
            output = model(torch.ones(1, 2))
            with amp.scale_loss(output.sum() * factor, optimizer) as scaled:
                scaled.backward()
        optimizer.step()
        torch.testing.assert_close(before - model.weight, torch.full((1, 2), float(change)))
    assert output.dtype == torch.float16


@pytest.mark.slow
def test_amp_and_do_train_scale_once(shapes, tmp_path):
    _, model, loader, solver = script(shapes, tmp_path)
    amp.initialize(model, solver[0], opt_level="O1")
    do_train(model, loader, *solver, {"iteration": 0})
    assert json.loads((tmp_path / "summary.json").read_text())["dtype"] == "float16"
    assert rows(tmp_path)[-1]["loss"] < 2 * rows(tmp_path)[0]["loss"]


@pytest.mark.slow
def test_the_forks_flags(shapes, tmp_path, maskrcnn):
    flags = "--skip-test", "--amp", "--max_steps", 1, "--skip_checkpoint"
    settings = words(THIN | shapes | {"OUTPUT_DIR": tmp_path})
    copy = tmp_path / "dllogger.out"
    assert (
        maskrcnn("train", "--config-file", MASK, *flags, "--json-summary", copy, *settings)[0] == 0
    )
    summary = json.loads(copy.read_text())
    assert (summary["iteration"], summary["dtype"]) == (1, "float16")
    assert not list(tmp_path.glob("*.pth"))


def predictions(cfg, model, folder, settings):
    cfg = cfg.clone()
    cfg.merge_from_other_cfg({f"TEST.BBOX_AUG.{key}": value for key, value in settings.items()})
    (loader,) = make_data_loader(cfg, is_train=False)
    tasks = ("bbox", "segm")[: 1 + cfg.MODEL.MASK_ON]
    inference(model, loader, "val", tasks, bbox_aug=bool(settings), output_folder=folder)
    return torch.load(folder / "predictions.pth", weights_only=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", [MASK, RETINA])
def test_merged_views(shapes, tmp_path, name):
    everything = {"MODEL.RETINANET.INFERENCE_TH": 0, "INPUT.MIN_SIZE_TEST": 128}
    cfg = tiny_config(name, shapes | everything)
    torch.manual_seed(0)
    model = build_detection_model(cfg)
    plain = predictions(cfg, model, tmp_path, {})
    repeated = predictions(cfg, model, tmp_path, {"ENABLED": True, "SCALES": [128]})
    for found, expected in zip(repeated, plain, strict=True):
        assert len(expected) > 0
        torch.testing.assert_close(found.bbox, expected.bbox, atol=0.01, rtol=0)
    several = {"ENABLED": True, "H_FLIP": True, "SCALES": [64], "SCALE_H_FLIP": True}
    for found, fewer in zip(predictions(cfg, model, tmp_path, several), plain, strict=True):
        assert found.size == (128, 128) and found.fields() == fewer.fields()
        assert found.get_field("scores").max() >= fewer.get_field("scores").max() - 1e-5


@pytest.mark.slow
def test_mirrored_views_make_detections_symmetric(shapes):
    from maskrcnn_benchmark.predicting.predictor import Predictor

    views = {"TEST.BBOX_AUG.ENABLED": True, "TEST.BBOX_AUG.H_FLIP": True}
    cfg = tiny_config(MASK, views)
    torch.manual_seed(0)
    predict = Predictor(cfg, build_detection_model(cfg))
    image = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    found, mirrored = predict(image), predict(image[:, ::-1]).transpose(0)
    assert len(found) > 0
    torch.testing.assert_close(found.bbox, mirrored.bbox, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_the_demo_class(shapes, tmp_path):
    cfg = tiny_config(MASK, shapes | {"OUTPUT_DIR": str(tmp_path), "SOLVER.MAX_ITER": 1})
    train(cfg, 0, False, skip_test=True)
    kind = import_file("predictor", CHECKOUT / "demo/predictor.py").COCODemo
    image = np.random.default_rng(0).integers(256, size=(90, 120, 3), dtype=np.uint8)
    demo = kind(cfg, confidence_threshold=0.0)
    found = demo.compute_prediction(image)
    assert found.size == (120, 90) and found.get_field("mask").shape == (10, 1, 90, 120)
    assert len(kind.CATEGORIES) == 81 and demo.CATEGORIES[1] == "circle"
    assert demo.transforms(image).shape == (3, 64, 85)
    assert (demo.run_on_opencv_image(image) != image).any()
    heat = kind(cfg, 0.0, show_mask_heatmaps=True, min_image_size=96).run_on_opencv_image(image)
    assert heat.shape == image.shape and (heat != image).any() and heat.std() > 0


@pytest.mark.slow
def test_do_train_counts_epochs_as_train_does(shapes, tmp_path):
    settings = {"SOLVER.MAX_EPOCHS": 2, "SOLVER.WARMUP_EPOCHS": 1, "SOLVER.LR_SCHEDULE": "cosine"}
    cfg = tiny_config(MASK, shapes | settings | {"OUTPUT_DIR": tmp_path / "train"})
    train(cfg, 0, False, True)
    model = build_detection_model(cfg)
    optimizer = make_optimizer(cfg, model)
    scheduler = make_lr_scheduler(cfg, optimizer)
    checkpointer = DetectronCheckpointer(cfg, model, optimizer, scheduler, tmp_path / "script")
    do_train(model, make_data_loader(cfg), optimizer, scheduler, checkpointer, "cpu", 100, {})
    steps = np.arange(8)
    wanted = 0.001 * np.minimum(1 / 3 + steps / 6, 1) * (1 + np.cos(np.pi * steps / 8)) / 2
    for folder in "train", "script":
        assert [row["lr"] for row in rows(tmp_path / folder)] == pytest.approx(wanted)


@pytest.mark.parametrize(("on", "warn_only"), [(False, False), (True, False), (True, True)])
def test_a_deterministic_block_keeps_the_callers_choice(on, warn_only):
    torch.use_deterministic_algorithms(on, warn_only=warn_only)
    try:
        with deterministic():
            assert torch.is_deterministic_algorithms_warn_only_enabled() == (warn_only or not on)
        assert torch.are_deterministic_algorithms_enabled() == on
        assert torch.is_deterministic_algorithms_warn_only_enabled() == warn_only
    finally:
        torch.use_deterministic_algorithms(False)
