"""`maskrcnn test`: score a model or a file of results."""

import os
from argparse import Namespace

from maskrcnn_benchmark.cli.arguments import KEY
from maskrcnn_benchmark.cli.runs import launched, request_of
from maskrcnn_benchmark.config import publish
from maskrcnn_benchmark.config.settings import Request
from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.runs.test import Scoring
from maskrcnn_benchmark.weights.importers.detectron2 import own_config


def run(arguments: Namespace) -> None:
    named = _take_model(arguments.opts)
    if sum(map(bool, (named, arguments.ckpt, arguments.results))) > 1:
        raise InputError("Name one thing to score: MODEL, --ckpt or --results.")
    model = named or arguments.ckpt
    if model and not arguments.config_file and own_config(model):
        request = _launch_request(arguments.opts)
    else:
        request = request_of(arguments)
        request.warn_of_sizes()
    cfg = request.settings.cfg
    publish(cfg)
    scoring = Scoring(
        request, arguments.opts, arguments.data, arguments.output, arguments.label_images
    )
    with launched(cfg, arguments.local_rank, "") as distributed, reading_once():
        if not arguments.results:
            scoring.score_model(model, arguments.local_rank, distributed, is_named=bool(named))
        elif distributed:
            raise InputError("--results runs no model. Start it as one process.")
        else:
            scoring.score_file(arguments.results)


def _take_model(words: list[str]) -> str | None:
    """Remove MODEL from the words before the overrides, and return it, if there is one."""
    if not words:
        return None
    is_key = KEY.fullmatch(words[0]) and not (len(words) % 2 and os.path.exists(words[0]))
    return None if is_key else words.pop(0)


def _launch_request(words: list[str]) -> Request:
    """Only the device and the folder of the overrides, for weights that come with a config.

    The other overrides may be in detectron2's spelling, which only that config knows.
    """
    overrides = []
    for key, value in zip(words[::2], words[1::2]):
        if key in ("MODEL.DEVICE", "OUTPUT_DIR"):
            overrides += [key, value]
    return Request(overrides=overrides)
