"""Make an exported model int8: calibrate on training images, and guard its validation AP."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import intensity_range_of
from maskrcnn_benchmark.config.settings import Request
from maskrcnn_benchmark.data.catalog import build_dataset
from maskrcnn_benchmark.data.datasets.table_dataset import is_read_as_table
from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.data.given_data import Data, GivenData, settings_to_score
from maskrcnn_benchmark.data.loading.tiling import Tiling
from maskrcnn_benchmark.data.loading.views import TILES_AT_OBJECTS, overview
from maskrcnn_benchmark.data.media.images import to_rgb
from maskrcnn_benchmark.data.record import DataRecord, record_of
from maskrcnn_benchmark.engine.evaluator import build_evaluator
from maskrcnn_benchmark.errors import ExportError, InputError
from maskrcnn_benchmark.export.quantising import Image, Quantiser
from maskrcnn_benchmark.export.runtime import ExportedModel
from maskrcnn_benchmark.export.writing import ToInt8

if TYPE_CHECKING:
    from onnx import ModelProto

MAX_AP_LOSS = 0.01
_CALIBRATION_IMAGES = 32
_FLOAT_SHARES = (0, 1 / 8, 1 / 4, 1 / 2)
"""The shares of the layers that stay float32, in the order in which they are tried."""


@dataclass(frozen=True)
class Int8:
    """The int8 step of an export, with the options that `--data` and `--max-ap-loss` give it."""

    data: Data | None
    max_loss: float
    overrides: Sequence[object]
    """The user's `KEY, VALUE, ...`, whose data sets count before those of `data`."""
    tell: Callable[[str], None]

    @staticmethod
    def of(
        is_wanted: bool,
        data: Data | None,
        max_loss: float | None,
        overrides: Sequence[object],
        tell: Callable[[str], None],
    ) -> "Int8 | None":
        """Check the options, and return the step, or None if no int8 file is wanted."""
        if not is_wanted and (data is not None or max_loss is not None):
            raise InputError("--data and --max-ap-loss are for an int8 file. Add --int8.")
        if max_loss is None:
            max_loss = MAX_AP_LOSS
        if not 0 <= max_loss <= 1:
            raise InputError(f"--max-ap-loss is {max_loss}. Give an AP from 0 to 1, such as 0.02.")
        return Int8(data, max_loss, overrides, tell) if is_wanted else None

    def __call__(self, cfg: Config, model: nn.Module) -> ToInt8:
        """Find the data, before any tracing, and return the step from a float32 graph to int8."""
        record = record_of(model)
        with reading_once():
            cfg = self._with_data(cfg, record)
            if not cfg.DATASETS.TEST and self.max_loss < 1:
                raise InputError(
                    "This model has no validation data to score an int8 file on. Name some with "
                    "--data, or give --max-ap-loss 1 to write the file unscored."
                )
            try:
                training = [
                    build_dataset(cfg, entry, is_train=True, record=record)
                    for entry in cfg.DATASETS.TRAIN
                ]
                for entry in cfg.DATASETS.TEST:
                    build_dataset(cfg, entry, is_train=False, record=record)
            except (InputError, FileNotFoundError) as error:
                remedy = "" if "--data" in str(error) else " --int8 takes other data with --data."
                raise InputError(f"{error}{remedy}") from error
        images = list(calibration_images(cfg, training))
        if not images:
            raise InputError("There are no training images to calibrate on. Name some with --data.")
        return partial(self._quantised, cfg, images)

    def _with_data(self, cfg: Config, record: DataRecord) -> Config:
        """Return the config with the data sets of `data`, and over those the overrides' own."""
        if self.data is not None:
            entries = [source.entry for source in GivenData.at(self.data, cfg).training]
            cfg = cfg.replaced({"DATASETS.TRAIN": entries})
            cfg = cfg.replaced(settings_to_score(self.data, cfg, record))
        if "DATASETS.TEST" in self.overrides[::2]:  # A set that the user names is scored whole.
            cfg = cfg.replaced({"DATASETS.HOLD_OUT": 0.0})
        data_overrides = []
        for key, value in zip(self.overrides[::2], self.overrides[1::2]):
            if str(key).startswith("DATASETS."):
                data_overrides += [key, value]
        return cfg.overridden(data_overrides)

    def _quantised(self, cfg: Config, images: Sequence[Image], proto: "ModelProto") -> "ModelProto":
        """Return the model with the most int8 layers that loses no more AP than is allowed.

        Without validation data, all layers are int8. If every try loses too much, this raises.
        """
        self.tell(f"Calibrating on {len(images)} training images")
        quantiser = Quantiser(proto, images)
        total = len(quantiser.layers)
        if not total:
            raise InputError("This model has no inner layer that int8 would speed up. Omit --int8.")
        if not cfg.DATASETS.TEST:
            self.tell("There is no validation data, so the int8 file is not scored")
            return quantiser(0)
        exported = ExportedModel(proto.SerializeToString())
        score = _scorer(cfg, exported)
        before = score(exported)
        if not any(value > MAX_AP_LOSS for value in before.values()):
            self.tell("The float32 model finds next to nothing in this data, so a loss cannot show")
        float_counts = dict.fromkeys(int(np.ceil(share * (total - 1))) for share in _FLOAT_SHARES)
        losses = []
        for float_layers in float_counts:
            candidate = quantiser(float_layers)
            after = score(ExportedModel(candidate.SerializeToString()))
            self.tell(f"With {total - float_layers} of {total} inner layers in int8:")
            for name, value in before.items():
                self.tell(f"  {name} AP: float32 {value:.4f}, int8 {after[name]:.4f}")
            loss, name = max(((before[n] - after[n], n) for n in before), default=(0, ""))
            losses.append((loss, name))
            if loss <= self.max_loss:
                facts = {"layers": total - float_layers, "float32_AP": before, "AP": after}
                candidate.metadata_props.add(key="int8", value=json.dumps(facts))
                return candidate
        loss, name = min(losses)
        raise ExportError(
            f"At best, int8 loses {loss:.4f} of {name} AP, and {self.max_loss} is allowed. Omit "
            f"--int8, or accept that with --max-ap-loss {np.ceil(loss * 1000) / 1000}."
        )


