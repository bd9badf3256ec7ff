"""The one way in which a run is put together, for `train`, `do_train` and `maskrcnn benchmark`.

A `Run` starts from a model with its solver. It is fed its data, and then executed with the hooks
that its config asks for.
"""

import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import FITTED_INPUT
from maskrcnn_benchmark.config.node import Values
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
from maskrcnn_benchmark.engine.distributed import parallelise, watching_ranks
from maskrcnn_benchmark.engine.evaluator import Evaluator
from maskrcnn_benchmark.engine.hooks.budget import TimeBudget
from maskrcnn_benchmark.engine.hooks.build import build_hooks
from maskrcnn_benchmark.engine.hooks.freezing import parameters_named
from maskrcnn_benchmark.engine.hooks.kept_classes import refuse_fresh_detector
from maskrcnn_benchmark.engine.hooks.profiling import Tracer
from maskrcnn_benchmark.engine.hooks.signals import Interruption
from maskrcnn_benchmark.engine.loop import Hook, Trainer
from maskrcnn_benchmark.engine.steps.build import build_step, is_own_loader
from maskrcnn_benchmark.engine.steps.plain import Step, StepOptions
from maskrcnn_benchmark.engine.summary import write_run_summary
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.results import USUAL_THRESHOLD
from maskrcnn_benchmark.modeling.class_layers import class_layers_of
from maskrcnn_benchmark.modeling.detector import (
    build_detection_model,
    classes_of_model,
    name_classes,
)
from maskrcnn_benchmark.modeling.detector.family import Network
from maskrcnn_benchmark.modeling.roi_heads.box_head import BoxHead
from maskrcnn_benchmark.modeling.roi_heads.head import fresh_heads
from maskrcnn_benchmark.solver import make_lr_scheduler, make_optimizer
from maskrcnn_benchmark.structures.classes import Classes, plain_name
from maskrcnn_benchmark.structures.model_info import info_of, set_info
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.devices import deterministic, dtype_name
from maskrcnn_benchmark.utils.seeds import seed_everything
from maskrcnn_benchmark.utils.wrappers import unwrap
from maskrcnn_benchmark.weights.changes import differ
from maskrcnn_benchmark.weights.checkpointer import Checkpointer, DetectronCheckpointer
from maskrcnn_benchmark.weights.class_rows import SavedRows, classes_to_keep
from maskrcnn_benchmark.weights.storage import Checkpoint

logger = logging.getLogger("maskrcnn_benchmark.trainer")


