"""Give a model's tensors their saved values, and say what became of each."""

import re
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.class_layers import class_layers_of
from maskrcnn_benchmark.utils.wrappers import bare_key, unwrap
from maskrcnn_benchmark.weights.importers.imagenet import backbone_names
from maskrcnn_benchmark.weights.importers.original import ANCHORS, CLASS_LAYERS
from maskrcnn_benchmark.weights.widening import widened

_DERIVED = (ANCHORS, "num_batches_tracked", "mean_positives")
_SHOWN = 8


@dataclass
class Report:
    """What became of each tensor when weights were loaded into a model."""

    loaded: list[str] = field(default_factory=list)
    """The model's keys that got a saved value."""
    fresh: list[str] = field(default_factory=list)
    """The model's keys that got no value."""
    skipped: list[str] = field(default_factory=list)
    """The saved keys that went nowhere."""

    def __str__(self) -> str:
        """How many tensors were loaded, skipped and left fresh, and of which layers."""
        parts = {"loaded": self.loaded, "skipped": self.skipped, "left fresh": self.fresh}
        return "; ".join(
            f"{len(keys)} tensors {what}" + (f" ({layers(keys)})" if keys else "")
            for what, keys in parts.items()
        )


def layers(keys: Iterable[str]) -> str:
    """A short list, for a message, of the modules that hold these state-dict keys.

    The modules' paths are cut back as far as is needed to keep the list short.
    """
    paths = [key.split(".") for key in keys]
    for depth in range(max(map(len, paths)), 0, -1):
        names = list(dict.fromkeys(".".join(path[:-1][:depth] or path) for path in paths))
        if len(names) <= _SHOWN:
            break
    return ", ".join(names[:_SHOWN]) + (", ..." if len(names) > _SHOWN else "")


def load_tensors(
    model: nn.Module,
    state: Mapping[str, Tensor],
    source: str,
    new_task: bool = False,
    skip: Collection[str] = (),
    shares: Sequence[float] = (),
) -> Report:
    """Load saved tensors into a model. Each key takes the longest saved key that it ends in.

    A tensor of the wrong shape is an InputError that names `source`, and then nothing is changed.
    For a `new_task`, layers sized for other classes stay fresh, and the model keeps its anchors.
    The model's keys in `skip` stay fresh too. `shares` are those of `widening.widened`.
    """
    model = unwrap(model)
    saved = {bare_key(key): value for key, value in state.items()}
    values = model.state_dict()
    report = Report()
    used = set()
    class_layers = tuple(f"{name}." for name in class_layers_of(model))
    for key, current in values.items():
        name = None if key in skip else _saved_key_for(key, saved, new_task)
        if name is not None and isinstance(current, Tensor):
            if new_task:
                saved[name] = widened(torch.as_tensor(saved[name]), current, shares)
            shape = torch.as_tensor(saved[name]).shape
            follows_classes = key.startswith(class_layers) or CLASS_LAYERS.search(key)
            if shape != current.shape and not (new_task and follows_classes):
                remedy = ", or name the layer in MODEL.SKIP_WEIGHTS" if new_task else ""
                raise InputError(
                    f"{source} has {name} of shape {list(shape)}, but the model's {key} is "
                    f"{list(current.shape)}. Use the config that these weights were trained "
                    f"with{remedy}."
                )
            if shape != current.shape:
                name = None
        if name is None:
            report.fresh.append(key)
            continue
        # A module's extra state may be any object.
        values[key] = torch.as_tensor(saved[name]) if isinstance(current, Tensor) else saved[name]
        report.loaded.append(key)
        used.add(name)
    model.load_state_dict(values)
    report.fresh = [key for key in report.fresh if not _is_derived(key)]
    report.skipped = [key for key in saved if key not in used and not _is_derived(key)]
    return report


def _saved_key_for(key: str, saved: Container[str], new_task: bool) -> str | None:
    """The saved key whose value the model's `key` takes, if there is one."""
    if new_task and ANCHORS in key:
        return None
    name = _longest_suffix(bare_key(key), saved)
    if name is None and new_task:  # A cascade's later stages start from a plain box head.
        name = _longest_suffix(re.sub(r"\.box\.later\.\d+\.", ".box.", bare_key(key)), saved)
    return name


def _longest_suffix(key: str, saved: Container[str]) -> str | None:
    """The longest saved key that `key` ends in, itself or as a plain backbone would spell it."""
    for variant in (key, *backbone_names(key)):
        parts = variant.split(".")
        for start in range(len(parts)):
            if (suffix := ".".join(parts[start:])) in saved:
                return suffix
    return None


def _is_derived(key: str) -> bool:
    """Whether the key is a buffer that the model can make itself, and is not worth reporting."""
    return any(part in key for part in _DERIVED)
