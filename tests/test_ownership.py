"""Each thing has one owner: a config after `resolve`, and the Hub family."""

import ast
import re
from pathlib import Path

import pytest
import torch
import yaml
from commands import final
from tiny import THIN, words

import maskrcnn_benchmark
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.config.defaults import DEFAULTS
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.config.settings import Origin, Request, Settings
from maskrcnn_benchmark.data.preparation.shapes import write_shapes
from maskrcnn_benchmark.reporting.history import read_summary
from maskrcnn_benchmark.runs.train import start_run
from maskrcnn_benchmark.utils import run_files

PACKAGE = Path(maskrcnn_benchmark.__file__).parent
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")
}
KEY_NAMES = {part for key in DEFAULTS for part in key.split(".")}
MUTATORS = {"defrost", "merge_from_file", "merge_from_list", "merge_from_other_cfg"}


def config_changes(source):
    """The lines that assign to a config key, or call a method that changes a config in place."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            is_assigned = isinstance(node.ctx, ast.Store) and node.attr in KEY_NAMES
            if is_assigned or node.attr in MUTATORS:
                yield node.lineno


def test_the_search_for_config_changes_finds_each_kind():
    lines = ["cfg.SEED = 1", "a, solver.MAX_ITER = b", "cfg.SOLVER.BASE_LR *= 2", "cfg.defrost()"]
    assert sorted(config_changes("\n".join([*lines, "x = cfg.SEED"]))) == [1, 2, 3, 4]


def test_only_the_config_package_changes_a_config():
    found = [
        f"{name}:{line}"
        for name, source in SOURCES.items()
        if not name.startswith("config/")
        for line in config_changes(source)
    ]
    assert found == []


def test_a_runs_config_is_replaced_in_one_stage():
    stages = [
        function.name
        for name, source in SOURCES.items()
        if name.startswith(("engine/", "runs/"))
        for function in ast.walk(ast.parse(source))
        if isinstance(function, ast.FunctionDef) and function.name != "__init__"
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if node.attr == "cfg"
    ]
    assert set(stages) == {"fit_settings_to_data", "_store_fitted"}


def test_the_hub_family_is_named_only_by_its_own_modules():
    owners = (
        "modeling/",
        "weights/importers/hub.py",
        "weights/hub_folder.py",
        "config/defaults.py",
    )
    names = re.compile(r"HubDetector|HUB_DETECTOR|MODEL\.HUB|modeling\.hub|detector\.hub")
    naming = [name for name, source in SOURCES.items() if names.search(source)]
    assert naming and [name for name in naming if not name.startswith(owners)] == []


def test_one_place_tells_an_exported_model_from_a_module():
    asking = re.compile(r"isinstance\([^\n]*ExportedModel")
    places = [name for name, source in SOURCES.items() for _ in asking.findall(source)]
    assert places == ["predicting/runners.py"]


def test_each_layer_overrules_those_below_it(tmp_path):
    (file := tmp_path / "a.yaml").write_text("SEED: 1\nSOLVER: {MAX_ITER: 1, BASE_LR: 1.0}")
    request = Request(file, ["SEED", 3]).choosing({"SEED": 2, "SOLVER.MAX_ITER": 2}, Origin.DATA)
    weights = {"SOLVER.BASE_LR": 9.0, "SOLVER.MOMENTUM": 0.5}
    settings = request.settings.filled(weights, Origin.WEIGHTS)
    expected = {
        "SEED": (3, Origin.OVERRIDE),
        "SOLVER.MAX_ITER": (2, Origin.DATA),
        "SOLVER.BASE_LR": (1.0, Origin.FILE),
        "SOLVER.MOMENTUM": (0.5, Origin.WEIGHTS),
        "SOLVER.GAMMA": (DEFAULTS["SOLVER.GAMMA"], Origin.DEFAULT),
    }
    assert {key: (settings.cfg.value(key), settings.origin(key)) for key in expected} == expected
    with pytest.raises(AttributeError, match="immutable"):
        settings.cfg.SOLVER.MAX_ITER = 5


def test_an_override_keeps_a_default_from_the_weights():
    settings = Request(overrides=["INPUT.TILE_SCALE", 0]).settings
    assert settings.filled({"INPUT.TILE_SCALE": 0.5}, Origin.RUN).cfg.INPUT.TILE_SCALE == 0


def test_equal_configs_are_equal_settings():
    named = load_config(None, ["INPUT.TILE_SCALE", 0, "SEED", 3])
    assigned = load_config()
    assigned.SEED = 3
    assert Settings.of(named) == Settings.of(assigned)


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """Trains for an epoch, on classes that name a side, so that the data changes three settings."""
    data = tmp_path_factory.mktemp("data")
    write_shapes(data, 4, 2)
    for file in (data / "annotations").iterdir():
        text = file.read_text().replace('"circle"', '"left_arrow"')
        file.write_text(text.replace('"square"', '"right_arrow"'))
    settings = {"SOLVER.MAX_EPOCHS": 1, "SOLVER.WARMUP_EPOCHS": 1, "SOLVER.EVALUATIONS": 0}
    return "train", "--skip-test", "--data", data, *words(THIN | settings)


@pytest.mark.slow
def test_a_checkpoint_holds_the_settings_of_config_yml(maskrcnn, command, tmp_path):
    code, said = maskrcnn(*command, "OUTPUT_DIR", tmp_path / "run")
    assert code == 0 and "MODEL.MASK_ON True  (data)" in said, said
    config = tmp_path / "run" / run_files.CONFIG
    stored = final(tmp_path / "run")["config"]
    assert yaml.safe_load(yaml.safe_dump(stored)) == flatten(yaml.safe_load(config.read_text()))
    assert stored["INPUT.HORIZONTAL_FLIP_PROB_TRAIN"] == 0
    assert stored["SOLVER.MAX_ITER"] == final(tmp_path / "run")["iteration"]
    origins = read_summary(tmp_path / "run")["origins"]
    assert origins["INPUT.HORIZONTAL_FLIP_PROB_TRAIN"] == "data"
    assert origins["SOLVER.LR_SCHEDULE"] == "recipe"
    assert '<td class="text dim">recipe</td>' in (tmp_path / "run" / run_files.REPORT).read_text()

    repeats = [(*command, "OUTPUT_DIR", config.parent), ("train", "--config-file", config)]
    for repeat in repeats:
        code, said = maskrcnn(*repeat)
        assert code == 0 and "already complete" in said, said

    # The folder stands for its model.
    again = load_config(config, ["MODEL.WEIGHT", str(config.parent), "OUTPUT_DIR", ""])
    weights = start_run(again).model.state_dict()
    torch.testing.assert_close(dict(weights), dict(final(config.parent)["model"]))
