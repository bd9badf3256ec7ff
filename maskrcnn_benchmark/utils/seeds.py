"""Random streams that are a function of a few numbers, such as a run's seed and a step."""

import random

import numpy as np
import torch


def seed_everything(*numbers: int, accelerators: bool = True) -> None:
    """Seed the global generators of Python, NumPy and torch.

    This runs at every step, where `torch.manual_seed` would format a traceback for each kind of
    accelerator that is not in use.
    """
    state = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    random.seed(state)
    np.random.seed(state)
    torch.default_generator.manual_seed(state)
    if accelerators:
        torch.mps.manual_seed(state)  # It does nothing in a build without MPS.
        for backend in (torch.cuda, torch.xpu):
            if backend.is_initialized():
                backend.manual_seed(state)


def draw_seed() -> int:
    """Draw a seed from torch's generator, so that a script which seeds torch repeats its run."""
    return int(torch.randint(2**31, ()))
