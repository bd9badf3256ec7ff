"""Turn what was written for a key into a value of that key's type."""

import ast
import math
import numbers
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from maskrcnn_benchmark.config.defaults import KEYS, Key

_TRUTH = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


class Unacceptable(Exception):
    """A value is refused. The message completes the sentence "The key must be ..."."""


def convert(key: str, written: object, current: object = None) -> Any:
    """Convert text or a Python value to the type of `key`, and check it against the key's rule.

    `current` gives the type of a user's own key. A bad value raises Unacceptable.
    """
    # A user's own list may mix types, so its items stay as written.
    entry = KEYS.get(key) or Key(current, "", item=object)
    default = entry.default
    if isinstance(default, tuple | list):
        kind = entry.item or type(default[0])
        # 60,000 would be read as 60 and 0.
        if kind in (int, float) and re.search(r"\d,0\d\d\b|'0\d\d'", str(written)):
            raise Unacceptable("a list of numbers without thousands separators")
        items = type(default)(_scalar(item, kind) for item in _items(written))
        if entry.length not in (None, len(items)):
            raise Unacceptable(f"a list of {entry.length} values")
        value: object = items
    else:
        kind = type(default)
        value = _scalar(written, kind)
    if rule := entry.rule:
        for leaf in _leaves(value):
            if not rule.accepts(leaf if kind is str else _number(leaf)):
                raise Unacceptable(rule.description)
    return value


def _scalar(written: object, kind: type) -> object:
    """Convert one value to `kind`. Kinds besides text, bools and numbers are read as literals."""
    if kind is str:
        return _text(written)
    if kind is bool:
        truth = _TRUTH.get(str(written).strip().lower())
        if truth is None:
            raise Unacceptable("True or False")
        return truth
    if kind is float:
        return float(_number(written))
    if kind is int:
        number = _number(written)
        if number != int(number):
            raise Unacceptable("a whole number")
        return int(number)
    value = _literal(written)
    if isinstance(value, tuple | list):
        return tuple(_scalar(item, object) for item in value)
    return value


def _text(written: object) -> str:
    """Convert a value to text, without the quotes of a Python string. None is empty."""
    if written is None:
        return ""
    if not isinstance(written, str | numbers.Real | os.PathLike):
        raise Unacceptable("text")
    unquoted = _literal(written)
    return unquoted if isinstance(unquoted, str) else str(written)


def _number(written: Any) -> float:
    """Convert a value to a finite number. An integer stays one."""
    try:
        number = float(written)
    except (TypeError, ValueError, OverflowError):
        raise Unacceptable("a number, written like 12, 0.5 or 1e-4") from None
    if isinstance(written, bool) or not math.isfinite(number):
        raise Unacceptable("a finite number")
    # Integers past 2**53, such as seeds, would lose digits as floats.
    exact = _literal(written)
    return exact if isinstance(exact, int) else number


def _items(written: object) -> Sequence[object]:
    """The items of a list. A single value counts as a list of one."""
    if written is None or written == "":
        return ()
    value = _literal(written)
    if isinstance(value, tuple | list):
        return value
    if isinstance(written, str) and written[0] + written[-1] in ("()", "[]"):
        # Not Python, as in (train, val) once a shell has removed the quotes.
        return [item.strip() for item in written[1:-1].split(",") if item.strip()]
    if isinstance(written, str) and re.match(r"""[(\[]\s*["']""", written):
        raise Unacceptable("a list that ends with its closing bracket")
    return [written]


def _literal(written: object) -> object:
    """The Python literal that text spells, or else the text."""
    if not isinstance(written, str):
        return written
    try:
        # Names such as 1or2 make the parser warn.
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(written)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return written


def _leaves(value: object) -> Iterator[object]:
    """The single values in lists of any depth. A value that is no list is its own only leaf."""
    if isinstance(value, tuple | list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
