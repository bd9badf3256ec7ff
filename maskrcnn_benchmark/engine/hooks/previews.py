"""What is kept of evaluations for people to look at."""

import logging

import numpy as np

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.engine.hooks.validation import Validation
from maskrcnn_benchmark.engine.loop import Evaluation, Hook, Trainer
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.results import PER_CLASS
from maskrcnn_benchmark.reporting.pictures import truth_and_prediction

logger = logging.getLogger("maskrcnn_benchmark.trainer")

_PICTURES = 4
_SCORE_THRESHOLD = 0.5
_MOST_CLASSES = 100


class Previews(Hook):
    """Sends each class's AP, and pictures of predictions, to the dashboards after evaluations."""

    def __init__(self, validation: Validation) -> None:
        self.validation = validation

    def after_evaluation(self, trainer: Trainer, evaluation: Evaluation) -> None:
        """Send the classes' scores and the pictures of detections to each dashboard."""
        evaluator = self.validation.evaluator
        if "bbox" not in evaluator.tasks:
            return
        if dashboards := self.validation.monitor.dashboards:
            values = _class_scores(evaluation)
            pictures = self._pictures()
            for dashboard in dashboards:
                dashboard.write(evaluation.iteration, values)
                for name, picture in pictures.items():
                    dashboard.write_picture(evaluation.iteration, name, picture)

    def _pictures(self) -> dict[str, np.ndarray]:
        """Pictures by name, each with the ground truth on the left and the prediction on the right.

        They show the same few of this rank's test images each time.
        """
        pictures = {}
        for data, output in zip(self.validation.evaluator.sets, self.validation.outputs):
            dataset = data.loader.dataset
            if not isinstance(dataset, TableDataset):
                continue
            indices = sorted(output.detections)
            stride = max(len(indices) // _PICTURES, 1)
            for number, index in enumerate(indices[::stride][:_PICTURES]):
                row = dataset.rows[index]
                found = output.detections[index].result()
                try:
                    pair = truth_and_prediction(dataset.table, row, found, _SCORE_THRESHOLD)
                except InputError as error:  # A user's subclass may get its images elsewhere.
                    logger.warning("No pictures of %s: %s", data.name, error)
                    break
                pictures[f"{data.name}/truth_and_prediction_{number + 1}"] = np.hstack(pair)
        return pictures


def _class_scores(evaluation: Evaluation) -> dict[str, float]:
    """Each class's AP as `dataset/task_classes/name`, unless there are too many classes."""
    values = {}
    for dataset, tasks in evaluation.results.items():
        for task, metrics in tasks.items():
            names = [name for name in metrics if name.startswith(PER_CLASS)]
            if len(names) > _MOST_CLASSES:
                continue
            for name in names:
                values[f"{dataset}/{task}_classes/{name.replace('/', '_')}"] = metrics[name]
    return values
