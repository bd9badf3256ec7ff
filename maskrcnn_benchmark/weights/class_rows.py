"""Keep what starting weights know about the classes that the new data shares with them."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

logger = logging.getLogger(__name__)

_SCORES = "roi_heads.box.predictor.cls_score"
_BOXES = "roi_heads.box.predictor.bbox_pred"
_MASKS = "roi_heads.mask.predictor.mask_fcn_logits"
_DENSE_SCORES = "rpn.head.cls_logits"
_LOGITS = "class_logits"
_LAYERS = _SCORES, _BOXES, _MASKS, _DENSE_SCORES, _LOGITS


class ClassRows:
    """Make it before `checkpoint` is loaded, and carry over once the data's classes are known."""

    def __init__(self, model: nn.Module, checkpoint: Mapping[str, Any]) -> None:
        self.names, saved = list(checkpoint["class_names"]), checkpoint["model"]
        self.tensors: dict[str, tuple[Tensor, Tensor]] = {
            key: (fresh.clone(), saved[key])
            for key, fresh in model.state_dict().items()
            if key.rpartition(".")[0] in _LAYERS and key in saved
        }

    def carry_over(self, model: Any, names: Sequence[str]) -> None:
        if not self.tensors:
            return
        if list(names) == self.names and all(a.shape == b.shape for a, b in self.tensors.values()):
            return
        old = {_plain(name): label for label, name in enumerate(self.names, 1)}
        shared = {n: old[_plain(name)] for n, name in enumerate(names, 1) if _plain(name) in old}
        state = model.state_dict()
        for key, (fresh, saved) in self.tensors.items():
            if (layout := self._layout(model, key)) is None:
                continue
            outer, inner, first, old_first = layout
            rows = fresh.unflatten(0, (outer, -1, inner))
            if len(saved) % (outer * inner) == 0 and saved.shape[1:] == fresh.shape[1:]:
                old_rows = saved.unflatten(0, (outer, -1, inner))
                for new, before in ({0: 0} | shared).items():
                    if first <= new and old_first <= before < old_first + old_rows.shape[1]:
                        rows[:, new - first] = old_rows[:, before - old_first]
            with torch.no_grad():
                state[key].copy_(fresh)
        kept = ", ".join(names[label - 1] for label in shared) or "none"
        logger.info("The weights have other classes. Rows kept by name: %s", kept)

    def _layout(self, model: Any, key: str) -> tuple[int, int, int, int] | None:
        """Rows are [outer, labels, inner]; then the first label, now and as saved."""
        layer, (fresh, saved) = key.rpartition(".")[0], self.tensors[key]
        if layer == _DENSE_SCORES:
            if (rules := getattr(model.rpn, "rules", None)) is None:  # An RPN has no classes.
                return None
            anchors = len(fresh) // rules.columns
            return anchors, 1, rules.first_label, int(len(saved) != anchors * (len(self.names) + 1))
        if layer == _BOXES:
            return None if model.roi_heads.box.rules.class_agnostic else (1, 4, 0, 0)
        return (1, 1, 1, 1) if layer == _LOGITS else (1, 1, 0, 0)


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())
