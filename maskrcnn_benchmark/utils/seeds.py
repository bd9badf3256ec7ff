"""Random streams that are a function of a few numbers, such as a run's seed and a step."""

import random

import numpy as np
import torch


def seed_everything(*numbers: int, cuda: bool = True) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    state = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    random.seed(state)
    np.random.seed(state)
    torch.default_generator.manual_seed(state)
    if cuda and torch.cuda.is_initialized():
        torch.cuda.manual_seed(state)


def draw_seed() -> int:
    """Draw a seed from torch's generator, so that a script which seeds torch repeats its run."""
    return int(torch.randint(2**31, ()))
