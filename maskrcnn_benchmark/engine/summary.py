"""Sum up a run that has ended, in its `summary.json`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from maskrcnn_benchmark.engine.diagnosis import Outcome, diagnose
from maskrcnn_benchmark.engine.evaluator import Results
from maskrcnn_benchmark.engine.hooks.final_scores import BestModelTest
from maskrcnn_benchmark.engine.hooks.validation import Validation
from maskrcnn_benchmark.engine.loop import Trainer
from maskrcnn_benchmark.layers.native import operator_status
from maskrcnn_benchmark.reporting.history import History, write_summary
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.devices import dtype_name
from maskrcnn_benchmark.weights.run_folder import RunFolder

if TYPE_CHECKING:
    from maskrcnn_benchmark.engine.assembly import Run


def write_run_summary(run: "Run", trainer: Trainer) -> None:
    """Write how the run ended, where its time went, and what it scored. Only rank 0 writes."""
    if not (run.folder and comm.is_main_process()):
        return
    last_results = _last_results(trainer)
    best = RunFolder(run.folder).read_best() or {"iteration": trainer.iteration}
    is_last_best = best.get("iteration") == trainer.iteration
    best_results = best.get("results") or (last_results if is_last_best else {})
    final_test = trainer.hook_of(BestModelTest)
    final_results = final_test.results if final_test else {}
    diagnosis = None
    if trainer.status in ("completed", "target_reached"):
        outcome = _outcome(run, trainer, best_results or final_results, is_best="model" in best)
        diagnosis = diagnose(outcome)
    images = trainer.images * comm.get_world_size()
    write_summary(
        run.folder,
        status=trainer.status,
        iteration=trainer.iteration,
        train_seconds=trainer.train_seconds,
        images_per_second=images / trainer.train_seconds if images else 0.0,
        seconds={
            "data": trainer.data_seconds,
            "step": trainer.train_seconds - trainer.data_seconds,
            "evaluation": trainer.evaluation_seconds,
            "checkpoints": trainer.checkpoint_seconds,
        },
        operators=operator_status(trainer.device, trainer.step.options.dtype),
        graphs=asdict(trainer.step.graph_status()),
        preparation_seconds=trainer.step.preparation_seconds,
        dtype=dtype_name(trainer.step.options.dtype),
        seed=trainer.seed,
        results=(last_results | final_results) if is_last_best else last_results,
        best=best_results | final_results,
        best_iteration=best.get("iteration"),
        chosen_by=next(iter(best.get("score", {})), None),
        learned_nothing=diagnosis,
        kept_classes=run.kept_classes,
        trained_images=run.trained_images,
        changes=run.arguments.get("changes", []),
        origins=run.arguments.get("origins", {}),
    )


def _last_results(trainer: Trainer) -> Results:
    """The validation scores of the last step. Empty if that step was not evaluated."""
    validation = trainer.hook_of(Validation)
    if validation and validation.latest.iteration == trainer.iteration:
        return validation.latest.results
    return {}


def _outcome(run: "Run", trainer: Trainer, results: Results, is_best: bool) -> Outcome:
    """Gather what `diagnose` needs. `is_best` says that `results` are the best checkpoint's."""
    folder = RunFolder(run.folder)
    return Outcome(
        cfg=run.cfg,
        steps=trainer.iteration,
        results=results,
        losses=[loss for _, loss in History(Path(run.folder)).series["loss"]],
        tables=run.training_tables(),
        mask_files={name: folder.detections(name, "segm", is_best) for name in results},
    )
