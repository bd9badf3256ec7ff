"""Detect on all ranks, and score on the first."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.catalog import check_class_count, classes_of, dataset_names
from maskrcnn_benchmark.data.datasets import CityScapesDataset
from maskrcnn_benchmark.data.loading.build import evaluation_loaders
from maskrcnn_benchmark.engine.detection import Share, classify, detect, evaluating, summed_losses
from maskrcnn_benchmark.engine.distributed.ranks import Channel
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.cityscapes import official_scorer
from maskrcnn_benchmark.evaluation.results import (
    Metrics,
    Scores,
    check_expected_results,
    format_metrics,
    top_accuracies,
)
from maskrcnn_benchmark.evaluation.scoring import score
from maskrcnn_benchmark.modeling.detector import classes_of_model, describe
from maskrcnn_benchmark.modeling.detector.family import CLASSIFICATION, PROPOSALS
from maskrcnn_benchmark.utils.comm import all_gather, is_main_process
from maskrcnn_benchmark.utils.devices import resolve_dtype
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.utils.memory import keep_freed_pages

logger = logging.getLogger("maskrcnn_benchmark.inference")

T = TypeVar("T")

Results = dict[str, Metrics]
"""data set -> task -> metric -> fraction."""


@dataclass(frozen=True)
class TestSet:
    __test__ = False

    name: str
    loader: Any
    folder: str | os.PathLike[str] | None = None


@dataclass
class Evaluator:
    sets: Sequence[TestSet]
    tasks: tuple[str, ...]
    device: torch.device
    dtype: torch.dtype = torch.float32
    scoring: dict[str, Any] = field(default_factory=dict)
    """Further arguments of `evaluation.score`."""
    expected: tuple[Any, float] = ((), 4)
    """TEST.EXPECTED_RESULTS and their tolerance."""

    def __post_init__(self) -> None:
        if self.device.type == "cpu":
            keep_freed_pages()
        self.channel = Channel("scoring")
        self.scores: list[Scores] = []
        """Of the last `score`, on rank 0."""

    def detect(self, model: nn.Module) -> list[Share]:
        with evaluating(model) as bare:
            options = "segm" in self.tasks, self.device, self.dtype
            return [detect(bare, data.loader, data.name, *options) for data in self.sets]

    def losses(self, model: nn.Module) -> dict[str, float]:
        """The means of the training losses, as `dataset/loss` and `dataset/<term>`."""
        means = {}
        for data in self.sets:
            if getattr(data.loader, "views", None):
                continue
            with evaluating(model) as bare:
                shares = all_gather(summed_losses(bare, data.loader, self.device, self.dtype))
            images = sum(count for _, count in shares)
            names = dict.fromkeys(name for sums, _ in shares for name in sums)
            terms = {name: sum(sums.get(name, 0) for sums, _ in shares) / images for name in names}
            for name, value in ({"loss": sum(terms.values()), **terms} if terms else {}).items():
                means[f"{data.name}/{name}"] = value
        return means

    def score(self, shares: Sequence[Share]) -> Results:
        """All ranks get the results. Safe beside training, as it has a channel of its own."""
        self.scores = []
        for data, share in zip(self.sets, shares, strict=True):
            own = {index: future.result() for index, future in share.detections.items()}
            detections = self._in_order(own)
            if is_main_process():
                found = score(
                    data.loader.dataset, detections, self.tasks, data.folder, **self.scoring
                )
                self.scores.append(found)
        return self.channel.broadcast({d.name: s.metrics for d, s in zip(self.sets, self.scores)})

    def conclude(self, shares: Sequence[Share], results: Results) -> None:
        """For a final evaluation: write `predictions.pth`, and check the expected results."""
        for data, share in zip(self.sets, shares, strict=True):
            predictions = self._in_order(share.predictions if data.folder else {})
            if data.folder and is_main_process():
                os.makedirs(data.folder, exist_ok=True)
                with atomic_write(Path(data.folder, "predictions.pth")) as file:
                    torch.save(predictions, file)
            if is_main_process():
                check_expected_results(results[data.name], *self.expected)

    def __call__(self, model: nn.Module) -> Results:
        shares = self.detect(model)
        results = self.score(shares)
        self.conclude(shares, results)
        return results

    def _in_order(self, own: dict[int, T]) -> list[T]:
        """On rank 0, everyone's items. One that a script's sampler repeated counts once."""
        merged = {index: item for part in self.channel.gather(own) for index, item in part.items()}
        return [merged[index] for index in sorted(merged)]


class ClassEvaluator(Evaluator):
    """Its predictions are each image's five likeliest labels, the best first."""

    def detect(self, model: nn.Module) -> list[Share]:
        with evaluating(model) as bare:
            return [classify(bare, d.loader, d.name, self.device, self.dtype) for d in self.sets]

    def score(self, shares: Sequence[Share]) -> Results:
        results = {}
        for data, share in zip(self.sets, shares, strict=True):
            if ranked := self._in_order(share.predictions):
                metrics = top_accuracies(ranked, data.loader.dataset.labels)
                logger.info("%s", format_metrics(CLASSIFICATION, metrics))
                results[data.name] = {CLASSIFICATION: metrics}
        return self.channel.broadcast(results)


def evaluator_for(cfg: Config, sets: Sequence[TestSet], device: torch.device) -> Evaluator:
    return (ClassEvaluator if describe(cfg).classifies else Evaluator)(
        sets,
        describe(cfg).tasks,
        device,
        resolve_dtype(cfg.DTYPE, device),
        {"scorer": cfg.TEST.SCORER, "max_detections": cfg.TEST.MAX_DETECTIONS},
        (cfg.TEST.EXPECTED_RESULTS, cfg.TEST.EXPECTED_RESULTS_SIGMA_TOL),
    )


def build_evaluator(
    cfg: Config, model: nn.Module, device: torch.device, distributed: bool
) -> Evaluator:
    """For DATASETS.TEST, with its files under `OUTPUT_DIR/inference`."""
    if not cfg.DATASETS.TEST:
        raise InputError("There is nothing to evaluate on. Name a data set in DATASETS.TEST.")
    classes = classes_of_model(model)
    loaders = evaluation_loaders(cfg, distributed, classes)
    if classes is None:
        check_class_count(cfg, classes_of(loader.dataset for loader in loaders))
    if PROPOSALS not in describe(cfg).tasks and any(
        isinstance(x.dataset, CityScapesDataset) for x in loaders
    ):
        official_scorer()  # A missing extra should show now, not after training.
    sets = [
        TestSet(name, loader, Path(cfg.OUTPUT_DIR, "inference", name) if cfg.OUTPUT_DIR else None)
        for name, loader in zip(dataset_names(cfg, False), loaders, strict=True)
    ]
    return evaluator_for(cfg, sets, device)
