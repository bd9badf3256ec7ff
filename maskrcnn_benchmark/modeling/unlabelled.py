"""Class losses for images whose data set does not label every class.

What matches no object in such an image may still be an object of an unlabelled class. In each
function, `unknown` marks the logits of those classes, in the rows that match no object.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_CERTAINLY_NOT = -30.0
"""A logit at which the loss of a negative is zero, within float32's precision."""


def cross_entropy(logits: Tensor, labels: Tensor, unknown: Tensor | None) -> Tensor:
    """Each row's cross-entropy [R] of `logits` [R, C]. Its `unknown` classes count as right too."""
    if unknown is None:
        return F.cross_entropy(logits, labels, reduction="none")
    is_right = unknown | (labels[:, None] == torch.arange(logits.shape[1], device=labels.device))
    return logits.logsumexp(1) - logits.masked_fill(~is_right, -torch.inf).logsumexp(1)


def without_loss(logits: Tensor, unknown: Tensor | None) -> Tensor:
    """Logits for a sigmoid loss, in which the `unknown` ones get no loss and no gradient."""
    return logits if unknown is None else logits.masked_fill(unknown, _CERTAINLY_NOT)


def objectness_weights(logits: Tensor, unknown: Tensor) -> Tensor:
    """The weights of losses on `logits` that score objects of any class.

    An `unknown` anchor counts as background as far as the network itself takes it for that. To
    leave them all out would leave no negatives where no set labels every class.
    """
    return torch.where(unknown, (-logits.detach()).sigmoid(), 1)
