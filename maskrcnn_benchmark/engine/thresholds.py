"""Store the suggested score thresholds with a run's models, once the run has ended."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from maskrcnn_benchmark.engine.evaluator import Evaluator, Results, TestSet
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.readings import labels_by_name
from maskrcnn_benchmark.evaluation.results import PER_CLASS, Metrics
from maskrcnn_benchmark.evaluation.truth import as_table_dataset
from maskrcnn_benchmark.reporting.mistakes import analyse
from maskrcnn_benchmark.reporting.review import MOST_IMAGES, ResultFiles, spaced_rows
from maskrcnn_benchmark.utils import run_files
from maskrcnn_benchmark.utils.logger import escaped
from maskrcnn_benchmark.weights.run_folder import RunFolder
from maskrcnn_benchmark.weights.storage import read_checkpoint, write_checkpoint

logger = logging.getLogger("maskrcnn_benchmark")

_MOST_LOGGED = 10


def store_thresholds(folder: str, evaluator: Evaluator) -> None:
    """Write a suggested score threshold for each class into a run's best and final checkpoints.

    Each model gets the thresholds of its own detections, if it was scored. A fault here does not
    fail the run.
    """
    run = RunFolder(folder)
    summary = run.read_summary()
    kept = summary.get("kept_classes", {})
    models = [
        (run.final_checkpoint, summary.get("results") or {}, ""),
        (run.best_checkpoint, summary.get("best") or {}, run_files.BEST_RESULTS),
    ]
    for path, results, subfolder in models:
        scored = [data for data in evaluator.sets if _has_objects(results.get(data.name, {}))]
        if path.is_file() and scored:
            try:
                _store_in_checkpoint(path, scored, subfolder, results, kept)
            except (InputError, OSError) as error:
                logger.warning("No thresholds were stored in %s: %s", path, error)


def _has_objects(metrics: Metrics) -> bool:
    """Whether a test set had labelled objects, which shows in its having scores by class."""
    return any(name.startswith(PER_CLASS) for name in metrics.get("bbox", ()))


def _store_in_checkpoint(
    path: Path, sets: Sequence[TestSet], subfolder: str, results: Results, kept: Mapping[str, float]
) -> None:
    """Add the thresholds to one checkpoint and log them, unless it does not name its classes.

    The `kept` classes of the starting weights keep their thresholds too.
    """
    checkpoint = read_checkpoint(path)
    names = checkpoint.get("class_names")
    if not names:
        return
    suggested = _suggest_thresholds(names, sets, subfolder, results)
    thresholds = [kept.get(name, own) for name, own in zip(names, suggested, strict=True)]
    checkpoint["thresholds"] = thresholds
    write_checkpoint(path, checkpoint)
    pairs = zip(names[:_MOST_LOGGED], thresholds)
    listed = ", ".join(f"{escaped(name)} {threshold}" for name, threshold in pairs)
    more = ", ..." if len(names) > _MOST_LOGGED else ""
    logger.info("With --threshold auto, %s uses %s%s", path.name, listed, more)


def _suggest_thresholds(
    names: Sequence[str], sets: Sequence[TestSet], subfolder: str, results: Results
) -> list[float]:
    """Return each class's threshold, from the detections in this `subfolder` of each set's results.

    The first test set with objects of a class counts. Others get the first set's overall one.
    """
    by_name: dict[str, float] = {}
    overall = []
    for data in sets:
        dataset = as_table_dataset(data.loader.dataset, masks=False)
        files = ResultFiles(Path(data.folder or "", subfolder), dataset, results[data.name])
        rows = spaced_rows(dataset, MOST_IMAGES)
        found = analyse(dataset, {row: files.boxes(row) for row in rows})
        overall.append(found.threshold)
        labelled = {*dataset.table.labels.tolist(), *found.class_thresholds}
        for name, label in labels_by_name(names, dataset).items():
            if label in labelled:
                by_name.setdefault(name, found.class_thresholds.get(label, found.threshold))
    return [by_name.get(name, overall[0]) for name in names]