def _scorer(cfg: Config, exported: ExportedModel) -> Callable[[ExportedModel], dict[str, float]]:
    """Return a function that gives a file's AP, as `test` would, for each labelled set and task."""
    cfg = exported.config_for(Request(overrides=["OUTPUT_DIR", ""], base=cfg))
    evaluator = build_evaluator(cfg, exported, torch.device("cpu"), distributed=False)

    def score(model: ExportedModel) -> dict[str, float]:
        """Evaluate the model, and return the AP of each test set and task that has one."""
        return {
            f"{name} {task}": metrics["AP"]
            for name, tasks in evaluator.score(evaluator.detect(model)).items()
            for task, metrics in tasks.items()
            if metrics.get("AP", -1) >= 0
        }

    return score


def calibration_images(cfg: Config, datasets: Sequence[Any]) -> Iterator[Image]:
    """Yield a seeded choice of images as the file gets them: whole, or windows if it sees tiles."""
    tiling = Tiling.of(cfg)
    scale = tiling.resize.scale
    rng = np.random.default_rng(0)
    items = [(dataset, index) for dataset in datasets for index in range(len(dataset))]
    order = rng.permutation(len(items))
    if scale and items:  # An image may give several windows.
        order = np.resize(order, _CALIBRATION_IMAGES)
    for item in order[:_CALIBRATION_IMAGES]:
        dataset, index = items[item]
        if is_read_as_table(dataset):
            table = dataset.table
            row = dataset.rows[index]
            image = table.image(row)
            boxes = table.boxes[table.object_starts[row] : table.object_starts[row + 1]]
        else:
            image = to_rgb(dataset[index][0], intensity_range_of(cfg))
            boxes = None
        if not scale:
            yield overview(image, 2 * max(tiling.tile))
            continue
        windows = replace(tiling.resize, crop_size=tiling.tile, at_objects=TILES_AT_OBJECTS)
        view = windows.draw((image.shape[1], image.shape[0]), rng, boxes)
        if not windows.fixed_size:  # The file applies the scale.
            width, height = (max(round(side / scale), 1) for side in view.size)
            view = replace(view, size=(width, height))
        width, height = view.size
        window = np.empty((height, width, image.shape[2]), np.uint8)
        view.render(image, window)
        yield window
