"""The lines that end a run's log: its best scores, and the command to run next."""

import json
import logging
import shlex

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.utils.logger import escaped
from maskrcnn_benchmark.weights.run_folder import RunFolder, Summary

logger = logging.getLogger("maskrcnn_benchmark")


def log_outcome(cfg: Config) -> None:
    """Log the best scores of the run that has ended in OUTPUT_DIR, and the command to run next.

    A run that learned nothing ends with the likely causes instead of a command.
    """
    folder = RunFolder(cfg.OUTPUT_DIR)
    summary = folder.read_summary()
    _log_best_scores(summary)
    if kept := summary.get("kept_classes"):
        logger.info(
            "The model keeps %d class(es) that the data does not label. To see how well, give "
            "labelled images of them to `maskrcnn test`.",
            len(kept),
        )
    if has_start_won(summary):
        logger.warning(
            "Training did not improve on the starting weights, so they stay this run's model. "
            "The trained one is %s. More labels or a lower SOLVER.BASE_LR may help.",
            escaped(str(folder.final_checkpoint)),
        )
    if diagnosis := summary.get("learned_nothing"):
        lines = [f"This run learned next to nothing. {diagnosis['symptom']} Likely causes:"]
        lines += [f"  {cause}" for cause in diagnosis["causes"]]
        logger.warning("%s", "\n".join(map(escaped, lines)))
    elif cfg.SAVE_CHECKPOINTS and folder.model_path():
        logger.info("%s", escaped(_next_command(cfg)))


def has_start_won(summary: Summary) -> bool:
    """Whether the best model is the starting weights, since no trained one scored as high."""
    return summary.get("best_iteration") == 0 and bool(summary.get("chosen_by"))


def _log_best_scores(summary: Summary) -> None:
    """Log a line for each test set, with the best model's first metric of each task."""
    when = "the start" if has_start_won(summary) else f"step {summary.get('best_iteration')}"
    model = "best model" if summary.get("chosen_by") else "model"
    for name, tasks in summary.get("best", {}).items():
        scores = []
        for task, metrics in tasks.items():
            metric = next(iter(metrics), None)
            if _is_score(metrics.get(metric)):
                scores.append(f"{task} {metric} {metrics[metric]:.3f}")
        if scores:
            line = f"On {name}, the {model} ({when}) has {', '.join(scores)}."
            logger.info("%s", escaped(f"{line} {role_of(name, summary)}".rstrip()))


def _next_command(cfg: Config) -> str:
    """A sentence that ends with the shell command that puts the run's model to use."""
    folder = cfg.OUTPUT_DIR
    if folder.startswith("-"):  # It would be read as a flag.
        folder = f"./{folder}"
    if describe(cfg).classifies:
        purpose = "To score other images"
        words = ["maskrcnn", "test", folder, "--data", "PATH"]
    else:
        purpose = "To find objects in your images"
        words = ["maskrcnn", "predict", folder, "IMAGES", "--output", "DIR"]
    if cfg.IMPORTS:  # Modules are never imported on a checkpoint's word.
        words += ["IMPORTS", json.dumps(list(cfg.IMPORTS), ensure_ascii=False)]
    return f"{purpose}, run: {shlex.join(words)}"


def _is_score(value: float | None) -> bool:
    """Whether this is a real score. A task without ground truth has None or a negative one."""
    return value is not None and value >= 0


def role_of(name: str, summary: Summary) -> str:
    """A sentence on whether the data set of this name chose the best model, if that is known."""
    if not summary.get("chosen_by"):
        return ""
    choosers = [score.rsplit("/", 2)[0] for score in summary["chosen_by"].split(" + ")]
    if name in choosers:
        return "This set chose the model, so its scores lean high."
    return f"The model was chosen on {' and '.join(choosers)}, and this set had no part in that."
