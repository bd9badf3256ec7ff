"""Store the suggested score thresholds with a run's models, once the run has ended."""

import logging
from pathlib import Path

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.engine.evaluator import Evaluator
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.readings import labels_by_name
from maskrcnn_benchmark.evaluation.results import PER_CLASS, Metrics
from maskrcnn_benchmark.evaluation.truth import as_table_dataset
from maskrcnn_benchmark.reporting.history import read_summary
from maskrcnn_benchmark.reporting.mistakes import analyse
from maskrcnn_benchmark.reporting.review import MOST_IMAGES, ResultFiles, spaced_rows
from maskrcnn_benchmark.utils.logger import escaped
from maskrcnn_benchmark.weights.names import BEST, FINAL
from maskrcnn_benchmark.weights.storage import read_checkpoint, write_checkpoint

logger = logging.getLogger("maskrcnn_benchmark")

_MOST_LOGGED = 10


def store_thresholds(folder: str, evaluator: Evaluator) -> None:
    """The best and the final model each get those of their own detections, if they were scored.

    The first test set with objects counts. A fault here does not fail the run.
    """
    summary = read_summary(folder)
    for name, scores, files in ((FINAL, "results", ""), (BEST, "best", "best")):
        path, results = Path(folder, f"{name}.pth"), summary.get(scores) or {}
        scored = (data for data in evaluator.sets if _has_objects(results.get(data.name, {})))
        if path.is_file() and (data := next(scored, None)):
            try:
                dataset = as_table_dataset(data.loader.dataset, masks=False)
                _store(path, dataset, Path(data.folder or "", files))
            except (InputError, OSError) as error:
                logger.warning("No thresholds were stored in %s: %s", path, error)


def _has_objects(metrics: Metrics) -> bool:
    return any(name.startswith(PER_CLASS) for name in metrics.get("bbox", ()))


def _store(path: Path, dataset: TableDataset, results: Path) -> None:
    files = ResultFiles(results, dataset)
    found = analyse(dataset, {row: files.boxes(row) for row in spaced_rows(dataset, MOST_IMAGES)})
    checkpoint = read_checkpoint(path)
    if names := checkpoint.get("class_names"):
        labels = labels_by_name(names, dataset)
        own = {name: found.class_thresholds.get(n, found.threshold) for name, n in labels.items()}
        checkpoint["thresholds"] = [own.get(name, found.threshold) for name in names]
        write_checkpoint(path, checkpoint)
        pairs = zip(names[:_MOST_LOGGED], checkpoint["thresholds"])
        listed = ", ".join(f"{escaped(name)} {threshold}" for name, threshold in pairs)
        more = ", ..." if len(names) > _MOST_LOGGED else ""
        logger.info("With --threshold auto, %s uses %s%s", path.name, listed, more)
