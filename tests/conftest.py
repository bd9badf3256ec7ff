import os
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("MASKRCNN_SHARED", CHECKOUT.parent / "shared"))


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
