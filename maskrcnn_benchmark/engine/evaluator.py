"""Detect on all ranks, and score on the first."""

import functools
import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.catalog import (
    check_class_count,
    classes_of,
    dataset_names,
    with_final_test,
)
from maskrcnn_benchmark.data.checks.mirroring import allows_mirrored_views
from maskrcnn_benchmark.data.datasets import CityScapesDataset, TableDataset
from maskrcnn_benchmark.data.datasets.table_dataset import is_read_as_table
from maskrcnn_benchmark.data.loading.build import evaluation_loaders
from maskrcnn_benchmark.data.record import record_of
from maskrcnn_benchmark.engine.distributed import Channel
from maskrcnn_benchmark.engine.faults import TESTING_MEMORY, explaining_memory
from maskrcnn_benchmark.engine.prefetch import on_device
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.cityscapes import official_scorer
from maskrcnn_benchmark.evaluation.detections import Detections, to_detections
from maskrcnn_benchmark.evaluation.results import (
    Metrics,
    Scores,
    check_expected_results,
    format_metrics,
    top_accuracies,
)
from maskrcnn_benchmark.evaluation.scoring import ScoringOptions, score, scoring_options
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.modeling.detector.classifier import Classifier
from maskrcnn_benchmark.modeling.detector.family import CLASSIFICATION, PROPOSALS
from maskrcnn_benchmark.predicting.predictor import predicting, tiler_for
from maskrcnn_benchmark.predicting.runners import Model, Predict, evaluating, runner_for
from maskrcnn_benchmark.predicting.tiles import OneTimeWarnings, Tiler
from maskrcnn_benchmark.reporting.console import progress
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils import run_files
from maskrcnn_benchmark.utils.comm import all_gather, is_main_process
from maskrcnn_benchmark.utils.devices import autocast, resolve_dtype
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.utils.memory import keep_freed_pages
from maskrcnn_benchmark.weights.run_folder import RunFolder

logger = logging.getLogger("maskrcnn_benchmark.inference")

T = TypeVar("T")

_ENCODERS = 4
_TOO_LARGE_TO_KEEP = ("query_features", "mask_logits")

Results = dict[str, Metrics]
"""data set -> task -> metric -> fraction."""


@dataclass(frozen=True)
class TestSet:
    __test__ = False

    name: str
    loader: Any
    folder: str | os.PathLike[str] | None = None


@dataclass
class Share:
    """One rank's results, by index in the data set. Masks may still be being encoded."""

    predictions: dict[int, Any] = field(default_factory=dict)
    detections: dict[int, Future[Detections]] = field(default_factory=dict)


