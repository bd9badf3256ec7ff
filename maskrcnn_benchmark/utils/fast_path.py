"""How a component declares that it may be run by a faster route than its plain interface."""

from inspect import getattr_static, isroutine
from typing import Any, ClassVar


class FastPath:
    """A base of components whose class may declare `fast_path = True`.

    Such a module takes channels-last maps and padded RoIs, and may be compiled and captured. Such
    a data set is read through its table, and such a checkpointer writes in the background.

    A subclass inherits the declaration until it overrides a method other than `__init__`. From
    then on its methods are called eagerly and with plain arguments, unless it declares anew.
    """

    fast_path: ClassVar[bool] = False
    _declares: ClassVar[bool] = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._declares = "fast_path" in vars(cls)
        declaring = next(base for base in cls.__mro__ if vars(base).get("_declares"))
        cls.fast_path = vars(declaring)["fast_path"] and not _overrides(cls, declaring)


def _overrides(subclass: type, base: type) -> bool:
    members = ((name, getattr_static(base, name)) for name in dir(base))
    return any(
        getattr_static(subclass, name) is not member
        for name, member in members
        if name != "__init__" and (isroutine(member) or isinstance(member, property))
    )


def has_fast_path(component: object) -> bool:
    return getattr(component, "fast_path", False)
