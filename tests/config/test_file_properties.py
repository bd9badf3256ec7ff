"""What is saved is read back, and whatever else a file holds gives a config or a message."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.config.defaults import DEFAULTS
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.errors import InputError

pytestmark = pytest.mark.slow

seeded = settings(max_examples=100, deadline=None, derandomize=True, database=None)

CLEAN = b"""\
MODEL: &a
  MASK_ON: True
DATASETS:
  TRAIN: ('a', 'b')
SOLVER:
  STEPS: [1, 2]
SEED: 1
"""
TOKENS = [*"[]{}:,-?|>'\"#%\t\n\0é", "*a", "&a ", "<<: ", "!!set ", "!x ", "\n_BASE_: ", "~", "  "]
TOKENS += ['"\\0"', '"\\ud800"', '"\\U99999999"', "config.yaml", "9" * 5000, "\n---\n"]
JUNK = st.sampled_from(TOKENS).map(str.encode) | st.binary(max_size=2)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "config.yaml"


@seeded
@given(
    st.text("01no é猫.:#-/~", min_size=1),
    st.floats(0, 1e30),
    st.lists(st.integers(0, 2**70), max_size=3),
    st.sampled_from([None, "'", '"']),
    st.booleans(),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_style_gives_back_the_values(path, folder, rate, steps, quote, flow, encoding):
    content = {"OUTPUT_DIR": folder, "SOLVER": {"BASE_LR": rate, "STEPS": steps}}
    text = yaml.safe_dump(content, default_style=quote, default_flow_style=flow, allow_unicode=True)
    path.write_text(text, encoding, newline="\r\n")
    cfg = load_config(path)
    found = cfg.OUTPUT_DIR, cfg.SOLVER.BASE_LR, cfg.SOLVER.STEPS
    assert found == (folder, rate, tuple(steps))


@seeded
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 5), JUNK), max_size=4))
def test_any_damage_gives_typed_values_or_names_the_file(path, changes):
    data = CLEAN
    for start, length, junk in changes:
        data = data[:start] + junk + data[start + length :]
    path.write_bytes(data)
    try:
        values = flatten(load_config(path))
    except InputError as error:
        assert "config.yaml" in str(error)
    else:
        assert all(type(values[key]) is type(default) for key, default in DEFAULTS.items())
