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
    kinds = (kind for kind in type(component).__mro__ if kind not in base.__mro__)
    methods, own = _methods(base), vars(component)
    replaced = {name for name in methods & own.keys() if callable(own[name])}
    return replaced.union(*(methods & vars(kind).keys() for kind in kinds))


@functools.cache
def _methods(kind: type) -> set[str]:
    members = {name: getattr_static(kind, name) for name in dir(kind)}
    names = {name for name, m in members.items() if isroutine(m) or isinstance(m, property)}
    return names - {"__init__", "__init_subclass__", "__class_getitem__"}


@torch.compiler.assume_constant_result
def has_fast_path(component: object) -> bool:
    if not getattr(component, "fast_path", False):
        return False
    declaring = next(kind for kind in type(component).__mro__ if "fast_path" in vars(kind))
    return not overridden(component, declaring)
