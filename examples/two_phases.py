"""Train everything on DATASETS.TRAIN, and then only the heads, on other data."""

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.extend import HOOKS, Freezer, Hook, Trainer, loader_for

CONFIG_KEYS = {"PHASE_2.START": 500, "PHASE_2.TRAIN": (), "PHASE_2.FREEZE": ("backbone",)}


class SwitchData(Hook):
    """It goes by the step's number, so a resumed run needs no state to find its phase."""

    def __init__(self, cfg: Config) -> None:
        self.cfg, self.start = cfg, cfg.PHASE_2.START

    def before_train(self, trainer: Trainer) -> None:
        first = max(trainer.iteration - self.start, 0)
        self.loader = loader_for(self.cfg, self.cfg.PHASE_2.TRAIN, trainer.model, first)

    def before_step(self, trainer: Trainer) -> None:
        if trainer.iteration >= self.start:
            trainer.loader = self.loader


@HOOKS.register("second_phase")
def second_phase(cfg: Config) -> list[Hook]:
    if not cfg.PHASE_2.TRAIN:
        raise InputError("PHASE_2.TRAIN is empty. Name an annotation file there.")
    return [SwitchData(cfg), Freezer(cfg.PHASE_2.FREEZE, start=cfg.PHASE_2.START)]
