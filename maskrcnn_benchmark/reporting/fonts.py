"""Find a font for a class's name. Pillow's own is on every machine, but has little beyond ASCII."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from PIL import ImageFont

from maskrcnn_benchmark.errors import InputError

logger = logging.getLogger(__name__)

# Pillow looks for these in the system's font folders.
_INSTALLED = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc"),
    *("NotoSansDevanagari-Regular.ttf", "NotoSansThai-Regular.ttf", "FreeSans.ttf"),
    *("Arial Unicode.ttf", "arial.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf"),
)
_NO_CHARACTER = "\U0010ffff"


@lru_cache(4096)
def legible(name: str, stand_in: str) -> tuple[str, str | None]:
    """The text to draw for `name`, and its font's file; None is Pillow's own font.

    If no font has its letters, the text is `name` without accents, or else `stand_in`.
    """
    text = " ".join(unicodedata.normalize("NFC", name).split())
    for file, font in _candidates():
        if _covers(font, text):
            return text, file
    plain = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    plain = plain if plain.isascii() else stand_in
    logger.warning(
        "No font was found for the class %r, so pictures call it %r. "
        "Set MASKRCNN_FONT to a font file that has its letters.",
        *(name, plain),
    )
    return plain, None


@lru_cache(64)
def load_font(file: str | None, size: int) -> Any:
    return ImageFont.truetype(file, size) if file else ImageFont.load_default(size)


def _candidates() -> Iterator[tuple[str | None, Any]]:
    if chosen := os.environ.get("MASKRCNN_FONT"):
        try:
            yield chosen, load_font(chosen, 16)
        except OSError:
            raise InputError(f"MASKRCNN_FONT is {chosen}, which is not a font file.") from None
    yield None, load_font(None, 16)
    for file in _INSTALLED:
        with suppress(OSError):
            yield file, load_font(file, 16)


def _covers(font: Any, text: str) -> bool:
    """Whether the font has these characters. It draws all that it lacks as the same sign."""
    missing = bytes(font.getmask(_NO_CHARACTER))
    return all(bytes(font.getmask(letter)) != missing for letter in set(text) - {" "})
