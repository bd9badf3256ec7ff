"""A Hub detector's whole step is captured, and its padding changes nothing."""

import copy
import math

import pytest
import stand_in
import torch
from captured_steps import (
    ALL_HEADS,
    COUNTS,
    CPU,
    REFINED_BY_MUON,
    assert_same_gradients,
    batch,
    compare_steps,
    load,
    padded,
)
from commands import CHECKOUT, branch, final, launch
from small_hub import MODELS, SIDE

from maskrcnn_benchmark.data.preparation.shapes import write_shapes
from maskrcnn_benchmark.engine.steps.build import build_step
from maskrcnn_benchmark.engine.steps.shapes import ShapeBuckets
from maskrcnn_benchmark.reporting.history import read_summary
from maskrcnn_benchmark.solver import make_optimizer
from maskrcnn_benchmark.utils import comm

pytestmark = pytest.mark.slow

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
TYPES = [name for name in MODELS if name != "detr_timm"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_GPU)])
@pytest.mark.parametrize("name", TYPES)
def test_one_graph_replays_any_number_of_objects(small, name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    device = torch.empty(0, device=device).device
    assert compare_steps(*load(small(name)), COUNTS, device).graph_status().count == 1


def test_a_crowd_gets_a_graph_with_more_slots(small):
    step = compare_steps(*load(small("rt_detr")), [(2, 16), (17, 1), (0, 32)])
    assert [one.batch.targets.labels.shape[1] for one in step.passes.values()] == [16, 32]


@pytest.mark.parametrize("name", ["d_fine", "rf_detr"])
def test_attached_heads_are_captured_too(small, name):
    cfg, model = load(small(name), ALL_HEADS)
    assert len(model.attached.heads) == 3
    assert compare_steps(cfg, model, COUNTS).graph_status().count == 1


@pytest.mark.parametrize("name", ["detr", "d_fine"])
def test_refined_heads_muon_and_partly_labelled_images_are_captured(small, name):
    cfg, model = load(small(name), ALL_HEADS | REFINED_BY_MUON | {"MODEL.KEYPOINT_ON": False})
    step = compare_steps(cfg, model, COUNTS, several_sets=True)
    assert step.graph_status().count == 1
    assert model.attached.heads["mask"].refiner is not None
    assert {group["is_matrix"] for group in step.optimizer.param_groups} == {False, True}


@pytest.fixture
def noise_by_place(monkeypatch):
    """Random numbers that follow from their place, so that longer tensors begin alike."""

    def by_place(shape, first=0):
        places = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
        return sum(place * math.sqrt(p) for place, p in zip(places[first:], (2, 3, 5))) % 1

    monkeypatch.setattr(torch, "rand_like", lambda x, **_: by_place(x.shape))
    monkeypatch.setattr(
        torch, "randint_like", lambda x, n: (by_place(x.shape) * 7 % 1 * n).long().to(x)
    )
    monkeypatch.setattr(torch, "rand", lambda *shape, **_: by_place(shape, first=1))


@pytest.mark.parametrize("name", ["detr", "rt_detr", "d_fine", "deimv2", "rf_detr_seg"])
def test_padding_changes_nothing(small, name, noise_by_place):
    """Without padding, the losses are those that `test_equality` compares with transformers'."""
    cfg, compact = load(small(name), {"MODEL.ROI_HEADS.PADDING": "drop"})
    wide = copy.deepcopy(compact)
    wide.padding = "keep"
    for counts in COUNTS:
        images, targets = batch(cfg, counts)
        slots = ShapeBuckets(())
        losses = []
        for model, given in (
            (wide, padded(images, targets, slots, leftovers=batch(cfg, (20, 20)))),
            (compact, targets),
        ):
            model.zero_grad()
            torch.manual_seed(0)
            losses.append(model(images, given))
            sum(losses[-1].values()).backward()
        torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-6)
        assert_same_gradients(wide, compact, 1e-3)


def test_the_summary_has_the_reason_where_nothing_is_captured(small, monkeypatch):
    def reason(name, settings=None):
        cfg, model = load(small(name), settings)
        with stand_in.installed():
            step = build_step(cfg, model, make_optimizer(cfg, model), CPU, None)
        return step.graph_status().reason

    assert "has no fixed input size" in reason("detr", {"INPUT.FIXED_SIZE": ()})
    assert "PADDING" in reason("rf_detr", {"MODEL.ROI_HEADS.PADDING": "drop"})
    monkeypatch.setattr(comm, "get_world_size", lambda: 2)
    assert "share the number of DEIMv2's matches" in reason("deimv2")


def test_a_whole_run_is_captured_and_resumes(maskrcnn, small, tmp_path):
    write_shapes(tmp_path / "data", 8, 2, SIDE)
    words = ["train", "--data", tmp_path / "data", "MODEL.WEIGHT", small("rf_detr"), "SEED", 1]
    words += ["SOLVER.MAX_ITER", 4, "SOLVER.CHECKPOINT_PERIOD", 2, "SOLVER.EVALUATIONS", 0]
    words += ["MODEL.ROI_HEADS.PADDING", "keep", "SOLVER.COMPILE", True, "DTYPE", "bfloat16"]
    words += ["MODEL.HEADS.CHANNELS", 8, "DATALOADER.NUM_WORKERS", 0, "SOLVER.IMS_PER_BATCH", 2]
    with stand_in.installed():
        code, said = maskrcnn(*words, "OUTPUT_DIR", run := tmp_path / "run")
        assert code == 0 and "is not compiled" in said, said
        code, said = maskrcnn(*words, "OUTPUT_DIR", again := branch(run, 2, tmp_path / "again"))
        assert code == 0 and "Resuming after step 2" in said, said
    graphs = read_summary(run)["graphs"]
    assert graphs["captured"] and graphs["update"], graphs
    torch.testing.assert_close(final(again)["model"], final(run)["model"], rtol=0, atol=1e-7)


def test_two_ranks(small):
    names = ["detr", "rt_detr", "rt_detr_v2", "d_fine", "lw_detr", "rf_detr_seg"]
    printed = launch(CHECKOUT / "tests/captured_steps.py", *map(small, names))
    assert printed.count("equal") == 2 * len(names)
