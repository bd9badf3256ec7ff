"""A whole run, from a config to a scored model."""

import logging
import os
from contextlib import ExitStack, closing

from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.scaling import rescaled
from maskrcnn_benchmark.data.checks.overlap import warn_of_overlap
from maskrcnn_benchmark.data.loading.build import training_loader
from maskrcnn_benchmark.engine.distributed.ranks import parallelise
from maskrcnn_benchmark.engine.evaluator import build_evaluator
from maskrcnn_benchmark.engine.hooks.freezing import parameters_named
from maskrcnn_benchmark.engine.job import Job
from maskrcnn_benchmark.engine.parts import Parts, fit_schedule, fit_whitening, label_model
from maskrcnn_benchmark.engine.report import report_on_run
from maskrcnn_benchmark.engine.run_folder import claim, set_aside_earlier_run
from maskrcnn_benchmark.engine.steps.build import build_step, is_own_loader
from maskrcnn_benchmark.engine.steps.plain import StepOptions
from maskrcnn_benchmark.mlperf.timing import MLPerfRun
from maskrcnn_benchmark.modeling.detector import build_detection_model, classes_of_model, describe
from maskrcnn_benchmark.solver import make_lr_scheduler, make_optimizer
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.devices import deterministic, select_device
from maskrcnn_benchmark.utils.logger import setup_logger
from maskrcnn_benchmark.utils.miscellaneous import save_config
from maskrcnn_benchmark.utils.seeds import draw_seed, seed_everything
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer
from maskrcnn_benchmark.weights.starting import suit_weights

logger = logging.getLogger("maskrcnn_benchmark")


def prepare(cfg: Config, local_rank: int, distributed: bool) -> Parts:
    """The model and its solver, resumed or with their starting weights. No data is touched.

    The parts' config is a copy in which SEED is the run's seed.
    """
    if (scaled := rescaled(cfg)) is not cfg:
        logger.info(
            "SOLVER.REFERENCE_BATCH is %d, so batches of %d get BASE_LR %g and MAX_ITER %d",
            *(cfg.SOLVER.REFERENCE_BATCH, cfg.SOLVER.IMS_PER_BATCH),
            *(scaled.SOLVER.BASE_LR, scaled.SOLVER.MAX_ITER),
        )
    scaled = suit_weights(scaled)
    cfg = scaled.clone()
    cfg.defrost()
    device = select_device(cfg.MODEL.DEVICE, local_rank if distributed else None)
    drawn = cfg.SEED < 0
    cfg.SEED = comm.broadcast(draw_seed()) if drawn else cfg.SEED
    seed_everything(cfg.SEED)

    model = build_detection_model(cfg).to(device)
    if cfg.MODEL.FREEZE and not cfg.MODEL.UNFREEZE_AT:
        for parameter in parameters_named(model, cfg.MODEL.FREEZE).values():
            parameter.requires_grad_(False)
    optimizer = make_optimizer(cfg, model)
    scheduler = make_lr_scheduler(cfg, optimizer)
    checkpointer = DetectronCheckpointer(scaled, model, optimizer, scheduler, cfg.OUTPUT_DIR)
    arguments = {"iteration": 0, **checkpointer.load(cfg.MODEL.WEIGHT)}
    if drawn and "trainer" in arguments:
        cfg.SEED = arguments["trainer"]["seed"]
    logger.info("SEED is %d", cfg.SEED)
    checkpointer.cfg = cfg.clone()
    allow_unused = cfg.MODEL.ALLOW_UNUSED_PARAMETERS or cfg.MODEL.UNFREEZE_AT > 0
    wrapped = parallelise(model, device, allow_unused) if distributed else model
    return Parts(cfg, wrapped, optimizer, scheduler, checkpointer, device, arguments)


