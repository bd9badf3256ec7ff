"""A run's last words: which data chose its model, how that scores, and if it learned nothing."""

import logging
from typing import Any

from maskrcnn_benchmark.utils.logger import escaped

logger = logging.getLogger("maskrcnn_benchmark")


def log_outcome(summary: dict[str, Any]) -> None:
    step = summary.get("best_iteration")
    model = "best model" if summary.get("chosen_by") else "model"
    for name, tasks in summary.get("best", {}).items():
        firsts = [(task, *next(iter(own.items()))) for task, own in tasks.items() if own]
        scores = [f"{task} {key} {value:.3f}" for task, key, value in firsts if _is_score(value)]
        if scores:
            line = f"On {name}, the {model} (step {step}) has {', '.join(scores)}."
            logger.info("%s", escaped(f"{line} {role_of(name, summary)}".rstrip()))
    if diagnosis := summary.get("learned_nothing"):
        lines = [f"This run learned next to nothing. {diagnosis['symptom']} Likely causes:"]
        lines += [f"  {cause}" for cause in diagnosis["causes"]]
        logger.warning("%s", "\n".join(map(escaped, lines)))


def _is_score(value: float | None) -> bool:
    """A task without ground truth has none."""
    return value is not None and value >= 0


def role_of(name: str, summary: dict[str, Any]) -> str:
    """A sentence on whether the data set of this name chose the best model, if that is known."""
    if not summary.get("chosen_by"):
        return ""
    choosers = [score.rsplit("/", 2)[0] for score in summary["chosen_by"].split(" + ")]
    if name in choosers:
        return "This set chose the model, so its scores lean high."
    return f"The model was chosen on {' and '.join(choosers)}, and this set had no part in that."
