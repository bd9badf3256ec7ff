"""Tables of components that a config selects by name."""

from typing import Any, NoReturn, TypeVar

from maskrcnn_benchmark.errors import InputError

T = TypeVar("T")


class UnknownNameError(KeyError, InputError):
    """A name is not in a registry."""

    def __str__(self) -> str:
        return self.args[0]  # KeyError would put the message in quotes.


class Registry(dict[str, Any]):
    """A dictionary filled by `register("name", component)` or by `@register("name")`."""

    def register(self, module_name: str, module: object = None) -> Any:
        """Register `module` under this name. Without one, return a decorator that does so."""

        def add(component: T) -> T:
            """Register the component under the name and return it. A name in use is refused."""
            if module_name in self:
                raise InputError(f"{module_name!r} is already registered. Choose another name.")
            self[module_name] = component
            return component

        return add if module is None else add(module)

    def __missing__(self, name: str) -> NoReturn:
        """Raise an error that lists the registered names."""
        known = ", ".join(sorted(self)) or "none"
        raise UnknownNameError(
            f"{name!r} is not registered. Known names: {known}. "
            "If a module of your own registers it, name that in IMPORTS."
        )
