"""Round a layer's weights to whole steps so that its outputs change least on the inputs it gets.

Weights are rounded one input at a time, and those that remain make up for each error as far as
their inputs are correlated with that one (Frantar et al., GPTQ, 2022).
The bias takes the mean error.

Shapes: G groups, O outputs of a group, K inputs of an output, S samples.
"""

import torch
from torch import Tensor

MOST_STEPS = 64
"""A CPU without VNNI adds two products in 16 bits, and 2 * 255 * 64 fits where 65 would not."""
_BLOCK = 576
"""Errors are made up for within blocks of this many inputs: 64 channels of a 3x3 kernel."""
_DAMPING = 0.01


class Moments:
    """The sums of a layer's inputs, and of their products within each block."""

    def __init__(self) -> None:
        self.count, self.sums, self.products = 0, torch.zeros(()), dict[int, Tensor]()

    def add(self, inputs: Tensor) -> None:
        """`inputs` are [G, S, K]."""
        self.count, self.sums = self.count + inputs.shape[1], self.sums + inputs.sum(1)
        for n, block in enumerate(inputs.split(_BLOCK, 2)):
            self.products[n] = (block.mT @ block).add_(self.products.get(n, 0))

    def are_live(self) -> Tensor:
        """Which inputs [G, K] were ever other than zero."""
        return torch.cat([block.diagonal(0, 1, 2) for block in self.products.values()], 1) > 0

    def rounded(self, weights: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Multiples of `steps` [G, O] for `weights` [G, O, K], and what to add to the bias."""
        means, blocks = self.sums / self.count, []
        exact = (weights / steps[..., None]).split(_BLOCK, 2)
        for n, (block, mean) in enumerate(zip(exact, means.double().split(_BLOCK, 1), strict=True)):
            squares = self.products[n].double() / self.count
            covariance = squares - mean[:, :, None] * mean[:, None]
            variances = covariance.diagonal(0, 1, 2)
            # The second term covers the sums' own rounding, where an input hardly varies.
            variances += _DAMPING * variances.mean(1, True).abs()
            variances += 1e-4 * squares.diagonal(0, 1, 2) + 1e-20
            blocks.append(_compensated(block, covariance))
        result = torch.cat(blocks, 2) * steps[..., None]
        return result, ((weights - result) @ means[..., None])[..., 0]


def _compensated(exact: Tensor, covariance: Tensor) -> Tensor:
    """Whole numbers [G, O, K], chosen from the last input to the first."""
    factor = torch.linalg.cholesky(covariance)
    shares = (factor / factor.diagonal(0, 1, 2)[:, None]).mT.float().contiguous()
    exact = exact.mT.contiguous()
    errors = torch.zeros_like(exact)
    for k in reversed(range(exact.shape[1])):
        own = exact[:, k : k + 1]
        wanted = own.baddbmm(shares[:, k : k + 1, k + 1 :], errors[:, k + 1 :])
        errors[:, k : k + 1] = own - wanted.round_().clamp_(-MOST_STEPS, MOST_STEPS)
    return (exact - errors).round().mT