@dataclass
class Evaluator:
    sets: Sequence[TestSet]
    tasks: tuple[str, ...]
    device: torch.device
    dtype: torch.dtype = torch.float32
    scoring: ScoringOptions = field(default_factory=ScoringOptions)
    """Further arguments of `evaluation.score`."""
    expected: tuple[Any, float] = ((), 4)
    """TEST.EXPECTED_RESULTS and their tolerance."""

    def __post_init__(self) -> None:
        if self.device.type == "cpu":
            keep_freed_pages()
        self.channel, self._warnings = Channel("scoring"), OneTimeWarnings()
        self.scores: list[Scores] = []
        """Of the last `score`, on rank 0."""

    @property
    def datasets(self) -> dict[str, Any]:
        return {data.name: data.loader.dataset for data in self.sets}

    def write_to(self, folder: str) -> None:
        self.sets = [
            replace(data, folder=RunFolder(folder).results(data.name)) for data in self.sets
        ]

    def detect(self, model: Model) -> list[Share]:
        """Run the model over this rank's share of each set."""
        encoders = ThreadPoolExecutor(_ENCODERS if self.device.type == "cuda" else 1, "encoder")
        shares = [Share() for _ in self.sets]
        for data, share in zip(self.sets, shares, strict=True):
            for index, found in self._predictions(model, data):
                info = data.loader.dataset.get_img_info(index)
                size = int(info["width"]), int(info["height"])
                found = found.to("cpu")
                kept = [name for name in found.fields() if name not in _TOO_LARGE_TO_KEEP]
                share.predictions[index] = found.copy_with_fields(kept)
                masks = "segm" in self.tasks
                share.detections[index] = encoders.submit(to_detections, found, size, masks)
        encoders.shutdown(wait=False)
        return shares

    def _predictions(self, model: Model, data: TestSet) -> Iterator[tuple[int, Any]]:
        name, loader, count, started = data.name, data.loader, 0, time.perf_counter()
        logger.info("Start evaluation on %s dataset(%d images).", name, len(loader.dataset))
        tiled = _tiled_images(model, data)
        loader = loader.without(tiled) if tiled else loader
        batches = on_device(((images, None, indices) for images, _, indices in loader), self.device)
        with self._predicting(model, loader) as predict:
            for images, _, indices in progress(batches, f"Testing {name}", len(loader)):
                with explaining_memory(f"on {name}", loader, images, indices, TESTING_MEMORY):
                    found = predict(images)
                count += len(indices)
                yield from zip(map(int, indices), self._kept(found), strict=True)
            if getattr(loader, "tiling", None) and isinstance(loader.dataset, TableDataset):
                for index, one in self._in_tiles(self._tiler(model, loader, predict), data, tiled):
                    count += 1
                    yield index, one
        seconds = time.perf_counter() - started
        each = seconds / max(count, 1)
        logger.info("Model inference time: %.1f s (%.4f s / img per device)", seconds, each)

    def _predicting(self, model: Model, loader: Any) -> AbstractContextManager[Predict]:
        views, tiling = getattr(loader, "views", None), getattr(loader, "tiling", None)
        return predicting(model, self.device, self.dtype, views, tiling)

    def _tiler(self, model: Model, loader: Any, predict: Predict) -> Tiler:
        has_views = loader.views is not None
        return tiler_for(model, loader.tiling, predict, self.device, has_views, self._warnings)

    def _in_tiles(
        self, tiler: Tiler, data: TestSet, tiled: dict[int, int]
    ) -> Iterator[tuple[int, Any]]:
        """Ranks take an image each while there are enough, and then share each image's tiles."""
        table, (rank, ranks) = data.loader.dataset.table, data.loader.place
        if (
            not rank
            and (whole := np.setdiff1d(data.loader.dataset.rows, list(tiled.values()))).size
        ):
            largest = whole[table.sizes[whole].prod(1, dtype=np.int64).argmax()]
            tiler.note_shrinking(table.file_names[largest], table.size(largest))
        indices, even = list(tiled), len(tiled) // ranks * ranks
        own = [*indices[rank:even:ranks], *indices[even:]]
        for index in progress(own, f"Testing {data.name} in tiles", len(own)) if own else ():
            is_shared, row = index in indices[even:], tiled[index]
            tiler.place = (rank, ranks) if is_shared else (0, 1)
            found = tiler(table.image(row), table.file_names[row])
            if not (is_shared and rank):
                yield index, found

    def forecast(self, model: Model, seconds: float) -> float:
        """How long `detect` would take on this rank, from trying it for about `seconds`."""
        return sum(self._forecast(model, data, seconds / len(self.sets)) for data in self.sets)

    def _forecast(self, model: Model, data: TestSet, seconds: float) -> float:
        loader, times, last = data.loader, list[float](), time.perf_counter()
        tiled, in_tiles = _tiled_images(model, data), 0.0
        loader = loader.without(tiled) if tiled else loader
        least = 2 if len(loader) > 10 else 1  # The first batch also pays for starting up.
        with (
            closing(on_device(((x, None, i) for x, _, i in loader), self.device)) as batches,
            self._predicting(model, loader) as predict,
        ):
            for images, _, indices in batches:
                with explaining_memory(f"on {data.name}", loader, images, indices, TESTING_MEMORY):
                    found = self._kept(predict(images))
                for index, one in zip(indices, found) if "segm" in self.tasks else ():
                    info = loader.dataset.get_img_info(int(index))
                    to_detections(one.to("cpu"), (int(info["width"]), int(info["height"])), True)
                times.append(time.perf_counter() - last)
                last += times[-1]
                if len(times) >= least and sum(times) >= seconds:
                    break
            if rows := list(tiled.values()):
                table, tiler = loader.dataset.table, self._tiler(model, loader, predict)
                in_tiles = tiler.forecast(table.image(rows[0]), list(map(table.size, rows)))
                in_tiles /= loader.place[1]
        return in_tiles + sum(times) + (len(loader) - len(times)) * fmean(times[1:] or times or [0])

    def _kept(self, found: Any) -> Any:
        """What is kept of a batch's output, for each image."""
        return found

    def losses(self, model: nn.Module) -> dict[str, float]:
        """The means of the training losses, as `dataset/loss` and `dataset/<term>`."""
        means = {}
        for data in self.sets:
            dataset = data.loader.dataset
            lacks_labels = isinstance(dataset, TableDataset) and not all(
                map(dataset.has_truth, self.tasks)
            )
            if lacks_labels or getattr(data.loader, "views", None) or _tiled_images(model, data):
                continue
            with evaluating(model) as bare:
                shares = all_gather(self._summed_losses(bare, data.loader))
            images = sum(count for _, count in shares)
            names = dict.fromkeys(name for sums, _ in shares for name in sums)
            terms = {name: sum(sums.get(name, 0) for sums, _ in shares) / images for name in names}
            for name, value in ({"loss": sum(terms.values()), **terms} if terms else {}).items():
                means[f"{data.name}/{name}"] = value
        return means

    def _summed_losses(self, model: nn.Module, loader: Any) -> tuple[dict[str, float], int]:
        """The training losses of a model that is `evaluating`, summed over images, and their count.

        Batch norms keep their statistics. Batches with classes that the model lacks are skipped.
        """
        for module in model.modules():
            module.training = not isinstance(module, nn.modules.batchnorm._BatchNorm)
        sums: dict[str, float] = defaultdict(float)
        count, classes = 0, getattr(model, "class_count", None)
        for images, targets, _ in on_device(loader, self.device):
            labels = targets if isinstance(targets, torch.Tensor) else Targets.of(targets).labels
            if classes and (labels > classes).any():
                continue
            with autocast(self.device, self.dtype):
                losses = model(images, targets)
            count += len(targets)
            for name, loss in losses.items():
                sums[name] += float(loss) * len(targets)
        return dict(sums), count

    def score(self, shares: Sequence[Share]) -> Results:
        """All ranks get the results. Safe beside training, as it has a channel of its own."""
        self.scores = []
        for data, share in zip(self.sets, shares, strict=True):
            own = {index: future.result() for index, future in share.detections.items()}
            detections = self._in_order(own)
            if is_main_process():
                dataset = data.loader.dataset
                found = score(dataset, detections, self.tasks, data.folder, **self.scoring)
                self.scores.append(found)
        return self.channel.broadcast({d.name: s.metrics for d, s in zip(self.sets, self.scores)})

    def conclude(self, shares: Sequence[Share], results: Results) -> None:
        """For a final evaluation: write `predictions.pth`, and check the expected results."""
        for data, share in zip(self.sets, shares, strict=True):
            predictions = self._in_order(share.predictions if data.folder else {})
            if data.folder and is_main_process():
                os.makedirs(data.folder, exist_ok=True)
                with atomic_write(Path(data.folder, run_files.PREDICTIONS)) as file:
                    torch.save(predictions, file)
            if is_main_process():
                check_expected_results(results[data.name], *self.expected)

    def __call__(self, model: Model) -> Results:
        shares = self.detect(model)
        results = self.score(shares)
        self.conclude(shares, results)
        return results

    def _in_order(self, own: dict[int, T]) -> list[T]:
        """On rank 0, everyone's items. One that a script's sampler repeated counts once."""
        merged = {index: item for part in self.channel.gather(own) for index, item in part.items()}
        return [merged[index] for index in sorted(merged)]


