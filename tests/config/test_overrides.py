import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from yacs.config import CfgNode

from maskrcnn_benchmark.config import Config, default_config, load_config
from maskrcnn_benchmark.config.defaults import DEFAULTS
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.miscellaneous import save_config


@pytest.mark.parametrize(
    ("key", "written", "expected"),
    [
        ("SOLVER.BASE_LR", "1", 1.0),
        ("SOLVER.BASE_LR", np.float32(0.5), 0.5),
        ("SOLVER.MAX_ITER", "9e4", 90000),
        ("SOLVER.MAX_ITER", "90_000", 90000),
        ("SEED", str(2**63 - 1), 2**63 - 1),
        ("MODEL.MASK_ON", "true", True),
        ("SAVE_CHECKPOINTS", "0", False),
        ("SOLVER.STEPS", "(480000, 640000)", (480000, 640000)),
        ("SOLVER.STEPS", "(480,640)", (480, 640)),
        ("SOLVER.STEPS", "(0,)", (0,)),
        ("SOLVER.STEPS", [1, 2], (1, 2)),
        ("SOLVER.STEPS", "()", ()),
        ("INPUT.MIN_SIZE_TRAIN", "600", (600,)),
        ("INPUT.PIXEL_STD", "(1, 2, 3)", [1.0, 2.0, 3.0]),
        ("DATASETS.TRAIN", '("a")', ("a",)),
        ("DATASETS.TRAIN", "(a,b)", ("a", "b")),
        ("DATASETS.TRAIN", "my data/train (1).json", ("my data/train (1).json",)),
        ("DATASETS.TRAIN", "[old]/train.json", ("[old]/train.json",)),
        ("DATASETS.TRAIN", Path("a.json"), ("a.json",)),
        ("OUTPUT_DIR", "2024", "2024"),
        ("OUTPUT_DIR", r"C:\runs\new", r"C:\runs\new"),
        ("MODEL.WEIGHT", '""', ""),
        ("MODEL.FBNET.ARCH_DEF", '{\n"a": 1}', '{\n"a": 1}'),
        ("MODEL.RPN.ANCHOR_SIZES", "((32, 40.5), (64,))", ((32, 40.5), (64,))),
        ("TEST.EXPECTED_RESULTS", "[('bbox', 'AP', (0.3, 0.1))]", [("bbox", "AP", (0.3, 0.1))]),
    ],
)
def test_a_value_takes_its_keys_type(key, written, expected):
    assert repr(flatten(load_config(None, [key, written]))[key]) == repr(expected)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("SOLVER.BASE_RL 1", "SOLVER.BASE_RL is not a config key. Did you mean SOLVER.BASE_LR"),
        ("solver.base_lr 1", "Did you mean SOLVER.BASE_LR?"),
        ("MODEL.MAX_ITER 1", "Did you mean SOLVER.MAX_ITER?"),
        ("MODEL.WEIGHTS a.pth", "Did you mean MODEL.WEIGHT"),
        ("DTYPE fp16", "one of 'float32', 'float16', 'bfloat16', 'auto', but is 'fp16'"),
        ("MODEL.DEVICE gpu", "such as 'cpu', 'cuda'"),
        ("MODEL.MASK_ON maybe", "must be True or False"),
        ("SOLVER.MAX_ITER 1.5", "must be a whole number"),
        ("SOLVER.BASE_LR nan", "must be a finite number"),
        ("SOLVER.IMS_PER_BATCH 0", "must be above 0"),
        ("INPUT.MIN_SIZE_TRAIN (600,-1)", "must be above 0"),
        ("MLPERF.MIN_BBOX_MAP 37.7", "must be from 0 to 1"),
        ("MODEL.ROI_BOX_HEAD.NUM_CLASSES 1", "counts the background"),
        ("MODEL.ROI_HEADS.BBOX_REG_WEIGHTS (1,1)", "a list of 4 values"),
        ("SOLVER 1", "SOLVER is a section"),
        ("SEED", "KEY VALUE pairs"),
        ("SEED=1", "a space in place of '='"),
        ("SEED 1 --skip-test", "Put the option --skip-test before"),
    ],
)
def test_a_mistake_gets_its_remedy(words, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(None, words.split())


def test_a_failed_merge_changes_nothing():
    config = default_config()
    with pytest.raises(InputError):
        config.merge_from_list(["SEED", 1, "DTYPE", "int8"])
    assert config == default_config()


def test_configs_share_no_state():
    default_config().INPUT.PIXEL_STD.append(2.0)
    assert default_config().INPUT.PIXEL_STD == [1.0, 1.0, 1.0]


def test_a_script_written_for_yacs_works(write):
    config = default_config()
    config.MINE = CfgNode({"RATE": 0.5, "TAGS": ["a"]})
    config.FREE = CfgNode(new_allowed=True)
    config.merge_from_file(write("MINE: {RATE: 2, TAGS: [b, 1]}\nFREE: {ANY: {THING: 3}}"))
    config.merge_from_other_cfg(CfgNode({"SOLVER": {"MAX_ITER": 5}}))
    config.freeze()
    assert (config.MINE.RATE, config.MINE.TAGS, config.FREE.ANY.THING) == (2.0, ["b", 1], 3)
    assert config.SOLVER.MAX_ITER == 5
    for copy in (config.clone(), pickle.loads(pickle.dumps(config))):
        assert isinstance(copy, Config) and copy == config
        with pytest.raises(AttributeError, match="immutable"):
            copy.SOLVER.MAX_ITER = 6


def test_a_saved_config_reproduces_the_run(tmp_path):
    overrides = ["OUTPUT_DIR", "010", "DATASETS.TEST", "(été, null)", "SOLVER.BASE_LR", "1e-8"]
    config = load_config("e2e_mask_rcnn_fbnet", overrides)
    save_config(config, tmp_path / "config.yml")
    assert load_config(tmp_path / "config.yml") == config
    restored = default_config()
    restored.merge_from_other_cfg(flatten(config))
    assert restored == config


_WORDS = st.text("01.,-e()[]{}'\" aT\\", max_size=8)
_VALUES = st.recursive(_WORDS | st.integers() | st.floats() | st.booleans() | st.none(), st.lists)


@pytest.mark.slow
@settings(max_examples=500, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(sorted(DEFAULTS)), _VALUES)
def test_any_value_is_refused_or_has_its_keys_type(key, written):
    try:
        config = load_config(None, [key, written])
    except InputError as error:
        assert key in str(error)
    else:
        assert type(flatten(config)[key]) is type(DEFAULTS[key])
