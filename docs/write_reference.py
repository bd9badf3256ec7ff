"""Write config-reference.md from the entries in config/defaults.py."""

from itertools import groupby
from pathlib import Path

from maskrcnn_benchmark.config.defaults import KEYS

PAGE = Path(__file__).with_name("config-reference.md")
_OF_THE_MACHINE = {"MODEL.DEVICE": "by machine", "PATHS_CATALOG": "the built-in one"}


def _row(key: str) -> str:
    entry = KEYS[key]
    default, meaning = _OF_THE_MACHINE.get(key) or f"`{entry.default!r}`", entry.text
    if entry.rule and entry.rule.description.startswith("one of"):
        meaning += f" It is {entry.rule.description}."
    return f"| `{key.rpartition('.')[2]}` | {default} | {meaning} |"


def reference() -> str:
    lines = ["# Config reference", "", "`python docs/write_reference.py` writes this page."]

    def section(key: str) -> str:
        return key.rpartition(".")[0]

    for name, keys in groupby(sorted(KEYS, key=section), section):
        lines += [
            "",
            f"## {name or 'Top level'}",
            "",
            "| Key | Default | Meaning |",
            "|---|---|---|",
        ]
        lines += [_row(key) for key in keys]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
