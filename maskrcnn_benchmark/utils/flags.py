"""An argument parser that refuses a repeated flag, where argparse would keep only the last."""

import argparse
from functools import partial
from typing import Any


class Once(argparse.Action):
    """Stores a flag's value, or its `const` if it takes none. A second use is an error."""

    _is_given = False

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        """Store the flag's value, and refuse the flag if it was given before."""
        if option_string and self._is_given:
            raise argparse.ArgumentError(self, "may be given only once")
        self._is_given = True
        setattr(namespace, self.dest, self.const if self.nargs == 0 else values)


class Parser(argparse.ArgumentParser):
    """Parses one command line. Only flags with the action "append" may be repeated in it."""

    def __init__(self, **options: Any) -> None:
        """Make plain and `store_true` flags refuse to be given twice."""
        super().__init__(**options)
        self.register("action", None, Once)
        self.register("action", "store_true", partial(Once, nargs=0, const=True, default=False))