def train(cfg: Config, local_rank: int, distributed: bool, skip_test: bool = False) -> nn.Module:
    """Train or resume in OUTPUT_DIR, then score on DATASETS.TEST. Returns the model.

    If `distributed`, the process group must exist.
    """
    with ExitStack() as stack:
        stack.enter_context(claim(cfg.OUTPUT_DIR))
        if cfg.DETERMINISTIC:
            stack.enter_context(deterministic())
        if not logger.handlers:
            setup_logger(logger.name, cfg.OUTPUT_DIR, comm.get_rank())
        timed = stack.enter_context(closing(MLPerfRun(cfg))) if cfg.MLPERF.LOG else None
        parts = prepare(cfg, local_rank, distributed)
        _job(parts, distributed, skip_test, timed).run()
        if cfg.OUTPUT_DIR and comm.is_main_process():
            report_on_run(cfg)
    return parts.model


def _job(parts: Parts, distributed: bool, skip_test: bool, timed: MLPerfRun | None) -> Job:
    cfg, model, start = parts.cfg, parts.model, parts.arguments["iteration"]
    _warn_of_few_proposals(cfg)
    if cfg.SAVE_CHECKPOINTS and not parts.checkpointer.has_checkpoint():
        set_aside_earlier_run(cfg.OUTPUT_DIR, cfg.MODEL.WEIGHT)
    step = None
    if timed:
        step = build_step(cfg, model, parts.optimizer, parts.device, None)
        timed.start(cfg, step)
    loader = training_loader(cfg, distributed, start, cfg.SEED, classes_of_model(model))
    label_model(parts, loader)
    fit_schedule(parts, loader)
    fit_whitening(parts, loader)
    if step is None or not is_own_loader(loader):
        step = build_step(cfg, model, parts.optimizer, parts.device, loader)
    final_test = bool(cfg.DATASETS.TEST) and not skip_test
    evaluator = None
    repeatedly = cfg.SOLVER.EVALUATIONS and cfg.DATASETS.TEST
    if final_test or repeatedly or cfg.PER_EPOCH_EVAL or cfg.SOLVER.TEST_PERIOD:
        evaluator = build_evaluator(cfg, model, parts.device, distributed)
    if evaluator:
        warn_of_overlap(loader.dataset, [data.loader.dataset for data in evaluator.sets])
    if timed and evaluator:
        timed.describe(cfg, loader, evaluator.sets[0].loader)
    if cfg.OUTPUT_DIR:
        save_config(cfg, os.path.join(cfg.OUTPUT_DIR, "config.yml"))
    return Job(
        parts,
        step,
        loader,
        cfg.SEED,
        checkpoint_period=cfg.SOLVER.CHECKPOINT_PERIOD,
        evaluator=evaluator,
        test_period=cfg.SOLVER.TEST_PERIOD,
        per_epoch=cfg.PER_EPOCH_EVAL,
        final_test=final_test,
        first_hooks=[timed] if timed else [],
    )


def _warn_of_few_proposals(cfg: Config) -> None:
    """The original's cap counts a device's whole batch, so fewer devices leave each image less."""
    rpn, passes = cfg.MODEL.RPN, StepOptions.passes_of(cfg)
    if (
        not (rpn.USE_FPN and rpn.FPN_POST_NMS_PER_BATCH)
        or describe(cfg).classifies
        or cfg.MODEL.RPN_ONLY
        or cfg.MODEL.RETINANET_ON
    ):
        return
    images = -(-cfg.SOLVER.IMS_PER_BATCH // (comm.get_world_size() * passes))
    if (
        images > 2
        and images * cfg.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE > rpn.FPN_POST_NMS_TOP_N_TRAIN
    ):
        logger.warning(
            "%d images share %d proposals, fewer than the RoI heads would sample, which costs AP. "
            "Set MODEL.RPN.FPN_POST_NMS_PER_BATCH False, or raise "
            "MODEL.RPN.FPN_POST_NMS_TOP_N_TRAIN to %d.",
            *(images, rpn.FPN_POST_NMS_TOP_N_TRAIN, 1000 * images),
        )
