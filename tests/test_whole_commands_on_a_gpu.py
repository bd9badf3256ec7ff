"""Whole runs on a GPU. Each also runs on the CPU with the stand-in graph, which checks the test."""

import numpy as np
import pytest
import stand_in
import torch
import torch.distributed as dist
from commands import final, rows
from PIL import Image
from tiny import THIN, tiny_config, words

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.engine import distributed
from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.export.checking import textured
from maskrcnn_benchmark.layers.convolution import conv_block
from maskrcnn_benchmark.layers.norm import FrozenBatchNorm2d
from maskrcnn_benchmark.reporting.history import read_summary

pytestmark = pytest.mark.slow

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU)])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with stand_in.installed():
        yield request.param


def assert_captured(folder):
    summary = read_summary(folder)
    assert summary["operators"] == "native"
    assert summary["graphs"]["captured"] and summary["graphs"]["update"], summary["graphs"]


def test_a_model_of_muon_predicts_as_on_the_cpu_whole_and_in_tiles(device, shapes, tmp_path):
    settings = {"MODEL.DEVICE": device, "SOLVER.OPTIMIZER": "muon", "OUTPUT_DIR": str(tmp_path)}
    train(tiny_config(settings=shapes | settings | {"MODEL.ROI_HEADS.PADDING": "keep"}), 0, False)
    assert_captured(tmp_path)
    image = textured(120, 200)
    for tiles in (False, True):
        found, wanted = (
            Detector.load(tmp_path, device=name, tiles=tiles).predict(image, 0)[:5]
            for name in (device, "cpu")
        )
        assert len(wanted) == 5
        np.testing.assert_allclose(found.scores, wanted.scores, atol=1e-3)
        np.testing.assert_allclose(found.areas.sum(), wanted.areas.sum(), rtol=0.05)


def test_a_classifier_is_captured_and_learns(device, tmp_path, maskrcnn):
    rng = np.random.default_rng(0)
    for split in ("train", "test"):
        for channel, name in enumerate(("red", "green", "blue")):
            (folder := tmp_path / "data" / split / name).mkdir(parents=True)
            for number in range(8):
                pixels = rng.integers(128, size=(32, 32, 3), dtype=np.uint8)
                pixels[..., channel] += 120
                Image.fromarray(pixels).save(folder / f"{number}.png")
    settings = {"SEED": 0, "MODEL.DEVICE": device, "MODEL.SPEEDY.WIDTHS": (8, 8, 16)}
    settings |= {"SOLVER.IMS_PER_BATCH": 12, "SOLVER.MAX_ITER": 30, "SOLVER.BASE_LR": 0.02}
    settings |= {"SOLVER.EMA_DECAY": 0.9, "SOLVER.WEIGHT_DECAY": 0.01, "OUTPUT_DIR": tmp_path / "a"}
    command = ["train", "--config-file", "pretrain/cifar10_speedrun", "--data", tmp_path / "data"]
    code, said = maskrcnn(*command, *words(settings))
    assert code == 0, said
    assert_captured(tmp_path / "a")
    assert read_summary(tmp_path / "a")["results"]["test"]["classification"]["top1"] > 0.9


@pytest.mark.parametrize("name", ["detr", "rt_detr", "d_fine", "rf_detr_seg"])
def test_a_hub_detector_trains_in_bfloat16(name, device, shapes, tmp_path, maskrcnn):
    """transformers hooks RF-DETR's backbone, but that does not keep its step eager."""
    from small_hub import save_small

    settings = {key: THIN[key] for key in THIN if key.startswith(("SEED", "SOLVER", "DATALOADER"))}
    settings |= {"MODEL.WEIGHT": save_small(name, tmp_path / "start"), "MODEL.DEVICE": device}
    settings |= {"DTYPE": "bfloat16", "OUTPUT_DIR": tmp_path / "run"}
    settings |= {"MODEL.ROI_HEADS.PADDING": "keep"}
    code, said = maskrcnn("train", "--data", shapes["DATASETS.TRAIN"][0], *words(settings))
    assert code == 0 and "in bfloat16" in said, said
    assert len(rows(tmp_path / "run")) == 4
    assert all(tensor.isfinite().all() for tensor in final(tmp_path / "run")["model"].values())
    if name == "detr":
        assert "no fixed input size" in read_summary(tmp_path / "run")["graphs"]["reason"]
    else:
        assert_captured(tmp_path / "run")


def test_a_compiled_convolution_equals_the_fused_one(device):
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(16, 16, 3, padding=1, bias=False).to(device)
    norm = FrozenBatchNorm2d(16).to(device)
    x = torch.randn(2, 16, 9, 9, device=device)

    def block(x):
        return conv_block(x, conv, norm, residual=x, relu=True)

    compiled = torch.compile(block, backend="inductor" if x.is_cuda else "aot_eager")
    found, wanted = (
        (y, torch.autograd.grad(y.square().sum(), conv.weight)) for y in (compiled(x), block(x))
    )
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)


def test_a_channel_works_beside_the_training_group(device, tmp_path, monkeypatch):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        monkeypatch.setattr(distributed.comm, "get_world_size", lambda: 2)  # Or none is opened.
        channel = distributed.Channel("test")
        monkeypatch.undo()
        dist.all_reduce(gradient := torch.ones(4, device=device))
        assert dist.get_backend(channel._group) == "gloo"
        assert channel.gather("a") == ["a"] and channel.maximum(3) == 3
        assert gradient.tolist() == [1] * 4
    finally:
        dist.destroy_process_group()
