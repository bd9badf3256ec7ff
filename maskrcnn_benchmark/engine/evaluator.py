"""Detect on all ranks, and score on the first."""

import functools
import logging
import os
import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar, cast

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
from maskrcnn_benchmark.data.loading.interface import BaseEvaluationLoader
from maskrcnn_benchmark.data.record import record_of
from maskrcnn_benchmark.engine.distributed import Channel
from maskrcnn_benchmark.engine.faults import TESTING_MEMORY, explaining_memory
from maskrcnn_benchmark.engine.prefetch import on_device
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.cityscapes import official_scorer
from maskrcnn_benchmark.evaluation.detections import Detections, to_detections
from maskrcnn_benchmark.evaluation.results import (
    ExpectedResult,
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
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.fields import MASK, REFINED
from maskrcnn_benchmark.structures.image_list import ImageBatch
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
"""The threads that encode masks while a GPU goes on detecting."""
_TOO_LARGE_TO_KEEP = ("query_features", "mask_logits")

Results = dict[str, Metrics]
"""data set -> task -> metric -> fraction."""
ImageOutput = BoxList | list[int]
"""What a model predicts for one image: detections, or a classifier's likeliest labels."""


@dataclass(frozen=True)
class TestSet:
    """A data set to score on: its name, its loader, and the folder for its result files."""

    __test__ = False

    name: str
    loader: BaseEvaluationLoader
    folder: str | os.PathLike[str] | None = None


@dataclass
class RankOutput:
    """What one rank has predicted on one test set, by index in the data set."""

    predictions: dict[int, ImageOutput] = field(default_factory=dict)
    """The model's outputs, as `predictions.pth` keeps them."""
    detections: dict[int, Future[Detections]] = field(default_factory=dict)
    """The same in the form that is scored. Their masks may still be being encoded."""


@dataclass
class Evaluator:
    """Runs a detector on test sets and scores it.

    Calling it does all of `detect`, `score` and `conclude`. Every rank must take part.
    """

    sets: Sequence[TestSet]
    tasks: tuple[str, ...]
    device: torch.device
    dtype: torch.dtype = torch.float32
    scoring: ScoringOptions = field(default_factory=ScoringOptions)
    """Further arguments of `evaluation.score`."""
    expected: tuple[Sequence[ExpectedResult], float] = ((), 4)
    """TEST.EXPECTED_RESULTS and their tolerance."""

    def __post_init__(self) -> None:
        """Open the ranks' channel for scoring, and on a CPU keep freed memory for reuse."""
        if self.device.type == "cpu":
            keep_freed_pages()
        self.channel = Channel("scoring")
        self._warnings = OneTimeWarnings()
        self.scores: list[Scores] = []
        """On rank 0, the full scores of each set from the last call of `score`."""

    @property
    def datasets(self) -> dict[str, Any]:
        """The test sets' data by name. A user's own data set may be of any kind."""
        return {data.name: data.loader.dataset for data in self.sets}

    def write_to(self, folder: str) -> None:
        """Have result files go into this run folder from now on."""
        self.sets = [
            replace(data, folder=RunFolder(folder).results(data.name)) for data in self.sets
        ]

    def detect(self, model: Model) -> list[RankOutput]:
        """Run the model over this rank's images of each set."""
        encoders = ThreadPoolExecutor(_ENCODERS if self.device.type == "cuda" else 1, "encoder")
        has_masks = "segm" in self.tasks
        outputs = [RankOutput() for _ in self.sets]
        for data, output in zip(self.sets, outputs, strict=True):
            for index, found in self._predictions(model, data):
                assert isinstance(found, BoxList)
                size = _original_size(data.loader, index)
                found = found.to("cpu")
                kept = [name for name in found.fields() if name not in _TOO_LARGE_TO_KEEP]
                if found.has_field(REFINED):  # A fine mask takes up to half a megabyte.
                    kept.remove(MASK)
                output.predictions[index] = found.copy_with_fields(kept)
                output.detections[index] = encoders.submit(to_detections, found, size, has_masks)
        encoders.shutdown(wait=False)
        return outputs

    def _predictions(self, model: Model, data: TestSet) -> Iterator[tuple[int, ImageOutput]]:
        """Yield (index, output) for each of this rank's images: whole ones, then tiled ones."""
        name = data.name
        started = time.perf_counter()
        logger.info("Start evaluation on %s dataset(%d images).", name, len(data.loader.dataset))
        tiled = _tiled_images(model, data)
        loader = data.loader.without(tiled) if tiled else data.loader
        batches = self._image_batches(loader)
        count = 0
        with self._predicting(model, loader) as predict:
            for images, indices in progress(batches, f"Testing {name}", len(loader)):
                with explaining_memory(f"on {name}", loader, images, indices, TESTING_MEMORY):
                    found = predict(images)
                count += len(indices)
                yield from zip(map(int, indices), self._per_image(found), strict=True)
            if loader.tiling and isinstance(loader.dataset, TableDataset):
                tiler = self._tiler(model, loader, predict)
                for index, detections in self._tiled_predictions(tiler, data, tiled):
                    count += 1
                    yield index, detections
        seconds = time.perf_counter() - started
        each = seconds / max(count, 1)
        logger.info("Model inference time: %.1f s (%.4f s / img per device)", seconds, each)

    def _image_batches(
        self, loader: BaseEvaluationLoader
    ) -> Generator[tuple[ImageBatch, Sequence[int]], None, None]:
        """Yield each batch's images on the device, and their indices. Targets are not moved."""
        without_targets = ((images, None, indices) for images, _, indices in loader)
        for images, _, indices in on_device(without_targets, self.device):
            assert indices is not None
            # A script's loader may give a plain ImageList, which the models take as well.
            yield cast(ImageBatch, images), indices

    def _predicting(
        self, model: Model, loader: BaseEvaluationLoader
    ) -> AbstractContextManager[Predict]:
        """A block that gives the function from a batch to detections, with the loader's views."""
        return predicting(model, self.device, self.dtype, loader.views, loader.tiling)

    def _tiler(self, model: Model, loader: BaseEvaluationLoader, predict: Predict) -> Tiler:
        """The tiler that runs `predict` on the loader's large images."""
        assert loader.tiling is not None
        has_views = loader.views is not None
        return tiler_for(model, loader.tiling, predict, self.device, has_views, self._warnings)

    def _tiled_predictions(
        self, tiler: Tiler, data: TestSet, tiled: dict[int, int]
    ) -> Iterator[tuple[int, BoxList]]:
        """Yield (index, detections) for this rank's part of the `tiled` images.

        Ranks take an image each while there are enough, and then share each image's tiles.
        """
        dataset = data.loader.dataset
        table = dataset.table
        rank, ranks = data.loader.place
        if rank == 0:
            untiled = np.setdiff1d(dataset.rows, list(tiled.values()))
            if untiled.size:
                largest = untiled[table.sizes[untiled].prod(1, dtype=np.int64).argmax()]
                tiler.note_shrinking(table.file_names[largest], table.size(largest))
        indices = list(tiled)
        unshared_count = len(indices) // ranks * ranks
        shared = indices[unshared_count:]
        local = indices[rank:unshared_count:ranks] + shared
        if not local:
            return
        for index in progress(local, f"Testing {data.name} in tiles", len(local)):
            is_shared = index in shared
            row = tiled[index]
            tiler.place = (rank, ranks) if is_shared else (0, 1)
            found = tiler(table.image(row), table.file_names[row])
            if rank == 0 or not is_shared:
                yield index, found

    def forecast(self, model: Model, seconds: float) -> float:
        """How long `detect` would take on this rank, from trying it for about `seconds`."""
        return sum(self._forecast_set(model, data, seconds / len(self.sets)) for data in self.sets)

    def _forecast_set(self, model: Model, data: TestSet, seconds: float) -> float:
        """How long detecting on one set would take, from trying it for about `seconds`."""
        batch_started = time.perf_counter()
        tiled = _tiled_images(model, data)
        loader = data.loader.without(tiled) if tiled else data.loader
        min_batches = 2 if len(loader) > 10 else 1  # The first batch also pays for starting up.
        times: list[float] = []
        tile_seconds = 0.0
        with (
            closing(self._image_batches(loader)) as batches,
            self._predicting(model, loader) as predict,
        ):
            for images, indices in batches:
                with explaining_memory(f"on {data.name}", loader, images, indices, TESTING_MEMORY):
                    outputs = self._per_image(predict(images))
                if "segm" in self.tasks:  # Encoding the masks takes time too.
                    for index, found in zip(indices, outputs):
                        assert isinstance(found, BoxList)
                        to_detections(found.to("cpu"), _original_size(loader, int(index)), True)
                times.append(time.perf_counter() - batch_started)
                batch_started += times[-1]
                if len(times) >= min_batches and sum(times) >= seconds:
                    break
            if rows := list(tiled.values()):
                table = loader.dataset.table
                _, ranks = loader.place
                tiler = self._tiler(model, loader, predict)
                sizes = list(map(table.size, rows))
                tile_seconds = tiler.forecast(table.image(rows[0]), sizes) / ranks
        typical = fmean(times[1:] or times or [0])
        return tile_seconds + sum(times) + (len(loader) - len(times)) * typical

    def _per_image(self, found: Any) -> Sequence[ImageOutput]:
        """Split the model's output for a batch into what is kept for each image."""
        return found

    def losses(self, model: nn.Module) -> dict[str, float]:
        """The mean training losses on each test set, as `dataset/loss` and `dataset/<term>`.

        Sets that lack some labels, or are seen in test-time views or tiles, are left out.
        """
        means = {}
        for data in self.sets:
            dataset = data.loader.dataset
            lacks_labels = isinstance(dataset, TableDataset) and not all(
                map(dataset.has_truth, self.tasks)
            )
            if lacks_labels or data.loader.views or _tiled_images(model, data):
                continue
            with evaluating(model) as bare:
                by_rank = all_gather(self._summed_losses(bare, data.loader))
            images = sum(count for _, count in by_rank)
            names = dict.fromkeys(name for sums, _ in by_rank for name in sums)
            terms = {name: sum(sums.get(name, 0) for sums, _ in by_rank) / images for name in names}
            if not terms:
                continue
            for name, value in {"loss": sum(terms.values()), **terms}.items():
                means[f"{data.name}/{name}"] = value
        return means

    def _summed_losses(
        self, model: nn.Module, loader: BaseEvaluationLoader
    ) -> tuple[dict[str, float], int]:
        """The training losses of a model that is `evaluating`, summed over images, and their count.

        Batch norms keep their statistics. Batches with classes that the model lacks are skipped.
        """
        for module in model.modules():
            module.training = not isinstance(module, nn.modules.batchnorm._BatchNorm)
        sums: dict[str, float] = defaultdict(float)
        count = 0
        classes = getattr(model, "class_count", None)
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

    def score(self, outputs: Sequence[RankOutput]) -> Results:
        """Score all ranks' detections on rank 0, and give every rank the results.

        This may run in a thread beside training, as it has a channel of its own.
        """
        self.scores = []
        for data, output in zip(self.sets, outputs, strict=True):
            local = {index: future.result() for index, future in output.detections.items()}
            detections = self._gather_in_order(local)
            if is_main_process():
                dataset = data.loader.dataset
                found = score(dataset, detections, self.tasks, data.folder, **self.scoring)
                self.scores.append(found)
        return self.channel.broadcast({d.name: s.metrics for d, s in zip(self.sets, self.scores)})

    def conclude(self, outputs: Sequence[RankOutput], results: Results) -> None:
        """Finish a final evaluation: write `predictions.pth`, and check the expected results."""
        for data, output in zip(self.sets, outputs, strict=True):
            predictions = self._gather_in_order(output.predictions if data.folder else {})
            if data.folder and is_main_process():
                os.makedirs(data.folder, exist_ok=True)
                with atomic_write(Path(data.folder, run_files.PREDICTIONS)) as file:
                    torch.save(predictions, file)
            if is_main_process():
                check_expected_results(results[data.name], *self.expected)

    def __call__(self, model: Model) -> Results:
        """Evaluate the model on all sets, write the result files, and return the scores."""
        outputs = self.detect(model)
        results = self.score(outputs)
        self.conclude(outputs, results)
        return results

    def _gather_in_order(self, local: dict[int, T]) -> list[T]:
        """All ranks' items in the order of their indices on rank 0, and nothing elsewhere.

        An item that a script's sampler repeated counts once.
        """
        parts = self.channel.gather(local)
        merged = {index: item for part in parts for index, item in part.items()}
        return [merged[index] for index in sorted(merged)]


def _original_size(loader: BaseEvaluationLoader, index: int) -> tuple[int, int]:
    """The (width, height) of one of the loader's images before it was resized."""
    info = loader.dataset.get_img_info(index)
    return int(info["width"]), int(info["height"])


def _tiled_images(model: Model, data: TestSet) -> dict[int, int]:
    """The images of all ranks for which tiles are used or tried, as index -> table row."""
    dataset = data.loader.dataset
    tiling = data.loader.tiling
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
    """The evaluator of a classifier, which scores its top-1 and top-5 accuracy."""

    def detect(self, model: Model) -> list[RankOutput]:
        """Classify this rank's images of each test set."""
        return [RankOutput(dict(self._predictions(model, data))) for data in self.sets]

    def _per_image(self, found: torch.Tensor) -> list[list[int]]:
        """Each image's five likeliest labels, the best first."""
        return found.topk(min(5, found.shape[1])).indices.tolist()

    def score(self, outputs: Sequence[RankOutput]) -> Results:
        """Gather the ranks' predictions, and return each set's top-k accuracies on every rank."""
        results = {}
        for data, output in zip(self.sets, outputs, strict=True):
            ranked = cast(list[list[int]], self._gather_in_order(output.predictions))
            if ranked:
                metrics = top_accuracies(ranked, data.loader.dataset.labels)
                logger.info("%s", format_metrics(CLASSIFICATION, metrics))
                results[data.name] = {CLASSIFICATION: metrics}
        return self.channel.broadcast(results)


def evaluator_for(cfg: Config, sets: Sequence[TestSet], device: torch.device) -> Evaluator:
    """An evaluator of the given `sets`, with the config's tasks, precision and scoring."""
    outputs = describe(cfg)
    kind = ClassEvaluator if outputs.classifies else Evaluator
    return kind(
        sets=sets,
        tasks=outputs.tasks,
        device=device,
        dtype=resolve_dtype(cfg.DTYPE, device),
        scoring=scoring_options(cfg),
        expected=(cfg.TEST.EXPECTED_RESULTS, cfg.TEST.EXPECTED_RESULTS_SIGMA_TOL),
    )


def build_evaluator(
    cfg: Config, model: Model, device: torch.device, distributed: bool
) -> Evaluator:
    """The evaluator of DATASETS.TEST, which writes its files under `OUTPUT_DIR/inference`.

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
    """The evaluator of DATASETS.FINAL_TEST, or None if that is empty.

    Its sets get names that differ from those of DATASETS.TEST.
    """
    count = len(cfg.DATASETS.TEST)
    cfg = with_final_test(cfg)
    names = dataset_names(cfg, False)[count:]
    if not names:
        return None
    cfg = cfg.replaced({"DATASETS.TEST": cfg.DATASETS.TEST[count:], "TEST.EXPECTED_RESULTS": []})
    evaluator = build_evaluator(cfg, model, device, distributed)
    evaluator.sets = [
        TestSet(name, data.loader) for name, data in zip(names, evaluator.sets, strict=True)
    ]
    if cfg.OUTPUT_DIR:
        evaluator.write_to(cfg.OUTPUT_DIR)
    return evaluator
