"""What fine-tuning on a GPU spares: padding, waiting for checkpoints, and waiting for images."""

import itertools
import json
import math
import threading
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from tiny import tiny_config, tiny_data

from maskrcnn_benchmark.data import make_data_loader
from maskrcnn_benchmark.engine.hooks import saving
from maskrcnn_benchmark.engine.steps.shapes import ShapeBuckets
from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.runs import recipe
from maskrcnn_benchmark.utils.threads import in_thread

pytestmark = pytest.mark.slow


@pytest.fixture
def planned(monkeypatch, tmp_path):
    """A function that gives the config of `train --data` on a machine with a large GPU."""

    def plan(data, *overrides):
        stand_ins = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "get_device_properties": lambda _: SimpleNamespace(total_memory=80 * 2**30),
        }
        settings = ["MODEL.DEVICE", "cuda", "MODEL.WEIGHT", "", "OUTPUT_DIR", str(tmp_path / "run")]
        with monkeypatch.context() as patch:
            for name, stand_in in stand_ins.items():
                patch.setattr(torch.cuda, name, stand_in)
            return recipe.plan_for_data(data, overrides=[*settings, *overrides]).cfg

    return plan


def write_data(folder, size, boxes):
    """Write one image of this size for each split. Each of the `boxes` has a class of its own."""
    (folder / "annotations").mkdir(parents=True)
    for shade, split in enumerate(("train", "val")):
        (folder / split).mkdir()
        Image.new("L", size, 200 * shade).save(folder / split / "a.png")
        numbers = range(1, len(boxes) + 1)
        content = {
            "images": [{"id": 1, "file_name": "a.png", "width": size[0], "height": size[1]}],
            "annotations": [
                {"id": n, "image_id": 1, "category_id": n, "bbox": boxes[n - 1]} for n in numbers
            ],
            "categories": [{"id": n, "name": f"class {n}"} for n in numbers],
        }
        (folder / f"annotations/instances_{split}.json").write_text(json.dumps(content))
    return folder


SMALL, WIDE = [10, 10, 100, 100], [0, 0, 590, 100]


@pytest.mark.parametrize(
    ("size", "boxes", "overrides", "crop"),
    [
        ((600, 400), [SMALL], [], (800, 800)),
        ((400, 600), [SMALL], [], (800, 800)),
        ((1333, 400), [SMALL], [], (800, 416)),
        ((600, 400), [SMALL], ["INPUT.MIN_SIZE_TRAIN", "[480]"], (480, 480)),
        ((600, 400), [*[SMALL] * 10, WIDE], [], ()),
        ((600, 400), [SMALL], ["INPUT.CROP_SIZE", "[]"], ()),
        ((600, 400), [SMALL], ["INPUT.SCALE_JITTER", "[1, 1]"], ()),
    ],
    ids=["wide", "tall", "panorama", "given size", "one long class", "no crop", "no jitter"],
)
def test_images_are_cropped_if_their_objects_fit(planned, tmp_path, size, boxes, overrides, crop):
    cfg = planned(write_data(tmp_path / "data", size, boxes), *overrides)
    assert tuple(cfg.INPUT.CROP_SIZE) == crop


def padding(cfg):
    """The share of padding in 200 captured steps, with the one shape each way of a short run."""
    loader = make_data_loader(cfg.replaced({"MODEL.DEVICE": "cpu", "SEED": 0, "OUTPUT_DIR": ""}))
    batches = list(itertools.islice(loader.shares_of_all_ranks(), 200))
    frames = [loader.source.frame(batch) for batch in batches]
    buckets = ShapeBuckets.fitted(frames, 1, 0)
    loader.source.size_divisible = 0
    shown = sum(math.prod(loader.source.frame([item])) for batch in batches for item in batch)
    padded = sum(math.prod(buckets(*frame)) for frame in frames) * loader.batch_size
    return 1 - shown / padded, buckets.frames


def test_the_balloons_are_padded_little_and_to_one_shape(planned, shared):
    balloons = shared("data/balloon")
    share, frames = padding(planned(balloons))
    assert share < 0.12 and frames == ((800, 800),)
    assert padding(planned(balloons, "INPUT.CROP_SIZE", "[]"))[0] > 0.28


@pytest.mark.parametrize(
    ("cores", "ranks", "overrides", "workers"),
    [(2, 1, [], 4), (24, 2, [], 11), (128, 1, [], 16), (24, 1, ["DATALOADER.NUM_WORKERS", "2"], 2)],
)
def test_workers_follow_the_cores(planned, tmp_path, monkeypatch, cores, ranks, overrides, workers):
    monkeypatch.setattr(recipe, "_usable_cores", lambda: cores)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    cfg = planned(write_data(tmp_path / "data", (600, 400), [SMALL]), *overrides)
    assert workers == cfg.DATALOADER.NUM_WORKERS


def test_only_the_writer_waits_for_a_checkpoints_copy(tmp_path, monkeypatch):
    waits = []

    def wait():
        is_written = (tmp_path / "run/model_0000001.pth").exists()
        waits.append((threading.current_thread() is threading.main_thread(), is_written))

    monkeypatch.setattr(saving, "mark_queue", lambda _: wait)
    settings = {"SOLVER.MAX_ITER": 2, "SOLVER.CHECKPOINT_PERIOD": 1, "DATASETS.TEST": ()}
    settings = tiny_data(tmp_path / "data", 2, 1) | settings | {"OUTPUT_DIR": str(tmp_path / "run")}
    train(tiny_config(settings=settings), 0, False, True)
    assert waits == [(False, False), (False, True)]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_snapshot_holds_one_steps_state_while_the_gpu_lags():
    state = {name: torch.zeros(2**22, device="cuda") for name in ("weight", "momentum")}
    saving.snapshot(state)  # Pinning new memory may wait for the GPU, and this is reused.
    torch._foreach_add_(list(state.values()), 1)  # So may loading a kernel.
    torch.cuda._sleep(10**9)
    torch._foreach_add_(list(state.values()), 1)
    copying = in_thread(saving.start_snapshot(state))
    assert not torch.cuda.current_stream().query()
    torch._foreach_add_(list(state.values()), 1)
    assert all(copy.is_pinned() and (copy == 2).all() for copy in copying.result().values())
