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

_PICTURES, _THRESHOLD, _MOST_CLASSES = 4, 0.5, 100


class Previews(Hook):
    """Gives dashboards each class's AP and pictures."""

    def __init__(self, validation: Validation) -> None:
        self.validation = validation

    def after_evaluation(self, trainer: Trainer, evaluation: Evaluation) -> None:
        evaluator = self.validation.evaluator
        if "bbox" not in evaluator.tasks:
            return
        if dashboards := self.validation.monitor.dashboards:
            values, pictures = _class_scores(evaluation), self._pictures()
            for dashboard in dashboards:
                dashboard.write(evaluation.iteration, values)
                for name, picture in pictures.items():
                    dashboard.write_picture(evaluation.iteration, name, picture)

    def _pictures(self) -> dict[str, np.ndarray]:
        """The same few images of this rank's share each time, the truth on the left."""
        pictures = {}
        for data, share in zip(self.validation.evaluator.sets, self.validation.shares):
            dataset, indices = data.loader.dataset, sorted(share.detections)
            if not isinstance(dataset, TableDataset):
                continue
            for number, index in enumerate(indices[:: len(indices) // _PICTURES or 1][:_PICTURES]):
                row, found = dataset.rows[index], share.detections[index].result()
                try:
                    pair = truth_and_prediction(dataset.table, row, found, _THRESHOLD)
                except InputError as error:  # A user's subclass may get its images elsewhere.
                    logger.warning("No pictures of %s: %s", data.name, error)
                    break
                pictures[f"{data.name}/truth_and_prediction_{number + 1}"] = np.hstack(pair)
        return pictures


def _class_scores(evaluation: Evaluation) -> dict[str, float]:
    values = {}
    for dataset, tasks in evaluation.results.items():
        for task, metrics in tasks.items():
            names = [name for name in metrics if name.startswith(PER_CLASS)]
            for name in names if len(names) <= _MOST_CLASSES else ():
                values[f"{dataset}/{task}_classes/{name.replace('/', '_')}"] = metrics[name]
    return values
