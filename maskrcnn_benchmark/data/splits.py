"""Tell from a name which split it stands for."""

import re

SPLITS = ("train", "val", "test")

_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing|val)?)|(?P<val>val(?:id|idation)?)|(?P<test>test(?:ing)?))"
    r"(?![a-z])"
)


def split_in(name: str) -> str | None:
    """The split that a name mentions: "val" for `instances_valid2017`."""
    match = _WORD.search(name.lower())
    return match.lastgroup if match else None


def split_named(name: str) -> str | None:
    """The split that is the whole name."""
    match = _WORD.fullmatch(name.lower())
    return match.lastgroup if match else None
