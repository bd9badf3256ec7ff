"""List and parse the files that readers are given, with errors that name them."""

import os
import re
import unicodedata
from pathlib import Path
from typing import TypeVar
from xml.etree import ElementTree

import msgspec

from maskrcnn_benchmark.errors import InputError

T = TypeVar("T")

HEAD_BYTES = 65_536


def children(folder: Path) -> list[Path]:
    """A folder's sorted contents, without hidden files such as the `._` twins from macOS."""
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return []
    return [folder / name for name in names if not name.startswith((".", "__MACOSX"))]


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    """The sorted files directly in a folder that have one of the suffixes, in any letter case."""
    return [path for path in children(folder) if path.suffix.lower() in suffixes and path.is_file()]


def folders_in(folder: Path) -> list[Path]:
    """The sorted folders directly in a folder, without hidden ones."""
    return [child for child in children(folder) if child.is_dir()]


def head(path: Path) -> bytes:
    """The first bytes of a file without a byte-order mark, to tell its format by.

    A file that cannot be read gives none, and is left for a reader to report.
    """
    try:
        with path.open("rb") as file:
            return file.read(HEAD_BYTES).removeprefix(b"\xef\xbb\xbf")
    except OSError:
        return b""


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte-order mark. Any other encoding is refused."""
    try:
        text = _read(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def read_lines(path: Path) -> list[str]:
    """The lines of a UTF-8 file that are not blank, stripped."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def required(value: T | None) -> T:
    """The value of a parsed field that the file must give here. None raises TypeError."""
    if value is None:
        raise TypeError("a value is missing")
    return value


def folded(name: str) -> str:
    """A name case-folded and in NFC form, so that all spellings of it compare equal."""
    return unicodedata.normalize("NFC", name).casefold()


def read_json(path: Path, schema: type[T], kind: str) -> T:
    """Decode a file whose numbers may be strings. `kind` completes the error "PATH is not ..."."""
    text = read_text(path)
    try:
        return msgspec.json.decode(text, type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not {kind}: {error}.") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to be {kind}.") from error
    except msgspec.DecodeError as error:
        place = ""
        if match := re.search(r"byte (\d+)", str(error)):
            data = text.encode()
            offset = int(match[1])
            line = data.count(b"\n", 0, offset) + 1
            near = data[max(0, offset - 30) : offset + 30].decode(errors="replace")
            place = f", on line {line} near {near!r}"
        raise InputError(f"{path}: {error}{place}. Correct it, or export it again.") from error


def read_xml(path: Path) -> ElementTree.Element:
    """Parse an XML file and return its root. A faulty file raises an `InputError`."""
    data = _read(path)
    try:
        return ElementTree.fromstring(data)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(
            f"{path} is not valid XML: {error}. Correct it, and save it as UTF-8."
        ) from error


def _read(path: Path) -> bytes:
    """Read a file's bytes. One that cannot be read raises an `InputError`."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. "
            "Put the data set there, or correct its entry in DATASETS."
        ) from error
