"""Which rows of a model's layers belong to which class."""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class ClassRows:
    """The rows of a layer's weight and bias, seen as [groups, classes, width]."""

    first_label: int = 1
    """The label of the first class: 0 where the background has rows too."""
    groups: int = 1
    """How often the classes repeat, such as once for each anchor of a cell."""
    width: int = 1
    """Rows of one class in a group, such as the four of a box."""
    background_varies: bool = False
    """Whether other weights of this layer may differ in having rows for the background."""
    background_last: bool = False
    """Whether a row for the background follows the classes."""
    is_relative: bool = False
    """Whether only the differences from that row count, so that a new class starts from it."""


ClassLayers = dict[str, ClassRows | None]
"""By layer name. None marks a layer that is sized for the task, but has no rows for each class."""


def class_layers_of(model: nn.Module) -> ClassLayers:
    """The layers whose size depends on the classes, by their full names in the model.

    The model and its parts declare them in their `class_layers` methods.
    """
    return {
        f"{prefix}.{name}".lstrip("."): rows
        for prefix, part in model.named_modules()
        if hasattr(type(part), "class_layers")
        for name, rows in part.class_layers().items()  # type: ignore[operator]
    }
