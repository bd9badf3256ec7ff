"""Rules for the values that a key accepts."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple


class Rule(NamedTuple):
    accepts: Callable[[Any], object]
    description: str


def one_of(*choices: str) -> Rule:
    return Rule(choices.__contains__, "one of " + ", ".join(map(repr, choices)))


def within(low: float, high: float = math.inf) -> Rule:
    description = f"at least {low}" if high == math.inf else f"from {low} to {high}"
    return Rule(lambda value: low <= value <= high, description)


NOT_NEGATIVE = within(0)
POSITIVE = Rule(lambda value: value > 0, "above 0")
AT_MOST_ONE = Rule(lambda value: value <= 1, "at most 1")
FRACTION = within(0, 1)
OPEN_FRACTION = Rule(lambda value: 0 < value < 1, "above 0 and below 1")
POSITIVE_FRACTION = Rule(lambda value: 0 < value <= 1, "above 0 and at most 1")
FRACTION_BELOW_ONE = Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")
CLASS_COUNT = Rule(lambda value: value >= 2, "at least 2, as it counts the background")
NORM = one_of("", "FrozenBN", "BN", "SyncBN", "GN")
BOX_LOSS = one_of("smooth_l1", "l1", "giou")
ASSIGNMENT = Rule(re.compile(r"\s*\w+\s*=.+").fullmatch, "a list of name=value")
DEVICE = Rule(
    re.compile(r"(cpu|cuda|mps|xpu|meta)(:\d+)?").fullmatch,
    "a device such as 'cpu', 'cuda' or 'cuda:1'",
)
# Inside quotes, a Windows path's backslashes become escapes such as a tab or a line break.
PATH = Rule(
    re.compile(r"[^\x00-\x1f]*").fullmatch,
    "free of control characters (write paths with forward slashes)",
)
