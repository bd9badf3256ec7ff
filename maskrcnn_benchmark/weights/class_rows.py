"""Keep what starting weights know about the classes that the new data shares with them."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.modeling.class_layers import ClassRows, class_layers_of
from maskrcnn_benchmark.structures.classes import plain_name
from maskrcnn_benchmark.utils.logger import escaped

logger = logging.getLogger(__name__)

_MOST_NAMED = 100


class SavedRows:
    """Make it before `checkpoint` is loaded, and carry over once the data's classes are known."""

    def __init__(self, model: nn.Module, checkpoint: Mapping[str, Any]) -> None:
        self.names, saved = list(checkpoint["class_names"]), checkpoint["model"]
        layouts = class_layers_of(model)
        self.tensors: dict[str, tuple[ClassRows, Tensor, Tensor]] = {
            key: (layout, fresh.clone(), saved[key])
            for key, fresh in model.state_dict().items()
            if key in saved and (layout := layouts.get(key.rpartition(".")[0]))
        }

    def warn_of_lost(self, taught: Iterable[str]) -> None:
        """Name the classes of the weights that are not among those which the new data labels."""
        kept = set(map(plain_name, taught))
        lost = [name for name in self.names if plain_name(name) not in kept]
        if lost and self.tensors:
            more = f" and {len(lost) - _MOST_NAMED} more" if len(lost) > _MOST_NAMED else ""
            logger.warning(
                "The data has no labels of %d class(es) of the weights, which the model will "
                "lose: %s. To keep them, give their data too, with another --data",
                len(lost),
                escaped(", ".join(lost[:_MOST_NAMED]) + more),
            )

    def carry_over(self, model: nn.Module, names: Sequence[str]) -> None:
        fits = all(fresh.shape == saved.shape for _, fresh, saved in self.tensors.values())
        if not self.tensors or (fits and list(names) == self.names):
            return
        old = {plain_name(name): label for label, name in enumerate(self.names, 1)}
        exact = {name: label for label, name in enumerate(self.names, 1)}
        shared = {
            label: exact.get(name, old[plain_name(name)])
            for label, name in enumerate(names, 1)
            if plain_name(name) in old
        }
        state = model.state_dict()
        for key, (layout, fresh, saved) in self.tensors.items():
            self._copy_rows(layout, saved, fresh, {0: 0} | shared)
            with torch.no_grad():
                state[key].copy_(fresh)
        kept = ", ".join(names[label - 1] for label in shared) or "none"
        logger.info("The weights have other classes. Rows kept by name: %s", escaped(kept))

    def _copy_rows(
        self, layout: ClassRows, saved: Tensor, fresh: Tensor, old_labels: dict[int, int]
    ) -> None:
        if len(saved) % (layout.groups * layout.width) or saved.shape[1:] != fresh.shape[1:]:
            return
        rows, old_rows = (t.unflatten(0, (layout.groups, -1, layout.width)) for t in (fresh, saved))
        first = old_first = layout.first_label
        if layout.background_varies:
            old_first = 0 if old_rows.shape[1] == len(self.names) + 1 else 1
        if layout.background_last:
            if layout.is_relative:
                rows += old_rows[:, -1:].to(rows) - rows[:, -1:]
            rows[:, -1] = old_rows[:, -1]
            rows, old_rows = rows[:, :-1], old_rows[:, :-1]
        for label, old_label in old_labels.items():
            if first <= label and old_first <= old_label < old_first + old_rows.shape[1]:
                rows[:, label - first] = old_rows[:, old_label - old_first]
