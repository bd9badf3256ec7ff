"""Make an exported model int8: calibrate on training images, and guard its validation AP."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import intensity_range_of
from maskrcnn_benchmark.config.settings import Request
from maskrcnn_benchmark.data.catalog import build_dataset
from maskrcnn_benchmark.data.datasets.table_dataset import is_read_as_table
from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.data.given_data import Data, GivenData, settings_to_score
from maskrcnn_benchmark.data.loading.tiling import Tiling
from maskrcnn_benchmark.data.loading.views import overview
from maskrcnn_benchmark.data.media.images import to_rgb
from maskrcnn_benchmark.data.record import record_of
from maskrcnn_benchmark.engine.evaluator import build_evaluator
from maskrcnn_benchmark.errors import ExportError, InputError
from maskrcnn_benchmark.export.quantising import Quantiser
from maskrcnn_benchmark.export.runtime import ExportedModel

MAX_AP_LOSS = 0.01
_IMAGES = 32
_FLOAT_SHARES = 0, 1 / 8, 1 / 4, 1 / 2
"""The shares of the layers that stay float32, in the order in which they are tried."""


@dataclass(frozen=True)
class Int8:
    """What `--int8`, `--data` and `--max-ap-loss` ask for."""

    data: Data | None
    max_loss: float
    overrides: Sequence[Any]
    """The user's `KEY, VALUE, ...`, whose data sets count before those of `data`."""
    tell: Callable[[str], None]

    @staticmethod
    def of(
        is_wanted: bool,
        data: Data | None,
        max_loss: float | None,
        overrides: Sequence[Any],
        tell: Callable[[str], None],
    ) -> "Int8 | None":
        if not is_wanted and (data is not None or max_loss is not None):
            raise InputError("--data and --max-ap-loss are for an int8 file. Add --int8.")
        if not 0 <= (max_loss := MAX_AP_LOSS if max_loss is None else max_loss) <= 1:
            raise InputError(f"--max-ap-loss is {max_loss}. Give an AP from 0 to 1, such as 0.02.")
        return Int8(data, max_loss, overrides, tell) if is_wanted else None

    def __call__(self, cfg: Config, model: Any) -> Callable[[Any], Any]:
        """Find the data, before any tracing, and give the step from a float32 graph to int8."""
        record = record_of(model)
        with reading_once():
            if self.data is not None:
                entries = [source.entry for source in GivenData.at(self.data, cfg).training]
                cfg = cfg.replaced({"DATASETS.TRAIN": entries})
                cfg = cfg.replaced(settings_to_score(self.data, cfg, record))
            if "DATASETS.TEST" in self.overrides[::2]:  # A set that the user names is scored whole.
                cfg = cfg.replaced({"DATASETS.HOLD_OUT": 0.0})
            pairs = zip(self.overrides[::2], self.overrides[1::2])
            cfg = cfg.overridden([w for p in pairs if p[0].startswith("DATASETS.") for w in p])
            if not cfg.DATASETS.TEST and self.max_loss < 1:
                raise InputError(
                    "This model has no validation data to score an int8 file on. Name some with "
                    "--data, or give --max-ap-loss 1 to write the file unscored."
                )
            try:
                training = [build_dataset(cfg, e, True, None, record) for e in cfg.DATASETS.TRAIN]
                for entry in cfg.DATASETS.TEST:
                    build_dataset(cfg, entry, False, None, record)
            except (InputError, FileNotFoundError) as error:
                remedy = "" if "--data" in str(error) else " --int8 takes other data with --data."
                raise InputError(f"{error}{remedy}") from error
        if not (images := list(calibration_images(cfg, training))):
            raise InputError("There are no training images to calibrate on. Name some with --data.")
        return partial(self._quantised, cfg, images)

    def _quantised(self, cfg: Config, images: Sequence[NDArray[np.uint8]], proto: Any) -> Any:
        self.tell(f"Calibrating on {len(images)} training images")
        quantiser = Quantiser(proto, images)
        if not (total := len(quantiser.layers)):
            raise InputError("This model has no inner layer that int8 would speed up. Omit --int8.")
        if not cfg.DATASETS.TEST:
            self.tell("There is no validation data, so the int8 file is not scored")
            return quantiser(0)
        score = _scorer(cfg, exported := ExportedModel(proto.SerializeToString()))
        before, losses = score(exported), []
        if not any(value > MAX_AP_LOSS for value in before.values()):
            self.tell("The float32 model finds next to nothing in this data, so a loss cannot show")
        for kept in dict.fromkeys(int(np.ceil(share * (total - 1))) for share in _FLOAT_SHARES):
            candidate = quantiser(kept)
            after = score(ExportedModel(candidate.SerializeToString()))
            self.tell(f"With {total - kept} of {total} inner layers in int8:")
            for name, value in before.items():
                self.tell(f"  {name} AP: float32 {value:.4f}, int8 {after[name]:.4f}")
            losses.append(max(((before[n] - after[n], n) for n in before), default=(0, "")))
            if losses[-1][0] <= self.max_loss:
                facts = {"layers": total - kept, "float32_AP": before, "AP": after}
                candidate.metadata_props.add(key="int8", value=json.dumps(facts))
                return candidate
        loss, name = min(losses)
        raise ExportError(
            f"At best, int8 loses {loss:.4f} of {name} AP, and {self.max_loss} is allowed. Omit "
            f"--int8, or accept that with --max-ap-loss {np.ceil(loss * 1000) / 1000}."
        )


def _scorer(cfg: Config, exported: ExportedModel) -> Callable[[ExportedModel], dict[str, float]]:
    """Gives a file's AP for each data set and task that has labels, as `test` would."""
    cfg = exported.config_for(Request(overrides=["OUTPUT_DIR", ""], base=cfg))
    evaluator = build_evaluator(cfg, exported, torch.device("cpu"), False)

    def score(model: ExportedModel) -> dict[str, float]:
        return {
            f"{name} {task}": metrics["AP"]
            for name, tasks in evaluator.score(evaluator.detect(model)).items()
            for task, metrics in tasks.items()
            if metrics.get("AP", -1) >= 0
        }

    return score


def calibration_images(cfg: Config, datasets: Sequence[Any]) -> Iterator[NDArray[np.uint8]]:
    """A seeded choice of images as the file gets them: whole, or windows for a model of tiles."""
    tiling, rng = Tiling.of(cfg), np.random.default_rng(0)
    places = [(dataset, index) for dataset in datasets for index in range(len(dataset))]
    order, scale = rng.permutation(len(places)), tiling.resize.scale
    for place in np.resize(order, _IMAGES) if scale and places else order[:_IMAGES]:
        dataset, index = places[place]
        if is_read_as_table(dataset):
            table, row = dataset.table, dataset.rows[index]
            image, boxes = table.image(row), table.boxes[slice(*table.object_starts[row : row + 2])]
        else:
            image, boxes = to_rgb(dataset[index][0], intensity_range_of(cfg)), None
        if not scale:
            yield overview(image, 2 * max(tiling.tile))
            continue
        windows = replace(tiling.resize, crop_size=tiling.tile)
        view = windows.draw((image.shape[1], image.shape[0]), rng, boxes)
        if not windows.fixed_size:  # The file applies the scale.
            width, height = (max(round(side / scale), 1) for side in view.size)
            view = replace(view, size=(width, height))
        view.render(image, window := np.empty((*view.size[::-1], 3), np.uint8))
        yield window
