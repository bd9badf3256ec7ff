"""Each size of a Hub detector is fine-tuned at its authors' rates, and with their dropout."""

import pytest
from small_hub import save_small
from tiny import tiny_data, words

from maskrcnn_benchmark.config.settings import Request
from maskrcnn_benchmark.modeling.hub.rates import authors_rates
from maskrcnn_benchmark.runs.recipe import plan_for_data
from maskrcnn_benchmark.runs.train import start_run

FACTOR = "SOLVER.BACKBONE_LR_FACTOR"


def resnet(layer_type, depths):
    return {"model_type": "rt_detr_resnet", "layer_type": layer_type, "depths": depths}


@pytest.mark.parametrize(
    "kind, body, factor",
    [
        ("d_fine", {"stem_channels": [3, 16, 16]}, 0.5),
        ("d_fine", {"stem_channels": [3, 24, 32]}, 0.1),
        ("d_fine", {"stem_channels": [3, 32, 48]}, 0.05),
        ("d_fine", {"stem_channels": [3, 32, 64]}, 0.01),
        ("rt_detr_v2", resnet("basic", [2, 2, 2, 2]), 1),
        ("rt_detr_v2", resnet("basic", [3, 4, 6, 3]), 0.5),
        ("rt_detr_v2", resnet("bottleneck", [3, 4, 6, 3]), 0.1),
        ("rt_detr_v2", resnet("bottleneck", [3, 4, 23, 3]), 0.01),
        ("rt_detr", resnet("basic", [2, 2, 2, 2]), 0.1),
        ("rt_detr", resnet("bottleneck", [3, 4, 23, 3]), 0.01),
        ("deimv2", {"stem_channels": [3, 16, 16]}, 0.5),
        ("deimv2", {"hidden_size": 192}, 0.05),
        ("deimv2", {"hidden_size": 384}, 0.025),
        ("deimv2", {"hidden_size": 384, "use_gated_mlp": True}, 0.02),
        ("rf_detr", {"num_hidden_layers": 12, "out_indices": [2, 5, 8, 11]}, 0.735),
        ("rf_detr", {"num_hidden_layers": 12, "out_indices": [3, 6, 9, 12]}, 0.588),
    ],
)
def test_the_bodys_rate_follows_its_size(kind, body, factor):
    assert authors_rates({"model_type": kind, "backbone_config": body})[FACTOR] == factor


@pytest.mark.parametrize(
    "body, decoder, layers, components",
    [(192, 256, 0.8, 0.7), (384, 256, 0.7, 0.7), (384, 384, 0.7, 0.5), (768, 384, 0.75, 0.5)],
)
def test_lw_detrs_decays_follow_its_size(body, decoder, layers, components):
    about = {"model_type": "lw_detr", "d_model": decoder, "backbone_config": {"hidden_size": body}}
    assert authors_rates(about) == {
        FACTOR: pytest.approx(1.5 * components**2),
        "SOLVER.LAYER_DECAY": layers,
        "SOLVER.LR_FACTORS": (f"decoder={components}",),
    }


@pytest.mark.slow
def test_the_rates_overrule_the_recipe_and_yield_to_the_user(small, tmp_path):
    tiny_data(tmp_path / "data", 4, 2)
    given = words({"MODEL.WEIGHT": small("deimv2"), "OUTPUT_DIR": tmp_path / "run"})
    assert plan_for_data(tmp_path / "data", None, given).cfg.value(FACTOR) == 0.5
    assert start_run(Request(overrides=given).settings).cfg.value(FACTOR) == 0.5
    assert plan_for_data(tmp_path / "data", None, [*given, FACTOR, 0.3]).cfg.value(FACTOR) == 0.3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lw_detr", "rf_detr"])
def test_the_published_dropout_is_not_trained_with(name, tmp_path):
    start = save_small(name, tmp_path / "start", dropout=0.1)
    given = words({"MODEL.WEIGHT": start, "OUTPUT_DIR": tmp_path / "run"})
    assert start_run(Request(overrides=given).settings).model.config.dropout == 0