@dataclass
class Run:
    """The parts of one training run: its settings, model, solver, checkpointer and data."""

    cfg: Config
    """The frozen settings, in which SEED is the run's seed and REFERENCE_BATCH is carried out."""
    model: nn.Module
    optimizer: Optimizer
    scheduler: LRScheduler
    checkpointer: Checkpointer
    """A script may give `do_train` one of its own kind, or None."""
    device: torch.device
    arguments: Checkpoint = field(default_factory=dict)
    """`iteration`, and whatever else `checkpointer.load` returned."""
    trained_images: dict[str, int] = field(default_factory=dict)
    """How many images of each test set were trained on."""
    final_evaluator: Evaluator | None = None
    """The evaluator of DATASETS.FINAL_TEST, if that names any data."""
    step: Step = field(init=False)
    _loader: BaseTrainingLoader | None = field(default=None, init=False)
    has_callbacks: bool = False
    """Whether a script's own code runs between the steps."""
    start_knows_classes: bool = field(default=False, init=False)
    """Whether this is a new run from weights with all its heads and all the data's classes."""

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
        if cfg.MODEL.KEEP_CLASSES and not resumes:
            kept = classes_to_keep(checkpoint)
            set_info(model, classes=kept.classes, thresholds=kept.thresholds)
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
        """The folder that the run writes to. Empty if it writes nothing."""
        return getattr(self.checkpointer, "save_dir", "")

    @property
    def kept_classes(self) -> dict[str, float]:
        """The classes that only the starting weights know, each with its score threshold."""
        return self.arguments.get("kept_classes", {})

    def choose_step(self) -> Step:
        """Build the training step, and keep it as `step`.

        Before `feed`, the step is chosen for batches that this package makes from files.
        """
        self.step = build_step(
            self.cfg, self.model, self.optimizer, self.device, self._loader, self.has_callbacks
        )
        return self.step

    def feed(self, loader: SizedBatches) -> None:
        """Fit the classes, the schedule, the model and the step to the training data."""
        self._loader = as_training_loader(loader)
        network = unwrap(self.model)
        self._name_classes()
        self.fit_settings_to_data()
        tables = self.training_tables()
        knows_sizes = tables and not self.kept_classes  # The data does not show those of others.
        if knows_sizes and (scale := TrainedScale.of(tables, len(tables[0].classes))):
            set_info(network, trained_scale=scale.plain())
        if isinstance(network, Network):
            passes = comm.get_world_size() * StepOptions.passes_of(self.cfg)
            images_per_pass = -(-self.cfg.SOLVER.IMS_PER_BATCH // passes)
            if advice := network.advice(self.cfg, images_per_pass):
                logger.warning("%s", advice)
            if not self.cfg.INPUT.TILE_SCALE:
                _warn_of_crowds(network, tables)
            if tables and self.cfg.MODEL.ROI_BOX_HEAD.FEDERATED_CLASSES:
                _count_classes(network, tables, self.device)
            if isinstance(self.loader.source, ClassBatches):
                network.calibrate(self.loader.source.sample)
        if not (hasattr(self, "step") and is_own_loader(self.loader)):
            self.choose_step()

    def training_sets(self) -> list[TableDataset]:
        """The parts of the training data that have tables. A user's own data set has none."""
        dataset = self.loader.dataset
        parts = getattr(dataset, "datasets", [dataset])
        return [part for part in parts if isinstance(part, TableDataset)]

    def training_tables(self) -> list[AnnotationTable]:
        """The annotation tables of the training data."""
        return [part.table for part in self.training_sets()]

    def _name_classes(self) -> None:
        """Give the model its class names, and carry the weights' rows over to classes that stay.

        A model that has learned these classes keeps their order. Any other takes the data's.
        """
        dataset = self.loader.dataset
        classes = classes_of([dataset])
        known = classes_of_model(self.model)
        if self.cfg.MODEL.KEEP_CLASSES:
            self._check_keeping()
        if not classes:
            return
        if known and (self.iteration or set(known.names) == set(classes.names)):
            classes = known.with_keypoints_of([classes])
            follow_classes(dataset, classes, is_train=True)
        check_class_count(self.cfg, classes)
        if rows := getattr(self.checkpointer, "class_rows", None):
            tables = self.training_tables()
            taught = [t.classes.names[n - 1] for t in tables for n in set(t.labels.tolist())]
            # These take nothing from the starting weights, not even some rows.
            fresh = [key for key in self.checkpointer.report.fresh if key not in rows.tensors]
            if self.cfg.MODEL.KEEP_CLASSES:
                refuse_fresh_detector(unwrap(self.model), fresh)
                self._note_kept(rows, classes, taught)
                self.arguments["fresh_tensors"] = fresh
            else:
                rows.warn_of_lost(taught or classes.names)
            # One task chooses the best model, so a start with a fresh head could win with noise.
            has_all_heads = not fresh_heads(unwrap(self.model), fresh)
            self.start_knows_classes = has_all_heads and rows.knows(taught or classes.names)
            rows.carry_over(unwrap(self.model), classes.names)
            self.checkpointer.class_rows = None
        name_classes(self.model, classes)
        if self.kept_classes:
            for part in self.training_sets():  # The run's `labels.json` is made of these.
                part.categories = dict(zip(classes.ids, classes.names, strict=True))

    def _check_keeping(self) -> None:
        """Refuse MODEL.KEEP_CLASSES for a model or for data with which classes would be lost."""
        dataset = self.loader.dataset
        has_only_tables = len(self.training_sets()) == len(getattr(dataset, "datasets", [dataset]))
        has_class_rows = any(class_layers_of(unwrap(self.model)).values())
        if not (has_only_tables and has_class_rows and classes_of_model(self.model)):
            raise InputError(
                "MODEL.KEEP_CLASSES needs `train` or `fit`, data in files of labels, and a "
                "detector that declares its `class_layers`. Set it to False."
            )

    def _note_kept(self, rows: SavedRows, classes: Classes, taught: Sequence[str]) -> None:
        """Have checkpoints hold the classes that are kept, with their thresholds."""
        start = info_of(self.model)
        thresholds = dict(zip(map(plain_name, start.classes.names), start.thresholds))
        kept = [name for name in classes.names if name not in taught and rows.knows([name])]
        self.arguments["kept_classes"] = {
            name: thresholds.get(plain_name(name), USUAL_THRESHOLD) for name in kept
        }
        set_info(self.model, thresholds=())

    def fit_settings_to_data(self) -> None:
        """The one stage after `resolve`: take over what only the training data can decide.

        That is its intensity range, the flips that would mislabel it, and the steps of an epoch.
        MLPerf may not read data before its clock starts, and `do_train` brings its own loader.
        """
        fitted = dict(self.loader.fitted)
        solver = self.cfg.SOLVER
        lengths = {}
        if solver.MAX_EPOCHS:
            lengths["max_iter"] = len(self.loader)
            fitted["SOLVER.MAX_ITER"] = len(self.loader)
        warmup = round(solver.WARMUP_EPOCHS * self.steps_per_epoch()) if solver.WARMUP_EPOCHS else 0
        if warmup:
            lengths["warmup_iters"] = warmup
            fitted["SOLVER.WARMUP_ITERS"] = warmup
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

    def steps_per_epoch(self) -> int:
        if self.loader.iters_per_epoch is not None:
            return self.loader.iters_per_epoch
        return -(-len(self.loader.dataset) // self.cfg.SOLVER.IMS_PER_BATCH)

    def record_data(self, evaluator: Evaluator | None) -> DataRecord:
        """Record which images the run trains and scores on, and give the model that record."""
        network = unwrap(self.model)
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
        tested = [data.loader.dataset for data in evaluator.sets] if evaluator else []
        for dataset in tested:
            follow_classes(dataset, classes_of_model(self.model), is_train=False)
        warn_of_overlap(self.loader.dataset, tested)
        hooks = [*first_hooks, *build_hooks(self, evaluator, final_test), *last_hooks]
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
        starts = set(comm.all_gather(trainer.iteration))
        if len(starts) > 1:
            raise InputError(
                f"The ranks would resume after different steps, {sorted(starts)}. "
                "Put OUTPUT_DIR on a file system that all nodes share."
            )
        try:
            self._train(trainer)
        finally:
            self.step.release()
        return trainer.status

    def _train(self, trainer: Trainer) -> None:
        """Run the trainer while watching for signals and lost ranks, and sum up however it ends."""
        started = time.perf_counter()
        interruption = trainer.hook_of(Interruption)
        assert interruption is not None
        if trainer.iteration < trainer.max_iter:
            precision = dtype_name(self.step.options.dtype)
            logger.info("Start training on %s in %s", self.device, precision)
        with (
            deterministic() if self.cfg.DETERMINISTIC else nullcontext(),
            interruption.listening(),
            watching_ranks(
                self.cfg.RANK_TIMEOUT, partial(self._record_early_end, trainer, "failed")
            ),
        ):
            try:
                trainer.run()
            except BaseException as error:
                is_interrupt = isinstance(error, KeyboardInterrupt)
                self._record_early_end(trainer, "interrupted" if is_interrupt else "failed")
                raise
            write_run_summary(self, trainer)
        if trainer.status == "interrupted":
            interruption.exit()
        total = timedelta(seconds=round(time.perf_counter() - started))
        each = trainer.train_seconds / max(trainer.iteration, 1)
        logger.info("Total training time: %s (%.4f s / it)", total, each)

    def _record_early_end(self, trainer: Trainer, status: str) -> None:
        """Write the summary of a run that has failed or was cut short, if that is possible."""
        trainer.status = status
        with suppress(OSError):  # It would hide the cause, which may be the same full disk.
            write_run_summary(self, trainer)


def _count_classes(
    network: Network, tables: Sequence[AnnotationTable], device: torch.device
) -> None:
    """Tell each box head how many training images show each class, for the federated loss."""
    images = torch.zeros((network.class_count or 0) + 1, device=device)
    for counts in (table.images_of_labels() for table in tables):
        images[: len(counts)] += torch.from_numpy(counts).to(images)
    for head in network.modules():
        if isinstance(head, BoxHead):
            head.count_classes(images)


def _warn_of_crowds(network: Network, tables: Sequence[AnnotationTable]) -> None:
    """Warn if a training image has more objects than the model can learn from one image."""
    most = max((table.most_objects() for table in tables), default=0)
    limit = network.most_objects()
    if limit and most > limit:
        logger.warning(
            "An image has %d objects, but this model learns and finds at most %d in each. Choose "
            "one with more queries, or an R-CNN",
            most,
            limit,
        )