def _tiled_images(model: Any, data: TestSet) -> dict[int, int]:
    """The table rows of the items for which tiles are used or tried, on whichever rank."""
    dataset, tiling = data.loader.dataset, getattr(data.loader, "tiling", None)
    if not tiling:
        return {}
    tiling = runner_for(model).tiling(tiling)
    if not is_read_as_table(dataset):
        if tiling.mode == "always" or (tiling.given_scale and tiling.mode != "never"):
            raise InputError(
                f"Tiles are cut from image files, but {data.name} is a data set of your own kind "
                "or with its own transforms. Name its annotation file, or set TEST.TILES never."
            )
        return {}
    has_scales = functools.cache(lambda size: bool(tiling.scales(size)))
    rows = enumerate(dataset.rows.tolist())
    return {index: row for index, row in rows if has_scales(dataset.table.size(row))}


class ClassEvaluator(Evaluator):
    """Its predictions are each image's five likeliest labels, the best first."""

    def detect(self, model: Model) -> list[Share]:
        return [Share(dict(self._predictions(model, data))) for data in self.sets]

    def _kept(self, found: Any) -> Any:
        return found.topk(min(5, found.shape[1])).indices.tolist()

    def score(self, shares: Sequence[Share]) -> Results:
        results = {}
        for data, share in zip(self.sets, shares, strict=True):
            if ranked := self._in_order(share.predictions):
                metrics = top_accuracies(ranked, data.loader.dataset.labels)
                logger.info("%s", format_metrics(CLASSIFICATION, metrics))
                results[data.name] = {CLASSIFICATION: metrics}
        return self.channel.broadcast(results)


