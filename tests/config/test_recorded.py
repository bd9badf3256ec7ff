"""The defaults, shipped configs and catalogs, against those recorded from the original."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from maskrcnn_benchmark.config import default_config, load_config, paths_catalog
from maskrcnn_benchmark.config.defaults import DEFAULTS
from maskrcnn_benchmark.config.files import find_config, read_settings
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.config.values import convert
from maskrcnn_benchmark.utils.files import resource_dir

SHIPPED = sorted(resource_dir("configs").rglob("*.yaml"))


@pytest.fixture
def recorded(shared):
    return lambda name: json.loads(shared(f"reference/{name}.json").read_text())


def as_json(config):
    return json.loads(json.dumps(flatten(config)))


@pytest.mark.slow
def test_defaults_are_the_originals(recorded):
    original = recorded("defaults")
    expected = {key: entry["default"] for key, entry in original.items()}
    expected["MODEL.DEVICE"] = "cuda" if torch.cuda.is_available() else "cpu"
    expected["PATHS_CATALOG"] = paths_catalog.__file__
    found = as_json(default_config())
    assert {key: found[key] for key in expected} == expected

    types = {key: type(value).__name__ for key, value in flatten(default_config()).items()}
    # These also take fractions here.
    assert {key: types[key] for key in original if types[key] != original[key]["type"]} == {
        "MODEL.RPN.MIN_SIZE": "float",
        "SOLVER.BIAS_LR_FACTOR": "float",
        "SOLVER.WEIGHT_DECAY_BIAS": "float",
        "TEST.EXPECTED_RESULTS_SIGMA_TOL": "float",
    }


def test_every_default_passes_its_own_rule_as_a_value_and_as_text():
    for key, value in DEFAULTS.items():
        assert convert(key, value) == convert(key, str(value)) == value, key


@pytest.mark.slow
def test_the_originals_configs_resolve_to_their_recorded_values(recorded):
    configs = recorded("configs")
    assert len(configs) == 66
    defaults = as_json(default_config())
    for name, changes in configs.items():
        assert as_json(load_config(resource_dir("configs").parent / name)) == defaults | changes


@pytest.mark.slow
def test_the_originals_own_way_of_writing_them_works_too(recorded, tmp_path):
    for name, changes in recorded("configs").items():
        lines = [f"{k}: {tuple(v) if isinstance(v, list) else repr(v)}" for k, v in changes.items()]
        (tmp_path / "own.yaml").write_text("\n".join(lines))
        assert load_config(tmp_path / "own.yaml") == load_config(name)


@pytest.mark.slow
def test_the_originals_configs_state_only_what_differs_from_their_base(recorded):
    for name in recorded("configs"):
        path = find_config(name)
        values = flatten(default_config())
        for setting in read_settings(path):
            value = convert(setting.key, setting.written)
            assert setting.file != path or value != values[setting.key], setting
            values[setting.key] = value


def test_a_copy_of_any_shipped_config_works_from_another_folder(tmp_path):
    assert SHIPPED
    for path in SHIPPED:
        assert load_config(shutil.copy(path, tmp_path / "mine.yaml")) == load_config(path), path


@pytest.mark.slow
def test_data_sets_are_where_the_original_looks(recorded):
    catalog = recorded("catalog")
    assert catalog["data_dir"] == paths_catalog.DatasetCatalog.DATA_DIR
    assert paths_catalog.DatasetCatalog.DATASETS.keys() >= catalog["datasets"].keys()
    for name, entry in catalog["datasets"].items():
        found = paths_catalog.DatasetCatalog.get(name)
        for key in entry["args"].keys() & {"root", "ann_file", "data_dir", "img_dir", "ann_dir"}:
            assert Path(found["args"].pop(key)) == Path(catalog["data_dir"], entry["args"].pop(key))
        assert found == entry


@pytest.mark.slow
def test_weights_have_the_originals_urls(recorded):
    models = recorded("catalog")["models"]
    get = paths_catalog.ModelCatalog.get
    assert {name: get(name.removeprefix("catalog://")) for name in models} == models
