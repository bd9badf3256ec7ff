"""`resolve`: the one step from a command's merged layers to the frozen settings of its run.

`config.settings` states the precedence. After `resolve`, only `Run.fit_settings_to_data` makes
another config, for what cannot be known before the training data is read.
"""

import logging
from dataclasses import dataclass

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.scaling import rescaling
from maskrcnn_benchmark.config.settings import Origin, Settings
from maskrcnn_benchmark.data.given_data import given_classes
from maskrcnn_benchmark.errors import DownloadError
from maskrcnn_benchmark.runs.resume import EarlierRun
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.seeds import draw_seed
from maskrcnn_benchmark.weights.changes import Changes, change_line
from maskrcnn_benchmark.weights.own_model import with_fitted_input, with_stored_heads, with_weights
from maskrcnn_benchmark.weights.run_folder import file_of
from maskrcnn_benchmark.weights.sources import read_source
from maskrcnn_benchmark.weights.storage import Checkpoint

logger = logging.getLogger("maskrcnn_benchmark.trainer")


@dataclass(frozen=True)
class Resolution:
    """All that a run starts from."""

    settings: Settings
    source: str
    """The name of the weights or of the checkpoint to load, or "" for fresh weights."""
    checkpoint: Checkpoint
    earlier: EarlierRun | None
    """The run in OUTPUT_DIR that is resumed."""
    changes: Changes
    """How the request differs from that run's settings."""

    @property
    def origins(self) -> dict[str, str]:
        """The stored form of each key's origin. A key that is inherited keeps the one it had."""
        inherited = self.earlier.checkpoint.get("origins") if self.earlier else None
        origins = {}
        for key, origin in self.settings.origins.items():
            if origin is not Origin.RUN or inherited is None:
                origins[key] = origin.value
            elif key in inherited:
                origins[key] = inherited[key]
        return origins


def resolve(settings: Settings) -> Resolution:
    """Complete the settings from OUTPUT_DIR's run, or else from the starting weights.

    All ranks must call it, while they hold the folder's lock. No training data is touched.
    """
    requested = settings.cfg
    settings = _for_training(settings)
    _log_rescaling(requested, settings.cfg)
    earlier = EarlierRun.at(requested.OUTPUT_DIR, settings.cfg)
    changes: Changes = {}
    if earlier:
        source, checkpoint = earlier.source, earlier.checkpoint
        settings = for_resuming(settings, earlier)
        changes = earlier.changes(settings.cfg)
        if "MODEL.WEIGHT" in changes:
            ignored = change_line("MODEL.WEIGHT", changes["MODEL.WEIGHT"])
            logger.warning("Ignoring %s, which only a new OUTPUT_DIR would start from", ignored)
        if earlier.settings:
            settings = settings.imposed({"MODEL.WEIGHT": earlier.starting_weights}, Origin.RUN)
    else:
        try:
            source, checkpoint = _read_starting_weights(settings.cfg)
        except DownloadError as error:
            settings = _with_fallback_weights(settings, error)
            source, checkpoint = _read_starting_weights(settings.cfg)
        if classes := given_classes(requested, by_id="origin" in checkpoint):
            checkpoint["class_names"] = list(classes.names)
        settings = with_weights(settings, checkpoint, trains=True)
    settings = _with_seed(settings, earlier)
    logger.info("SEED is %d", settings.cfg.SEED)
    return Resolution(settings, source, checkpoint, earlier, changes)


def for_resuming(settings: Settings, earlier: EarlierRun) -> Settings:
    """The settings with which a request would go on with an earlier run."""
    settings = with_weights(_for_training(settings), earlier.checkpoint, trains=True)
    settings = with_fitted_input(settings, earlier.checkpoint)
    if earlier.settings.get("DATASETS.TRUST_PRELABELS"):  # A run keeps its validation truth.
        settings = settings.imposed({"DATASETS.TRUST_PRELABELS": True}, Origin.RUN)
    settings = with_stored_heads(settings, earlier.checkpoint)
    return settings


def _for_training(settings: Settings) -> Settings:
    """Carry out SOLVER.REFERENCE_BATCH, and drop the class names of the starting weights."""
    return settings.imposed({**rescaling(settings.cfg), "MODEL.CLASS_NAMES": ()}, Origin.DERIVED)


def _log_rescaling(requested: Config, cfg: Config) -> None:
    """Tell the user the rate and length that SOLVER.REFERENCE_BATCH led to, if it applied."""
    if cfg.SOLVER.REFERENCE_BATCH != requested.SOLVER.REFERENCE_BATCH:
        logger.info(
            "SOLVER.REFERENCE_BATCH is %d, so batches of %d get BASE_LR %g and MAX_ITER %d",
            requested.SOLVER.REFERENCE_BATCH,
            cfg.SOLVER.IMS_PER_BATCH,
            cfg.SOLVER.BASE_LR,
            cfg.SOLVER.MAX_ITER,
        )


def _read_starting_weights(cfg: Config) -> tuple[str, Checkpoint]:
    """The name and the contents of the weights that MODEL.WEIGHT stands for."""
    source = file_of(cfg.MODEL.WEIGHT)
    return source, read_source(source, cfg) if source else {}


def _with_fallback_weights(settings: Settings, error: DownloadError) -> Settings:
    """The settings with MODEL.FALLBACK_WEIGHT as MODEL.WEIGHT. Without one, raise the error."""
    fallback = settings.cfg.MODEL.FALLBACK_WEIGHT
    if not fallback:
        raise error
    logger.warning("%s Starting from %s instead.", error, fallback)
    return settings.imposed({"MODEL.WEIGHT": fallback}, Origin.MACHINE)


def _with_seed(settings: Settings, earlier: EarlierRun | None) -> Settings:
    """The settings with a SEED that all ranks share: the given one, the run's, or a new one."""
    if settings.cfg.SEED >= 0:
        return settings
    if earlier and "trainer" in earlier.checkpoint:
        seed = earlier.checkpoint["trainer"]["seed"]
    else:
        seed = draw_seed()
    return settings.imposed({"SEED": comm.broadcast(seed)}, Origin.MACHINE)
