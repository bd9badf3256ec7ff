"""`maskrcnn models`: the published weights that a run can start from."""

import json
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.weights.published import MODELS, PublishedModel


def run(arguments: Namespace) -> None:
    """Print the published models that match WORD, as a table or as JSON."""
    models = [model for model in MODELS if _matches(model, arguments.word)]
    if not models:
        raise InputError(
            f"No known model has {arguments.word!r} in its name, task or licence. "
            "`maskrcnn models` lists them all."
        )
    if arguments.json:
        print(json.dumps([asdict(model) for model in models], indent=1))
    else:
        print(_table(models))


def _matches(model: PublishedModel, word: str) -> bool:
    """Whether the word is in the model's name, task or licence.

    Case, hyphens and underscores are ignored, so that `RT-DETR` finds `rtdetr_r50vd`.
    """

    def plain(text: str) -> str:
        """The text in lower case, without hyphens and underscores."""
        return text.lower().replace("-", "").replace("_", "")

    return any(plain(word) in plain(text) for text in (model.name, model.task, model.licence))


def _table(models: Sequence[PublishedModel]) -> str:
    """One line for each model, whatever the terminal's width, so that a name can be copied."""
    rows = [["name", "task", "box AP", "mask AP", "keypoint AP", "licence"]]
    for model in models:
        scores = model.box_ap, model.mask_ap, model.keypoint_ap
        cells = ["" if score is None else f"{score:.1f}" for score in scores]
        rows.append([model.name, model.task, *cells, model.licence])
    widths = [max(map(len, column)) for column in zip(*rows)]
    formats = [f"{side}{width}" for side, width in zip("<<>>><", widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
