"""Log lines on the console and in the run folder: short on a terminal, else as the original's."""

import copy
import logging
import os
import re
import sys
from pathlib import Path, PurePath

from maskrcnn_benchmark.utils import run_files

_FORMAT = "%(asctime)s %(name)s %(levelname)s: %(message)s"
_TERMINAL_TIME = "%H:%M:%S"

TERMINAL_MESSAGE = "terminal_message"
"""The key, in a log call's `extra`, of a shorter message to show on a terminal."""


class _Console(logging.StreamHandler):
    """A handler that looks up `sys.stdout` for each line, since a progress bar replaces it."""

    def __init__(self) -> None:
        """Set up the handler without a stream of its own."""
        logging.Handler.__init__(self)

    @property
    def stream(self) -> object:  # type: ignore[override]
        """The current `sys.stdout`, even if it was replaced after logging was set up."""
        return sys.stdout

    def format(self, record: logging.LogRecord) -> str:
        """The short form of the line on a terminal, and the full one in a pipe or a file."""
        # The progress bar's stand-in for standard output names the real one.
        if getattr(sys.stdout, "rich_proxied_file", sys.stdout).isatty():
            return _terminal_line(record)
        return super().format(record)


class _File(logging.FileHandler):
    """A file handler of `setup_logger`. Its class tells it apart from a script's own."""


class _Formatter(logging.Formatter):
    """Line breaks and tabs stay, except in paths. Other names are to be `escaped` beforehand."""

    def format(self, record: logging.LogRecord) -> str:
        """Format the record with its control characters escaped, but for newlines and tabs."""
        if isinstance(record.args, tuple):
            record = copy.copy(record)
            record.args = tuple(
                escaped(a) if isinstance(a, PurePath) else a for a in record.args or ()
            )
        return re.sub(r"[^\n\t]+", lambda text: escaped(text[0]), super().format(record))


def _terminal_line(record: logging.LogRecord) -> str:
    """The time of day, the level if it is a warning or worse, and the record's shortest message."""
    if message := getattr(record, TERMINAL_MESSAGE, ""):
        record = copy.copy(record)  # The file's handler gets the same record.
        record.msg = message
        record.args = ()
    level = "%(levelname)s: " if record.levelno >= logging.WARNING else ""
    return _Formatter(f"%(asctime)s {level}%(message)s", _TERMINAL_TIME).format(record)


def setup_logger(
    name: str,
    save_dir: str | os.PathLike[str] | None,
    distributed_rank: int,
    filename: str = run_files.LOG,
) -> logging.Logger:
    """Send rank 0's lines to standard output and, given a `save_dir`, append them to a file there.

    A second call replaces the first one's destinations.
    """
    logger = logging.getLogger(name)
    logger.setLevel(logging.DEBUG)
    for old in [handler for handler in logger.handlers if isinstance(handler, _Console | _File)]:
        logger.removeHandler(old)
        old.close()
    if distributed_rank > 0:
        return logger
    handlers: list[logging.Handler] = [_Console()]
    if save_dir:
        # This brings torch with it, which a command that only prints an error does without.
        from maskrcnn_benchmark.utils.miscellaneous import mkdir

        mkdir(save_dir)
        handlers.append(_File(Path(save_dir, filename), encoding="utf-8"))
    for handler in handlers:
        handler.setFormatter(_Formatter(_FORMAT))
        logger.addHandler(handler)
    return logger


def escaped(text: object) -> str:
    """A line break or a terminal's escape code in a name is shown, not obeyed."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def printable(line: str) -> str:
    """`escaped`, and in characters that standard output can encode."""
    encoding = sys.stdout.encoding or "utf-8"
    return escaped(line).encode(encoding, "backslashreplace").decode(encoding)