def evaluator_for(cfg: Config, sets: Sequence[TestSet], device: torch.device) -> Evaluator:
    outputs = describe(cfg)
    return (ClassEvaluator if outputs.classifies else Evaluator)(
        sets,
        outputs.tasks,
        device,
        resolve_dtype(cfg.DTYPE, device),
        scoring_options(cfg),
        (cfg.TEST.EXPECTED_RESULTS, cfg.TEST.EXPECTED_RESULTS_SIGMA_TOL),
    )


def build_evaluator(
    cfg: Config, model: Model, device: torch.device, distributed: bool
) -> Evaluator:
    """For DATASETS.TEST, with its files under `OUTPUT_DIR/inference`.

    An ONNX file brings its own classes, tasks and resizing.
    """
    if not cfg.DATASETS.TEST:
        raise InputError("There is nothing to evaluate on. Name a data set in DATASETS.TEST.")
    runner = runner_for(model)
    classes = runner.classes
    module = runner.module
    if classes and isinstance(module, Classifier) and module.flip_average:
        module.flip_average = allows_mirrored_views(cfg, classes)
    loaders = evaluation_loaders(cfg, distributed, classes, record_of(model), runner.resizes_images)
    if classes is None:
        check_class_count(cfg, classes_of(loader.dataset for loader in loaders))
    if PROPOSALS not in describe(cfg).tasks and any(
        isinstance(x.dataset, CityScapesDataset) for x in loaders
    ):
        official_scorer()  # A missing extra should show now, not after training.
    sets = [
        TestSet(name, loader, RunFolder(cfg.OUTPUT_DIR).results(name) if cfg.OUTPUT_DIR else None)
        for name, loader in zip(dataset_names(cfg, False), loaders, strict=True)
    ]
    evaluator = evaluator_for(cfg, sets, device)
    evaluator.tasks = runner.tasks(evaluator.tasks)
    return evaluator


def build_final_evaluator(
    cfg: Config, model: Model, device: torch.device, distributed: bool
) -> Evaluator | None:
    """For DATASETS.FINAL_TEST, if it has any. Their names differ from those of DATASETS.TEST."""
    count = len(cfg.DATASETS.TEST)
    cfg = with_final_test(cfg)
    if not (names := dataset_names(cfg, False)[count:]):
        return None
    cfg = cfg.replaced({"DATASETS.TEST": cfg.DATASETS.TEST[count:], "TEST.EXPECTED_RESULTS": []})
    evaluator = build_evaluator(cfg, model, device, distributed)
    evaluator.sets = [
        TestSet(name, data.loader) for name, data in zip(names, evaluator.sets, strict=True)
    ]
    if cfg.OUTPUT_DIR:
        evaluator.write_to(cfg.OUTPUT_DIR)
    return evaluator
