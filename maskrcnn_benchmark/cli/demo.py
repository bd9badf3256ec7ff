"""`maskrcnn demo`: generate shapes, train on them, and draw what the model finds."""

import logging
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from maskrcnn_benchmark.cli.runs import launched
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.datasets import COCODataset
from maskrcnn_benchmark.data.preparation.shapes import write_shapes
from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.reporting.drawing import draw_detections
from maskrcnn_benchmark.reporting.history import read_summary
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.utils.outputs import OutputFolder, publishing_folder
from maskrcnn_benchmark.weights.run_folder import RunFolder

logger = logging.getLogger("maskrcnn_benchmark")

_COLUMNS, _ROWS = 3, 2
_ZOOM = 4
_PICTURE = "predictions.png"


def run(arguments: Namespace) -> None:
    """Train on generated shapes, and print the scores and the path of a picture."""
    folder = Path(arguments.output).expanduser()
    splits = [str(folder / f"shapes/annotations/instances_{s}.json") for s in ("train", "val")]
    data = ["DATASETS.TRAIN", splits[:1], "DATASETS.TEST", splits[1:], "OUTPUT_DIR", str(folder)]
    cfg = load_config("quickstart", [*data, *arguments.opts])
    has_shapes = all(Path(split).is_file() for split in splits)
    if not has_shapes:  # No demo has drawn its picture here.
        OutputFolder(folder).refuse_replacing([Path(cfg.OUTPUT_DIR, _PICTURE)])
    with launched(cfg, 0, cfg.OUTPUT_DIR):
        if not has_shapes:
            logger.info("Generating shapes in %s", folder / "shapes")
            with publishing_folder(folder / "shapes", "demo") as drafts:
                write_shapes(drafts)
        train(cfg, 0, False)
        picture = _draw_predictions(Path(cfg.OUTPUT_DIR), splits[1])
    summary = read_summary(cfg.OUTPUT_DIR)
    scores = ", ".join(f"{task} AP {m['AP']:.3f}" for task, m in summary["results"]["val"].items())
    print(f"\n{scores} after {summary['train_seconds']:.0f} s of training. See {picture}")


def _draw_predictions(folder: Path, annotations: str) -> Path:
    """Draw the run's detections on a grid of validation images. Return the picture's path."""
    dataset = COCODataset(annotations, None, False)
    predictions = torch.load(RunFolder(folder).predictions("val"), weights_only=False)
    tiles = []
    for index in range(_COLUMNS * _ROWS):
        image = dataset[index][0]
        assert isinstance(image, Image.Image)  # The data set has no transforms.
        size = image.width * _ZOOM, image.height * _ZOOM
        found = predictions[index].resize(size)
        tiles.append(draw_detections(np.asarray(image.resize(size)), found, dataset.classes.names))
    rows = [np.hstack(tiles[start : start + _COLUMNS]) for start in range(0, len(tiles), _COLUMNS)]
    with atomic_write(folder / _PICTURE) as file:
        Image.fromarray(np.vstack(rows)).save(file, "PNG")
    return folder / _PICTURE
