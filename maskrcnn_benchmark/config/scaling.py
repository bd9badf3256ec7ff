"""Carry a schedule over to another batch size."""

from maskrcnn_benchmark.config.node import Config

_STEP_COUNTS = ("MAX_ITER", "WARMUP_ITERS", "CHECKPOINT_PERIOD", "TEST_PERIOD")


def rescaled(cfg: Config) -> Config:
    """`cfg`, or a copy whose schedule trains on as many images, at the matching rate.

    The rate follows the batch size, or for Adam and Muon its square root. The copy's
    REFERENCE_BATCH is its own batch size, so it is not scaled twice.
    """
    if cfg.SOLVER.REFERENCE_BATCH in (0, cfg.SOLVER.IMS_PER_BATCH):
        return cfg
    cfg = cfg.clone()
    cfg.defrost()
    solver = cfg.SOLVER
    ratio = solver.IMS_PER_BATCH / solver.REFERENCE_BATCH
    gain = ratio**0.5 if solver.OPTIMIZER in ("adam", "adamw", "muon") else ratio

    def steps(count: int) -> int:
        return count and max(round(count / ratio), 1)

    solver.BASE_LR *= gain
    if solver.WARMUP_METHOD == "mlperf_linear":  # Its factor is the rise of the rate per step.
        solver.WARMUP_FACTOR *= gain * ratio
    solver.update({name: steps(solver[name]) for name in _STEP_COUNTS})
    cfg.MODEL.UNFREEZE_AT = steps(cfg.MODEL.UNFREEZE_AT)
    solver.STEPS = tuple(map(steps, solver.STEPS))
    solver.REFERENCE_BATCH = solver.IMS_PER_BATCH
    return cfg
