"""Carry a schedule over to another batch size."""

from maskrcnn_benchmark.config.node import Config

_STEP_COUNTS = (
    "SOLVER.MAX_ITER",
    "SOLVER.WARMUP_ITERS",
    "SOLVER.CHECKPOINT_PERIOD",
    "SOLVER.TEST_PERIOD",
    "MODEL.UNFREEZE_AT",
)


def rescaling(cfg: Config) -> dict[str, object]:
    """The values that carry out SOLVER.REFERENCE_BATCH: as many images, at the matching rate.

    The rate follows the batch size, or for Adam and Muon its square root. REFERENCE_BATCH becomes
    the batch size itself, so that nothing is scaled twice.
    """
    solver = cfg.SOLVER
    if solver.REFERENCE_BATCH in (0, solver.IMS_PER_BATCH):
        return {}
    ratio = solver.IMS_PER_BATCH / solver.REFERENCE_BATCH
    gain = ratio**0.5 if solver.OPTIMIZER in ("adam", "adamw", "muon") else ratio

    def scaled(steps: int) -> int:
        """A number of steps at the new batch size. Only 0, which means never, becomes 0."""
        return max(round(steps / ratio), 1) if steps else 0

    values: dict[str, object] = {key: scaled(cfg.value(key)) for key in _STEP_COUNTS}
    values["SOLVER.STEPS"] = tuple(map(scaled, solver.STEPS))
    values["SOLVER.BASE_LR"] = solver.BASE_LR * gain
    if solver.WARMUP_METHOD == "mlperf_linear":  # Its factor is the rise of the rate per step.
        values["SOLVER.WARMUP_FACTOR"] = solver.WARMUP_FACTOR * (gain * ratio)
    values["SOLVER.REFERENCE_BATCH"] = solver.IMS_PER_BATCH
    return values


def rescaled(cfg: Config) -> Config:
    """The config with SOLVER.REFERENCE_BATCH carried out: a copy, if that changes anything."""
    values = rescaling(cfg)
    return cfg.replaced(values) if values else cfg
