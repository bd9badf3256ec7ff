"""`maskrcnn test`: score a model or a file of results."""

from argparse import Namespace

from maskrcnn_benchmark.cli.runs import launched, request_of
from maskrcnn_benchmark.config import publish
from maskrcnn_benchmark.config.settings import Request
from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.export.runtime import refuse_idle_runtime
from maskrcnn_benchmark.runs.test import Scoring
from maskrcnn_benchmark.weights.importers.detectron2 import own_config


def run(arguments: Namespace) -> None:
    """Score the model or the file of results that the command names."""
    if sum(map(bool, (arguments.model, arguments.ckpt, arguments.results))) > 1:
        raise InputError("Name one thing to score: MODEL, --ckpt or --results.")
    model = arguments.model or arguments.ckpt
    refuse_idle_runtime(model or "", arguments.runtime)
    if model and not arguments.config_file and own_config(model):
        request = _launch_request(arguments.opts)
    else:
        request = request_of(arguments)
        request.warn_of_sizes()
    cfg = request.settings.cfg
    publish(cfg)
    scoring = Scoring(
        request,
        arguments.opts,
        arguments.data,
        arguments.output,
        arguments.label_images,
        arguments.runtime,
    )
    with launched(cfg, arguments.local_rank, "") as distributed, reading_once():
        if not arguments.results:
            scoring.score_model(
                model, arguments.local_rank, distributed, is_named=bool(arguments.model)
            )
        elif distributed:
            raise InputError("--results runs no model. Start it as one process.")
        else:
            scoring.score_file(arguments.results)


def _launch_request(words: list[str]) -> Request:
    """A request with only the overrides of device and folder, for weights of detectron2.

    The other overrides may be in detectron2's spelling, which only the weights' config knows.
    """
    overrides = []
    for key, value in zip(words[::2], words[1::2]):
        if key in ("MODEL.DEVICE", "OUTPUT_DIR"):
            overrides += [key, value]
    return Request(overrides=overrides)
