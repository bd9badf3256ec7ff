"""A site's own start-up code."""

import os

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.imports import import_file


def setup_environment() -> None:
    """Call `setup_environment()` of the Python file that TORCH_DETECTRON_ENV_MODULE names."""
    path = os.environ.get("TORCH_DETECTRON_ENV_MODULE")
    if not path:
        return
    setup = getattr(import_file("maskrcnn_user_environment", path), "setup_environment", None)
    if not callable(setup):
        raise InputError(
            f"TORCH_DETECTRON_ENV_MODULE names {path}, which must define setup_environment()."
        )
    setup()


# The original's scripts rely on the import alone to run it.
setup_environment()
