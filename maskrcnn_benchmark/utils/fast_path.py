"""How a component declares that it may be run by a faster route than its plain interface."""

import functools
from inspect import getattr_static, isroutine
from typing import ClassVar

import torch


class FastPath:
    """A base of components whose class may declare `fast_path = True`.

    Such a module takes channels-last maps and padded RoIs, and may be compiled and captured. Such
    a data set is read through its table, and such a checkpointer writes in the background.

    A subclass inherits the declaration until it overrides a method other than `__init__`. From
    then on its methods are called eagerly and with plain arguments, unless it declares anew.
    """

    fast_path: ClassVar[bool] = False


def overridden(component: object, base: type) -> set[str]:
    """The methods of `base` that a subclass, or the object itself, has replaced."""
    attributes = vars(component)
    replaced = {name for name in _methods(base) & attributes.keys() if callable(attributes[name])}
    return replaced | _overridden_by_class(type(component), base)


def _overridden_by_class(subclass: type, base: type) -> set[str]:
    """The methods of `base` that `subclass`, or a class between the two, defines anew."""
    kinds = (kind for kind in subclass.__mro__ if kind not in base.__mro__)
    return {name for kind in kinds for name in _methods(base) & vars(kind).keys()}


@functools.cache
def _methods(kind: type) -> set[str]:
    """The names of a class's methods and properties, other than those that construct."""
    members = {name: getattr_static(kind, name) for name in dir(kind)}
    names = {name for name, m in members.items() if isroutine(m) or isinstance(m, property)}
    return names - {"__init__", "__init_subclass__", "__class_getitem__"}


def has_fast_path(component: object) -> bool:
    """Whether the component declares a fast path, and no method has been overridden since."""
    if torch.compiler.is_dynamo_compiling():  # In torch 2.11, only a class can be a constant.
        return _class_has_fast_path(type(component))
    if not getattr(component, "fast_path", False):
        return False
    return not overridden(component, _declaring(type(component)))


def _declaring(kind: type) -> type:
    """The nearest class in `kind`'s ancestry that sets `fast_path`."""
    return next(base for base in kind.__mro__ if "fast_path" in vars(base))


def _class_has_fast_path(kind: type) -> bool:
    """The answer of `has_fast_path` for a class, which torch.compile takes for a constant."""
    return getattr(kind, "fast_path", False) and not _overridden_by_class(kind, _declaring(kind))


# This is all that `torch.compiler.assume_constant_result` does, after importing the compiler.
_class_has_fast_path._dynamo_marked_constant = True  # type: ignore[attr-defined]
