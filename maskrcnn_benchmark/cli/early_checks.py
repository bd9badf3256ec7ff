"""Refuse wrong paths and overrides at once, before a command spends seconds on loading torch.

Only what is certainly wrong is refused here. Everything else is left to the command.
"""

import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from maskrcnn_benchmark import config
from maskrcnn_benchmark.config.defaults import KEYS
from maskrcnn_benchmark.config.detectron2 import zoo
from maskrcnn_benchmark.config.detectron2.reading import is_detectron2s
from maskrcnn_benchmark.config.files import find_config, named_settings
from maskrcnn_benchmark.config.node import as_settings, merge, store
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils import input_paths
from maskrcnn_benchmark.utils.logger import escaped


def check_arguments(arguments: Namespace) -> None:
    """Raise an InputError for the first path or override of any command that must be wrong."""
    given = vars(arguments)
    if "inputs" in given:
        _require_any_input(arguments.inputs)

    models = [given[name] for name in ("checkpoint", "model", "ckpt") if given.get(name)]
    for model in models:
        if model.lower().endswith(".onnx") and "://" not in model:
            input_paths.require_onnx_file(model)
        input_paths.require_model(model)

    for entry in _data_entries(arguments):
        if not _entry_may_exist(entry):
            raise input_paths.missing_data(entry)
    if given.get("results") and not _exists(arguments.results):
        raise InputError(f"{arguments.results} does not exist. Name a JSON file of detections.")
    if given.get("image") and not _exists(arguments.image):
        raise input_paths.missing_image(arguments.image)
    if "folder" in given:
        for folder in (arguments.folder, *arguments.other_runs):
            input_paths.require_run_folder(Path(folder).expanduser())

    _check_settings(given.get("config_file"), arguments.opts, models)


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))


def _entry_may_exist(entry: str) -> bool:
    """Whether a data entry names something, as it stands or as the PATH of `PATH#split`."""
    whole = os.path.abspath(os.path.expanduser(entry))
    return os.path.exists(whole) or os.path.exists(whole.rpartition("#")[0])


def _data_entries(arguments: Namespace) -> list[str]:
    """The data sets that the command names as PATH or with --data."""
    if arguments.run == "check:run":
        return list(arguments.paths)
    if arguments.run == "convert:run":
        return [arguments.path]
    return list(getattr(arguments, "data", None) or ())


def _require_any_input(inputs: Sequence[str]) -> None:
    """Refuse to predict if all inputs are missing. If only some are, the others are still done."""
    if any(map(_entry_may_exist, inputs)):
        return
    for name in inputs:
        print(f"error: {escaped(input_paths.missing_input(name))}", file=sys.stderr, flush=True)
    raise InputError(input_paths.NOTHING_TO_PREDICT)


def _check_settings(file: str | None, overrides: Sequence[str], models: Sequence[str]) -> None:
    """Merge the config file and the overrides on trial, unless they may have keys of others."""
    if os.environ.get("TORCH_DETECTRON_ENV_MODULE"):  # A site's code may add keys.
        return
    if file and file.startswith(zoo.SCHEME):
        return
    if file and not find_config(file).is_file():  # A pipe can be read only once.
        return
    settings = named_settings(file) if file else []
    settings += as_settings(overrides)
    weights = [str(one.written) for one in settings if one.key.startswith("MODEL.WEIGHT")]
    if (
        config.is_global_config_in_use()  # A script may have added keys.
        or any(setting.key == "IMPORTS" for setting in settings)
        or is_detectron2s(settings)
        or any(map(_may_be_from_detectron2, [*models, *weights]))
    ):
        return
    trial = config.Config()
    for name, key in KEYS.items():  # Unlike `default_config`, this does not look for a GPU.
        store(trial, name, key.default)
    with _without_warnings():
        merge(trial, settings)


def _may_be_from_detectron2(weights: str) -> bool:
    """Whether the weights may bring a config of detectron2, and with it that project's keys."""
    if weights.startswith(zoo.SCHEME) or zoo.model_named(weights):
        return True
    path = os.path.expanduser(weights)
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    return os.path.isfile(os.path.join(folder, "config.yaml"))


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Silence the config's warnings, which the command's own merge will give."""
    logger = logging.getLogger(config.__name__)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
