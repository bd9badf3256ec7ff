"""The original's public helpers keep their names and signatures."""

import importlib
import inspect
import json

import pytest

MODULES = """
    config config.paths_catalog utils.collect_env utils.comm utils.cv2_util utils.env utils.imports
    utils.logger utils.metric_logger utils.miscellaneous utils.registry utils.timer
"""


def spelled(function):
    """A signature without its annotations."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


@pytest.mark.parametrize("short", MODULES.split())
def test_signatures_are_the_originals(shared, short):
    module = importlib.import_module(f"maskrcnn_benchmark.{short}")
    recorded = json.loads(shared("reference/api.json").read_text())[module.__name__]
    assert set(recorded.get("objects", [])) <= vars(module).keys()
    for name, signature in recorded.get("functions", {}).items():
        assert spelled(getattr(module, name)) == signature
    for name, entry in recorded.get("classes", {}).items():
        cls = getattr(module, name)
        assert set(entry["bases"]) <= {base.__name__ for base in cls.__mro__}
        if not issubclass(cls, dict):  # Its constructor has no signature to inspect.
            assert spelled(cls) == entry["signature"]
        assert {m: spelled(getattr(cls, m)) for m in entry["methods"]} == entry["methods"]
        assert all(isinstance(getattr(cls, p), property) for p in entry.get("properties", []))
        assert set(entry.get("attributes", [])) <= vars(cls).keys()
