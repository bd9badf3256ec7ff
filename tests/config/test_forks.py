import pickle
from operator import attrgetter

import pytest

from maskrcnn_benchmark.config import Config, default_config, forks, load_config
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.errors import InputError


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        ("MODEL.BACKBONE.OUT_CHANNELS 256", {"MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 256}),
        ("MODEL.BACKBONE.USE_GN True", {"MODEL.RESNETS.NORM": "GN"}),
        ("MODEL.BACKBONE.USE_GN False", {}),
        ("MIN_BBOX_MAP 0.1", {"MLPERF.MIN_BBOX_MAP": 0.1}),
        ("MIN_MASK_MAP 0.2", {"MLPERF.MIN_SEGM_MAP": 0.2}),
        ("SAVE_CHECKPOINT False", {"SAVE_CHECKPOINTS": False}),
        ("DYNAMIC_LOSS_SCALE_WINDOW 50", {"SOLVER.LOSS_SCALE_WINDOW": 50}),
        ("USE_CUDA_GRAPH False", {"SOLVER.CUDA_GRAPHS": False}),
        ("CUDA_GRAPH_NUM_SHAPES_PER_ORIENTATION 4", {"SOLVER.GRAPH_SHAPES": 4}),
        ("NUM_ITERATION_TO_RUN_EVAL 7", {"SOLVER.TEST_PERIOD": 7}),
        ("NUM_ITERATION_TO_RUN_EVAL -1", {}),
        ("MODEL.RPN.FPN_POST_NMS_TOP_N_PER_IMAGE 1", {"MODEL.RPN.FPN_POST_NMS_PER_BATCH": False}),
        ("MODEL.RESNETS.TRANS_FUNC SpatialBottleneckWithFixedBatchNorm", {}),
    ],
)
def test_a_forks_key_acts(words, changes):
    assert flatten(load_config(None, words.split())) == flatten(default_config()) | changes


def test_keys_that_only_tuned_speed_get_one_notice(write, caplog):
    path = write("NHWC: True\nDATALOADER:\n  HYBRID: True")
    assert load_config(path, ["EVAL_SEGM_NUMPROCS", "4"]) == default_config()
    (notice,) = caplog.messages
    assert notice.endswith("DATALOADER.HYBRID, EVAL_SEGM_NUMPROCS, NHWC")


def test_no_key_is_both_a_forks_and_this_projects():
    assert not flatten(default_config()).keys() & {*forks.SPEED_ONLY, *forks.RENAMED}


def test_a_wrong_value_is_reported_under_the_name_that_was_written():
    with pytest.raises(InputError, match="^MIN_MASK_MAP must be from 0 to 1"):
        load_config(None, ["MIN_MASK_MAP", "34.2"])


def test_two_names_of_one_setting_may_not_disagree(write):
    path = write("SAVE_CHECKPOINT: True\nSAVE_CHECKPOINTS: False")
    with pytest.raises(InputError, match="line 2: .*contradicts SAVE_CHECKPOINT on line 1"):
        load_config(path)


def test_a_script_that_defines_a_forks_key_keeps_it():
    config = default_config()
    config.NHWC, config.MIN_BBOX_MAP = False, 0.0
    config.merge_from_list(["NHWC", "True", "MIN_BBOX_MAP", "0.5"])
    assert (config.NHWC, config.MIN_BBOX_MAP, config.MLPERF.MIN_BBOX_MAP) == (True, 0.5, 0.5)


def test_scripts_read_and_assign_the_old_names():
    original = load_config(None, ["MIN_BBOX_MAP", 0.3, "USE_TORCH_DDP", True])
    original.MODEL.BACKBONE.OUT_CHANNELS = 64
    cfg = original.clone()
    cfg.MODEL.BACKBONE.OUT_CHANNELS = 256
    assert cfg.MODEL.RESNETS.BACKBONE_OUT_CHANNELS == cfg.MODEL.BACKBONE.OUT_CHANNELS == 256
    assert original.MODEL.BACKBONE.OUT_CHANNELS == 64
    assert (cfg.MIN_BBOX_MAP, cfg.USE_TORCH_DDP, hasattr(cfg, "NHWC")) == (0.3, False, False)


def _states(node):
    sections = [value for value in node.values() if isinstance(value, Config)]
    return [dict(node.__dict__), *map(_states, sections)]


def test_reading_changes_nothing():
    cfg = default_config()
    before = _states(cfg), pickle.dumps(cfg)
    for key, value in flatten(cfg).items():
        assert attrgetter(key)(cfg) == value
    for old, new in forks.RENAMED.items():
        assert attrgetter(old)(cfg) == attrgetter(new)(cfg)
    for key in forks.SPEED_ONLY - {"NHWC"}:
        assert attrgetter(key)(cfg) is False
    assert (_states(cfg), pickle.dumps(cfg)) == before


@pytest.mark.parametrize("copy", [Config.clone, Config, lambda c: pickle.loads(pickle.dumps(c))])
def test_a_copy_is_independent_under_the_old_names_too(copy):
    original = default_config()
    cfg = copy(original)
    cfg.MODEL.BACKBONE.OUT_CHANNELS, cfg.MIN_BBOX_MAP = 8, 0.5
    assert (cfg.MODEL.RESNETS.BACKBONE_OUT_CHANNELS, cfg.MLPERF.MIN_BBOX_MAP) == (8, 0.5)
    assert original == default_config()


def test_a_section_is_pickled_without_the_rest():
    saved = pickle.dumps(default_config().MODEL.BACKBONE)
    assert b"CONV_BODY" in saved
    assert b"SOLVER" not in saved and b"STRIDE_IN_1X1" not in saved


def test_an_old_name_follows_a_replaced_section():
    model = default_config().MODEL
    model.RESNETS = model.RESNETS.clone()
    model.RESNETS.BACKBONE_OUT_CHANNELS = 8
    assert model.BACKBONE.OUT_CHANNELS == 8


@pytest.mark.parametrize("count", [0, 256])
def test_a_stored_config_may_hold_the_removed_key_of_a_benchmark(tmp_path, caplog, count):
    file = tmp_path / "config.yml"
    file.write_text(f"MODEL:\n  ROI_HEADS:\n    NEAR_TRUTH: {count}\n")
    assert load_config(file) == default_config()
    assert ("NEAR_TRUTH no longer exists" in caplog.text) == (count > 0)
