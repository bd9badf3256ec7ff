from functools import cache

import pytest


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The folder of a small model, by the name of its type."""
    from small_hub import save_small

    return cache(lambda name, **more: save_small(name, tmp_path_factory.mktemp(name), **more))
