"""The one way in which a run is put together, for `train`, `do_train` and `maskrcnn benchmark`.

A `Run` starts from a model with its solver. It is fed its data, and then executed with the hooks
that its config asks for.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import FITTED_INPUT
from maskrcnn_benchmark.config.node import Values, flatten
from maskrcnn_benchmark.config.settings import Origin
from maskrcnn_benchmark.data.catalog import check_class_count, classes_of, follow_classes
from maskrcnn_benchmark.data.checks.overlap import warn_of_overlap
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.data.loading.class_batches import ClassBatches
from maskrcnn_benchmark.data.loading.interface import (
    BaseTrainingLoader,
    SizedBatches,
    as_training_loader,
)
from maskrcnn_benchmark.data.measuring import TrainedScale
from maskrcnn_benchmark.data.record import DataRecord, count_trained, record_of
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.engine.diagnosis import Outcome, diagnose
from maskrcnn_benchmark.engine.distributed import parallelise, watching_ranks
from maskrcnn_benchmark.engine.evaluator import Evaluator, Results
from maskrcnn_benchmark.engine.hooks.averaging import WeightAverage
from maskrcnn_benchmark.engine.hooks.budget import TimeBudget
from maskrcnn_benchmark.engine.hooks.final_scores import BestModelTest
from maskrcnn_benchmark.engine.hooks.freezing import Freezer, parameters_named
from maskrcnn_benchmark.engine.hooks.monitor import Monitor
from maskrcnn_benchmark.engine.hooks.previews import Previews
from maskrcnn_benchmark.engine.hooks.profiling import DataWatch, Tracer
from maskrcnn_benchmark.engine.hooks.saving import BestKeeper, Saver
from maskrcnn_benchmark.engine.hooks.signals import Interruption
from maskrcnn_benchmark.engine.hooks.validation import (
    EarlyStopping,
    FinalTest,
    Timetable,
    Validation,
)
from maskrcnn_benchmark.engine.loop import HOOKS, Hook, Trainer
from maskrcnn_benchmark.engine.steps.build import build_step, is_own_loader
from maskrcnn_benchmark.engine.steps.plain import Step, StepOptions
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers.native import operator_status
from maskrcnn_benchmark.modeling.detector import (
    build_detection_model,
    classes_of_model,
    name_classes,
)
from maskrcnn_benchmark.modeling.detector.family import CLASSIFICATION, Network
from maskrcnn_benchmark.modeling.roi_heads.box_head import BoxHead
from maskrcnn_benchmark.reporting.history import History, write_summary
from maskrcnn_benchmark.solver import make_lr_scheduler, make_optimizer
from maskrcnn_benchmark.structures.model_info import set_info
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.devices import deterministic, dtype_name
from maskrcnn_benchmark.utils.seeds import seed_everything
from maskrcnn_benchmark.utils.wrappers import unwrap
from maskrcnn_benchmark.weights.changes import differ
from maskrcnn_benchmark.weights.checkpointer import Checkpointer, DetectronCheckpointer
from maskrcnn_benchmark.weights.run_folder import RunFolder
from maskrcnn_benchmark.weights.storage import Checkpoint

logger = logging.getLogger("maskrcnn_benchmark.trainer")


@dataclass
class Run:
    cfg: Config
    """The frozen settings, in which SEED is the run's seed and REFERENCE_BATCH is carried out."""
    model: nn.Module
    optimizer: Optimizer
    scheduler: Any
    checkpointer: Any
    device: torch.device
    arguments: dict[str, Any] = field(default_factory=dict)
    """`iteration`, and whatever else `checkpointer.load` returned."""
    trained_images: dict[str, int] = field(default_factory=dict)
    """How many images of each test set were trained on."""
    final_evaluator: Evaluator | None = None
    """For DATASETS.FINAL_TEST."""
    step: Step = field(init=False)
    _loader: BaseTrainingLoader | None = field(default=None, init=False)
    has_callbacks: bool = False
    """Whether a script's own code runs between the steps."""

    @staticmethod
    def build(
        cfg: Config,
        source: str,
        checkpoint: Checkpoint,
        resumes: bool,
        device: torch.device,
        distributed: bool,
    ) -> "Run":
        """The model and its solver, resumed from the checkpoint or starting from its weights.

        `cfg` must be resolved, as by `runs.settings.resolve`. No data is touched.
        """
        seed_everything(cfg.SEED)

        model = build_detection_model(cfg).to(device)
        if cfg.MODEL.FREEZE and not cfg.MODEL.UNFREEZE_AT:
            for parameter in parameters_named(model, cfg.MODEL.FREEZE).values():
                parameter.requires_grad_(False)
        optimizer = make_optimizer(cfg, model)
        scheduler = make_lr_scheduler(cfg, optimizer)
        checkpointer = DetectronCheckpointer(cfg, model, optimizer, scheduler, cfg.OUTPUT_DIR)
        arguments = {"iteration": 0, **checkpointer.restore(source, checkpoint, resumes)}
        if not resumes:
            set_info(model, data_record=record_of(model).inherited().plain())
        if distributed:
            allow_unused = cfg.MODEL.ALLOW_UNUSED_PARAMETERS or cfg.MODEL.UNFREEZE_AT > 0
            allow_unused |= isinstance(model, Network) and model.has_unused_parameters()
            model = parallelise(model, device, allow_unused)
        return Run(cfg, model, optimizer, scheduler, checkpointer, device, arguments)

    @property
    def iteration(self) -> int:
        """The steps that were done before this start."""
        return self.arguments.get("iteration", 0)

    @property
    def loader(self) -> BaseTrainingLoader:
        """The training loader that `feed` was given."""
        assert self._loader is not None, "The run has no data yet."
        return self._loader

    @property
    def folder(self) -> str:
        return getattr(self.checkpointer, "save_dir", "")

    def choose_step(self) -> Step:
        """Before `feed`, the step is chosen for batches that are made here from files."""
        self.step = build_step(
            self.cfg, self.model, self.optimizer, self.device, self._loader, self.has_callbacks
        )
        return self.step

    def feed(self, loader: SizedBatches) -> None:
        """Fit the classes, the schedule, the model and the step to the training data."""
        self._loader = as_training_loader(loader)
        network: Any = unwrap(self.model)
        self._name_classes(self.loader.dataset)
        self.fit_settings_to_data()
        tables = self._training_tables()
        if tables and (scale := TrainedScale.of(tables, len(tables[0].classes))):
            set_info(network, trained_scale=scale.plain())
        if isinstance(network, Network):
            passes = comm.get_world_size() * StepOptions.passes_of(self.cfg)
            if advice := network.advice(self.cfg, -(-self.cfg.SOLVER.IMS_PER_BATCH // passes)):
                logger.warning("%s", advice)
            _warn_of_crowds(network, [] if self.cfg.INPUT.TILE_SCALE else tables)
            if tables and self.cfg.MODEL.ROI_BOX_HEAD.FEDERATED_CLASSES:
                _count_classes(network, tables, self.device)
            if isinstance(self.loader.source, ClassBatches):
                network.calibrate(self.loader.source.sample)
        if not (hasattr(self, "step") and is_own_loader(self.loader)):
            self.choose_step()

    def _training_tables(self) -> list[AnnotationTable]:
        dataset = self.loader.dataset
        parts = getattr(dataset, "datasets", [dataset])
        return [part.table for part in parts if isinstance(part, TableDataset)]

    def _name_classes(self, dataset: Any) -> None:
        """A model that has learned these classes keeps their order. Any other takes the data's."""
        classes, known = classes_of([dataset]), classes_of_model(self.model)
        if not classes:
            return
        if known and (self.iteration or set(known.names) == set(classes.names)):
            classes = known.with_keypoints_of([classes])
            follow_classes(dataset, classes, is_train=True)
        check_class_count(self.cfg, classes)
        if rows := getattr(self.checkpointer, "class_rows", None):
            tables = self._training_tables()
            taught = [t.classes.names[n - 1] for t in tables for n in set(t.labels.tolist())]
            rows.warn_of_lost(taught or classes.names)
            rows.carry_over(unwrap(self.model), classes.names)
            self.checkpointer.class_rows = None
        name_classes(self.model, classes)

    def fit_settings_to_data(self) -> None:
        """The one stage after `resolve`: take over what only the training data can decide.

        That is its intensity range, the flips that would mislabel it, and the steps of an epoch.
        MLPerf may not read data before its clock starts, and `do_train` brings its own loader.
        """
        fitted = dict(self.loader.fitted)
        solver = self.cfg.SOLVER
        lengths = {}
        if solver.MAX_EPOCHS:
            lengths["max_iter"] = fitted["SOLVER.MAX_ITER"] = len(self.loader)
        if solver.WARMUP_EPOCHS and (warmup := round(solver.WARMUP_EPOCHS * self._epoch())):
            lengths["warmup_iters"] = fitted["SOLVER.WARMUP_ITERS"] = warmup
        if lengths and hasattr(self.scheduler, "replan"):
            self.scheduler.replan(**lengths)
        self.cfg = self.cfg.replaced(fitted)
        self._store_fitted(fitted)

    def _store_fitted(self, fitted: Values) -> None:
        """Have checkpoints hold the fitted settings, and beside them what had been asked for."""
        self.arguments.pop("requested", None)
        if not isinstance(self.checkpointer, Checkpointer) or self.checkpointer.cfg is None:
            return
        before = self.checkpointer.cfg
        self.checkpointer.cfg = before.replaced(fitted)
        changed = [key for key in fitted if differ(before.value(key), fitted[key])]
        if requested := {key: before.value(key) for key in changed if key not in FITTED_INPUT}:
            self.arguments["requested"] = requested
        if "origins" in self.arguments:
            self.arguments["origins"] |= dict.fromkeys(changed, Origin.DATA.value)

    def _epoch(self) -> int:
        """The steps of one epoch."""
        if self.loader.iters_per_epoch is not None:
            return self.loader.iters_per_epoch
        return -(-len(self.loader.dataset) // self.cfg.SOLVER.IMS_PER_BATCH)

    def record_data(self, evaluator: Evaluator | None) -> DataRecord:
        """Give the model the record of the run's data."""
        network: Any = unwrap(self.model)
        tests = evaluator.datasets if evaluator else {}
        with reading_once():
            record = DataRecord.of([self.loader.dataset], tests.values(), record_of(network))
            scored = tests | (self.final_evaluator.datasets if self.final_evaluator else {})
            record = record.with_scored(scored)
            self.trained_images = count_trained(record, scored)
        set_info(network, data_record=record.plain())
        return record

    def execute(
        self,
        evaluator: Evaluator | None = None,
        final_test: bool = False,
        first_hooks: Sequence[Hook] = (),
        last_hooks: Sequence[Hook] = (),
    ) -> str:
        """Train to the end, write `summary.json`, and return the trainer's status."""
        for data in evaluator.sets if evaluator else ():
            follow_classes(data.loader.dataset, classes_of_model(self.model), is_train=False)
        tested = [data.loader.dataset for data in evaluator.sets] if evaluator else []
        warn_of_overlap(self.loader.dataset, tested)
        hooks = [*first_hooks, *self._hooks(evaluator, final_test), *last_hooks]
        if steps := self.cfg.SOLVER.PROFILE_STEPS:
            hooks.insert(0, Tracer(self.folder, steps))
        trainer = Trainer(
            self.step, self.scheduler, self.loader, len(self.loader), self.cfg.SEED, hooks
        )
        trainer.iteration = self.iteration
        if saved := self.arguments.get("trainer"):
            trainer.load_state_dict(saved)
        if budget := trainer.hook_of(TimeBudget):
            budget.apply(trainer)
        if len(starts := set(comm.all_gather(trainer.iteration))) > 1:
            raise InputError(
                f"The ranks would resume after different steps, {sorted(starts)}. "
                "Put OUTPUT_DIR on a file system that all nodes share."
            )
        try:
            self._train(trainer)
        finally:
            self.step.release()
        return trainer.status

    def _hooks(self, evaluator: Evaluator | None, final_test: bool) -> Iterator[Hook]:
        cfg, solver = self.cfg, self.cfg.SOLVER
        if cfg.MODEL.FREEZE:
            yield Freezer(cfg.MODEL.FREEZE, end=cfg.MODEL.UNFREEZE_AT)
        if solver.EMA_DECAY:
            yield WeightAverage(self.model, solver.EMA_DECAY, solver.EMA_PERIOD, solver.EMA_START)
        for name in solver.HOOKS:
            made = HOOKS[name](cfg)
            yield from [made] if isinstance(made, Hook) else made
        budget = None
        if solver.MAX_MINUTES and hasattr(self.scheduler, "replan"):
            yield (budget := TimeBudget(solver, len(self.loader)))
        yield (monitor := Monitor(solver.LOG_PERIOD, self.folder, cfg.TRACKERS, flatten(cfg)))
        yield DataWatch()
        yield Interruption()
        yield Saver(
            self.checkpointer,
            solver.CHECKPOINT_PERIOD,
            self.arguments,
            on=cfg.SAVE_CHECKPOINTS,
            keep=solver.KEEP_CHECKPOINTS,
        )
        if evaluator:
            yield from self._evaluation_hooks(evaluator, monitor, final_test, budget)
        if last := self.final_evaluator:
            if budget and evaluator:
                budget.closing_evaluations = _images_of(last) / _images_of(evaluator)
            elif budget:
                budget.ration(last, Timetable((), 0, False), final_test=True)
            yield BestModelTest(last, self.folder)

    def _evaluation_hooks(
        self, evaluator: Evaluator, monitor: Monitor, final_test: bool, budget: TimeBudget | None
    ) -> Iterator[Hook]:
        cfg, solver, mlperf = self.cfg, self.cfg.SOLVER, self.cfg.MLPERF
        periods, targets = [(0, solver.TEST_PERIOD)], {}
        if cfg.PER_EPOCH_EVAL:
            first, between = mlperf.EVAL_EPOCHS
            periods.append((first * self._epoch(), between * self._epoch()))
            targets = {"bbox": mlperf.MIN_BBOX_MAP, "segm": mlperf.MIN_SEGM_MAP}
            targets[CLASSIFICATION] = mlperf.MIN_TOP1
        timetable = Timetable(periods, solver.EVALUATIONS, at_end=mlperf.LOG)
        if budget:
            budget.ration(evaluator, timetable, final_test)
        due = budget.due if budget else timetable
        validation = Validation(
            evaluator, monitor, due, targets, solver.TEST_PERIOD, cfg.TEST.BACKGROUND
        )
        saves = self.folder and cfg.SAVE_CHECKPOINTS and isinstance(self.checkpointer, Checkpointer)
        if saves and timetable.repeats and solver.KEEP_BEST and comm.is_main_process():
            folders = [data.folder for data in evaluator.sets]
            yield BestKeeper(self.checkpointer, folders, solver.BEST_BY_MEAN)
        if not mlperf.LOG:  # It would be on the clock.
            yield Previews(validation)
        if solver.PATIENCE:
            yield EarlyStopping(solver.PATIENCE, solver.BEST_BY_MEAN)
        yield validation
        if final_test:
            yield FinalTest(validation)

    def _train(self, trainer: Trainer) -> None:
        started, interruption = time.perf_counter(), trainer.hook_of(Interruption)
        assert interruption is not None
        if trainer.iteration < trainer.max_iter:
            precision = dtype_name(self.step.options.dtype)
            logger.info("Start training on %s in %s", self.device, precision)
        with (
            deterministic() if self.cfg.DETERMINISTIC else nullcontext(),
            interruption.listening(),
            watching_ranks(self.cfg.RANK_TIMEOUT, partial(self._give_up, trainer, "failed")),
        ):
            try:
                trainer.run()
            except BaseException as error:
                is_interrupt = isinstance(error, KeyboardInterrupt)
                self._give_up(trainer, "interrupted" if is_interrupt else "failed")
                raise
            self._summarise(trainer)
        if trainer.status == "interrupted":
            interruption.exit()
        total = timedelta(seconds=round(time.perf_counter() - started))
        each = trainer.train_seconds / max(trainer.iteration, 1)
        logger.info("Total training time: %s (%.4f s / it)", total, each)

    def _give_up(self, trainer: Trainer, status: str) -> None:
        trainer.status = status
        with suppress(OSError):  # It would hide the cause, which may be the same full disk.
            self._summarise(trainer)

    def _summarise(self, trainer: Trainer) -> None:
        if not (self.folder and comm.is_main_process()):
            return
        validation = trainer.hook_of(Validation)
        is_scored = validation and validation.latest.iteration == trainer.iteration
        images = trainer.images * comm.get_world_size()
        results = validation.latest.results if validation and is_scored else {}
        best = RunFolder(self.folder).read_best() or {"iteration": trainer.iteration}
        is_last = best.get("iteration") == trainer.iteration
        best_results = best.get("results") or (results if is_last else {})
        final = trainer.hook_of(BestModelTest)
        tested = final.results if final else {}
        diagnosis = None
        if trainer.status in ("completed", "target_reached"):
            diagnosis = diagnose(self._outcome(trainer, best_results or tested, "model" in best))
        write_summary(
            self.folder,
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
            results=results | tested if is_last else results,
            best=best_results | tested,
            best_iteration=best.get("iteration"),
            chosen_by=next(iter(best.get("score", {})), None),
            learned_nothing=diagnosis,
            trained_images=self.trained_images,
            changes=self.arguments.get("changes", []),
            origins=self.arguments.get("origins", {}),
        )

    def _outcome(self, trainer: Trainer, results: Results, is_best: bool) -> Outcome:
        """`is_best` says whether the `results` are those of the best checkpoint."""
        folder = RunFolder(self.folder)
        return Outcome(
            cfg=self.cfg,
            steps=trainer.iteration,
            results=results,
            losses=[loss for _, loss in History(Path(self.folder)).series["loss"]],
            tables=self._training_tables(),
            mask_files={name: folder.detections(name, "segm", is_best) for name in results},
        )


def _images_of(evaluator: Evaluator) -> int:
    return sum(map(len, evaluator.datasets.values()))


def _count_classes(
    network: Network, tables: Sequence[AnnotationTable], device: torch.device
) -> None:
    images = torch.zeros((network.class_count or 0) + 1, device=device)
    for counts in (table.images_of_labels() for table in tables):
        images[: len(counts)] += torch.from_numpy(counts).to(images)
    for head in network.modules():
        if isinstance(head, BoxHead):
            head.count_classes(images)


def _warn_of_crowds(network: Network, tables: Sequence[AnnotationTable]) -> None:
    most = max((table.most_objects() for table in tables), default=0)
    if most > (limit := network.most_objects() or most):
        logger.warning(
            "An image has %d objects, but this model learns and finds at most %d in each. Choose "
            "one with more queries, or an R-CNN",
            *(most, limit),
        )
