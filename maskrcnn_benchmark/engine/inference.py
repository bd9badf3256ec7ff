"""The original's `inference`."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from maskrcnn_benchmark.data.catalog import follow_classes
from maskrcnn_benchmark.data.loading.interface import SizedBatches, as_evaluation_loader
from maskrcnn_benchmark.engine.evaluator import Evaluator, TestSet
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.results import ExpectedResult
from maskrcnn_benchmark.evaluation.scoring import PROPOSALS
from maskrcnn_benchmark.modeling.detector import classes_of_model


def inference(
    model: nn.Module,
    data_loader: SizedBatches,
    dataset_name: str,
    iou_types: Sequence[str] = ("bbox",),
    box_only: bool = False,
    bbox_aug: bool = False,
    device: torch.device | str = "cuda",
    expected_results: Sequence[ExpectedResult] = (),
    expected_results_sigma_tol: float = 4,
    output_folder: str | None = None,
) -> object:
    """Score `model` on its own device. Rank 0 gets what `evaluate` returns, and the others None."""
    loader = as_evaluation_loader(data_loader)
    views = loader.views
    if bbox_aug and not views:
        raise InputError("bbox_aug needs a loader made with TEST.BBOX_AUG.ENABLED True.")
    if views and not bbox_aug:
        loader = copy.copy(loader)
        loader.views = replace(views, views=views.views[:1])
    follow_classes(loader.dataset, classes_of_model(model), is_train=False)
    evaluator = Evaluator(
        sets=[TestSet(dataset_name, loader, output_folder)],
        tasks=(PROPOSALS,) if box_only else tuple(iou_types),
        device=next(model.parameters()).device,
        expected=(expected_results, expected_results_sigma_tol),
    )
    evaluator(model)
    return evaluator.scores[0].original() if evaluator.scores else None
