"""The original's `inference`."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from maskrcnn_benchmark.engine.evaluator import Evaluator, TestSet
from maskrcnn_benchmark.engine.ranks import select_device
from maskrcnn_benchmark.evaluation.scoring import PROPOSALS


def inference(
    model: nn.Module,
    data_loader: Any,
    dataset_name: str,
    iou_types: Sequence[str] = ("bbox",),
    box_only: bool = False,
    bbox_aug: bool = False,
    device: Any = "cuda",
    expected_results: Sequence[Any] = (),
    expected_results_sigma_tol: float = 4,
    output_folder: str | None = None,
) -> Any:
    """Score `model` on one loader. Rank 0 gets what `evaluate` returns, and the others None."""
    evaluator = Evaluator(
        [TestSet(dataset_name, data_loader, output_folder)],
        (PROPOSALS,) if box_only else tuple(iou_types),
        select_device(str(device)) if device != "cuda" else next(model.parameters()).device,
        expected=(expected_results, expected_results_sigma_tol),
    )
    evaluator(model)
    return evaluator.scores[0].original() if evaluator.scores else None
