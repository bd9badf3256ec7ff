"""Keep what starting weights know about the classes that the new data shares with them."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.class_layers import ClassRows, class_layers_of
from maskrcnn_benchmark.structures.classes import Classes, plain_name
from maskrcnn_benchmark.structures.model_info import ModelInfo
from maskrcnn_benchmark.utils.logger import escaped
from maskrcnn_benchmark.weights.storage import Checkpoint

logger = logging.getLogger(__name__)

_MOST_NAMED = 100
_UNUSED_ID = re.compile(r"N/A( \d+)?")
"""The name of a row that stands for one of COCO's ids without a class."""


def classes_to_keep(weights: Checkpoint) -> ModelInfo:
    """The classes of starting weights, with any thresholds, for MODEL.KEEP_CLASSES."""
    saved = ModelInfo.from_dict(weights)
    names = saved.classes.names
    if not names:
        raise InputError(
            "MODEL.KEEP_CLASSES is True, but the starting weights name no classes. Set "
            "MODEL.WEIGHT to a trained detector, such as a run's folder."
        )
    ids = saved.classes.ids or range(1, len(names) + 1)
    used = [index for index, name in enumerate(names) if not _UNUSED_ID.fullmatch(name)]
    classes = Classes(tuple(names[n] for n in used), tuple(ids[n] for n in used))
    thresholds = tuple(saved.thresholds[n] for n in used) if saved.thresholds else ()
    return ModelInfo(classes, thresholds=thresholds)


class _ClassLayer(NamedTuple):
    """One tensor whose rows belong to classes."""

    layout: ClassRows
    fresh: Tensor
    """The model's values before any weights were loaded."""
    saved: Tensor


class SavedRows:
    """The rows that starting weights have for each class, to be matched by name with new classes.

    Make it before `state` is loaded into `model`. Call `carry_over` once the data's classes are
    known. `class_names` are those of the weights.
    """

    def __init__(
        self, model: nn.Module, class_names: Sequence[str], state: Mapping[str, Tensor]
    ) -> None:
        """Keep the saved and the freshly initialised tensors of each class layer of the model."""
        self.names = list(class_names)
        self.tensors: dict[str, _ClassLayer] = {}
        layouts = class_layers_of(model)
        for key, fresh in model.state_dict().items():
            layout = layouts.get(key.rpartition(".")[0])
            if layout and key in state:
                self.tensors[key] = _ClassLayer(layout, fresh.clone(), state[key])

    def knows(self, names: Iterable[str]) -> bool:
        """Whether the weights have a class of each of these names."""
        return set(map(plain_name, names)) <= set(map(plain_name, self.names))

    def warn_of_lost(self, taught: Iterable[str]) -> None:
        """Warn of the weights' classes that are not among `taught`, which the new data labels."""
        kept = set(map(plain_name, taught))
        lost = [name for name in self.names if plain_name(name) not in kept]
        lost = [name for name in lost if not _UNUSED_ID.fullmatch(name)]
        if lost and self.tensors:
            more = f" and {len(lost) - _MOST_NAMED} more" if len(lost) > _MOST_NAMED else ""
            logger.warning(
                "The data has no labels of %d class(es) of the weights, which the model will "
                "lose: %s. To keep them, give their data too, with another --data, or set "
                "MODEL.KEEP_CLASSES True",
                len(lost),
                escaped(", ".join(lost[:_MOST_NAMED]) + more),
            )

    def carry_over(self, model: nn.Module, names: Sequence[str]) -> None:
        """Give each of the classes `names` the saved rows of its namesake, or else fresh ones."""
        fits = all(layer.fresh.shape == layer.saved.shape for layer in self.tensors.values())
        if not self.tensors or (fits and list(names) == self.names):
            return
        by_plain_name = {plain_name(name): label for label, name in enumerate(self.names, 1)}
        by_exact_name = {name: label for label, name in enumerate(self.names, 1)}
        old_labels = {
            label: by_exact_name.get(name, by_plain_name[plain_name(name)])
            for label, name in enumerate(names, 1)
            if plain_name(name) in by_plain_name
        }
        state = model.state_dict()
        for key, layer in self.tensors.items():
            self._copy_rows(layer, {0: 0} | old_labels)
            with torch.no_grad():
                state[key].copy_(layer.fresh)
        kept = ", ".join(names[label - 1] for label in old_labels) or "none"
        logger.info("The weights have other classes. Rows kept by name: %s", escaped(kept))

    def _copy_rows(self, layer: _ClassLayer, old_labels: dict[int, int]) -> None:
        """Copy saved rows into the layer's fresh tensor. `old_labels` maps new labels to saved."""
        layout, fresh, saved = layer
        if len(saved) % (layout.groups * layout.width) or saved.shape[1:] != fresh.shape[1:]:
            return
        by_class = (layout.groups, -1, layout.width)
        rows = fresh.unflatten(0, by_class)
        old_rows = saved.unflatten(0, by_class)
        first = layout.first_label
        old_first = layout.first_label
        if layout.background_varies:
            old_first = 0 if old_rows.shape[1] == len(self.names) + 1 else 1
        if layout.background_last:
            if layout.is_relative:
                rows += old_rows[:, -1:].to(rows) - rows[:, -1:]
            rows[:, -1] = old_rows[:, -1]
            rows = rows[:, :-1]
            old_rows = old_rows[:, :-1]
        for label, old_label in old_labels.items():
            if first <= label and old_first <= old_label < old_first + old_rows.shape[1]:
                rows[:, label - first] = old_rows[:, old_label - old_first]
