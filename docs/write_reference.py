"""Write config-reference.md from the defaults and the comments above them."""

import re
from itertools import groupby
from pathlib import Path

from maskrcnn_benchmark.config import defaults
from maskrcnn_benchmark.config.rules import RULES

PAGE = Path(__file__).with_name("config-reference.md")
_OF_THE_MACHINE = {"MODEL.DEVICE": "by machine", "PATHS_CATALOG": "the built-in one"}


def _row(key: str, meaning: str) -> str:
    default = _OF_THE_MACHINE.get(key) or f"`{defaults.DEFAULTS[key]!r}`"
    if key in RULES and RULES[key].description.startswith("one of"):
        meaning += f" It is {RULES[key].description}."
    return f"| `{key.rpartition('.')[2]}` | {default} | {meaning} |"


def reference() -> str:
    source = Path(defaults.__file__).read_text("utf-8")
    meanings = {key: text for text, key in re.findall(r'# (.+)\n +"([\w.]+)":', source)}
    lines = ["# Config reference", "", "`python docs/write_reference.py` writes this page."]

    def section(key: str) -> str:
        return key.rpartition(".")[0]

    for name, keys in groupby(sorted(defaults.DEFAULTS, key=section), section):
        lines += [
            "",
            f"## {name or 'Top level'}",
            "",
            "| Key | Default | Meaning |",
            "|---|---|---|",
        ]
        lines += [_row(key, meanings[key]) for key in keys]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
