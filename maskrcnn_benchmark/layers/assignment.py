"""Hungarian matching on the device: the cheapest one-to-one assignment of objects to queries.

Shapes: S problems, Q queries, G slots for objects.
"""

from importlib.util import find_spec

import torch
from torch import Tensor

from maskrcnn_benchmark.layers.native import Arguments, Field, Kernel, launch

UNMATCHED = -1
WORST_COST = 1e9
"""The bound on a cost's size. Beside a larger one, float64 would round the other costs away."""

_THREADS = 128  # as in csrc/cuda/assignment.cu


def _native(costs: Tensor, counts: Tensor) -> Tensor:
    """`assign` by the native kernel."""
    problems, queries, slots = costs.shape
    chosen = counts.new_empty(problems, slots)
    reals = costs.new_empty(problems, 3, max(queries, slots), dtype=torch.float64)
    integers = costs.new_empty(problems, 4, max(queries, slots), dtype=torch.int32)
    tensors = [costs.float().contiguous(), counts.contiguous(), chosen, reals, integers]
    fields: list[Field] = [*tensors, problems, queries, slots, WORST_COST]
    launch("assignment", "assign", fields, grid=(problems, 1), block=_THREADS)
    return chosen


def _twin(costs: Tensor, counts: Tensor) -> Tensor:
    """`assign` by SciPy, on the host."""
    from scipy.optimize import linear_sum_assignment

    finite = costs.double().nan_to_num(WORST_COST, WORST_COST, WORST_COST)
    tables = finite.clamp(-WORST_COST, WORST_COST).numpy(force=True)
    chosen = torch.full((len(costs), costs.shape[2]), UNMATCHED)
    for table, count, row in zip(tables, counts.tolist(), chosen.numpy(), strict=True):
        queries, slots = linear_sum_assignment(table[:, : max(count, 0)])
        row[slots] = queries
    return chosen.to(costs.device)


def _example(generator: torch.Generator) -> Arguments:
    """Random arguments on which the kernel is checked against its twin."""
    return torch.randn(4, 9, 12, generator=generator), torch.tensor([4, 0, 9, 12])


# SciPy comes with the extra of the only models that assign. Without it there is nothing to check,
# and a failed check would cost every other model its graphs.
KERNEL = Kernel("assignment", _native, _twin, _example if find_spec("scipy") else None)


@torch.library.custom_op("maskrcnn::assign", mutates_args=())
def assign(costs: Tensor, counts: Tensor) -> Tensor:
    """Each object's query [S, G] in the assignment whose sum of `costs` [S, Q, G] is least.

    Only the first `counts` [S] slots hold objects. The other slots are UNMATCHED, and so are the
    objects for which no query is left. A cost that is not finite counts as WORST_COST.
    """
    if costs.dim() != 3 or counts.shape != costs.shape[:1]:
        raise ValueError(
            f"expected a count for each table, got {list(counts.shape)} and {list(costs.shape)}"
        )
    return KERNEL(costs, counts.long())


@assign.register_fake
def _fake_assign(costs: Tensor, counts: Tensor) -> Tensor:
    """The operator's output for tracing: the right shape and dtype, with no values."""
    return costs.new_empty(costs.shape[0], costs.shape[2], dtype=torch.long)
