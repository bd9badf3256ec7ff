import logging
import os
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("MASKRCNN_SHARED", CHECKOUT.parent / "shared"))
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import onnxruntime themselves.


@pytest.fixture(scope="session")
def shared():
    """Find real data or recorded numbers. Users may lack them; CI may not."""

    def find(name):
        path = SHARED / name
        if not path.exists():
            stop = pytest.fail if os.environ.get("CI") else pytest.skip
            stop(f"{path} is missing; MASKRCNN_SHARED names the folder of reference material")
        return path

    return find


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """The settings that name a few generated images."""
    from tiny import tiny_data

    return tiny_data(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="session")
def trained_demo(tmp_path_factory):
    """The folder of a finished demo whose model has learned its data, and what it printed."""
    import numpy as np
    from commands import python
    from polygons import demo, write_split

    folder = tmp_path_factory.mktemp("demo")
    rng = np.random.default_rng(0)
    write_split(folder / "shapes", "train", 200, rng)
    write_split(folder / "shapes", "val", 30, rng)
    return folder, python("-m", "maskrcnn_benchmark", *demo(folder))


@pytest.fixture(autouse=True)
def _fresh_log():
    """A run's log handlers would otherwise write into the next test's."""
    yield
    logging.getLogger("maskrcnn_benchmark").handlers.clear()


@pytest.fixture
def maskrcnn(capsys):
    """Run the command in this process. Gives its exit code and all that it printed."""
    from maskrcnn_benchmark.cli import main
    from maskrcnn_benchmark.config import cfg, default_config

    def run(*arguments):
        try:
            main([str(argument) for argument in arguments])
            code = 0
        except SystemExit as exit:
            code = exit.code
        finally:
            cfg.clear()
            cfg.update(default_config())
        return code, "".join(capsys.readouterr())

    return run
