"""Download a file so that its name only ever holds the whole of it."""

import hashlib
import os
from collections.abc import Callable, Iterable
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import Protocol, TypeVar
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import Request, urlopen

from filelock import FileLock

from maskrcnn_benchmark.errors import DownloadError, InputError

Progress = Callable[[int, int | None], None]
"""A function that is told the bytes so far, and the total if that is known."""
Check = Callable[[Path], None]
"""A function that raises InputError for a bad file."""
T = TypeVar("T")

_CHUNK = 1 << 20
_SILENCE_SECONDS = 60


class Track(Protocol):
    """A function that yields the items of a long step, and shows their progress."""

    def __call__(
        self, iterable: Iterable[T], description: str, total: int | None = None
    ) -> Iterable[T]: ...


def download(
    url: str, path: Path, progress: Progress | None = None, check: Check | None = None
) -> Path:
    """Fetch `url` to `path`, unless that is there already. Processes may do so at the same time.

    `progress` gets the bytes so far, and the total if the server tells it. `check` raises
    InputError for a bad file: an old one is then fetched again, and a new one is thrown away.
    After a broken transfer, the next call goes on where it stopped.
    """
    if urlsplit(url).scheme not in ("http", "https"):
        raise InputError(f"{url} is not an http or https URL.")
    if _is_good(path, check):
        return path
    part = path.with_name(f".{fingerprint(url)}.part{path.suffix}")
    version = part.with_name(f"{part.name}.version")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{fingerprint(path.name)}.lock")):
            if _is_good(path, check):
                return path
            _transfer(url, part, version, progress)
            try:
                if check:
                    check(part)
                os.replace(part, path)
            except InputError as error:
                cause = str(error).replace(str(part), path.name)
                raise DownloadError(f"What {url} sent was not kept: {cause}") from error
            finally:
                part.unlink(missing_ok=True)
                version.unlink(missing_ok=True)
    except InputError:
        raise
    except (OSError, HTTPException, ValueError) as error:
        raise DownloadError(
            f"Cannot download {url}: {error}. Try again, or fetch it yourself to {path}."
        ) from error
    return path


def fingerprint(text: str) -> str:
    """A short stand-in for `text` that is safe in a file name."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_good(path: Path, check: Check | None) -> bool:
    """Whether the file exists and passes `check`."""
    if not path.is_file():
        return False
    try:
        if check:
            check(path)
    except InputError:
        return False
    return True


def _open(url: str, start: int, version: str) -> tuple[HTTPResponse, int]:
    """Request `url` from the byte `start` on. Returns the response and its first byte's offset.

    That offset is 0 if the server cannot resume, or if its file is no longer of this `version`.
    """
    headers = {"User-Agent": "maskrcnn_benchmark"}
    if start:
        headers |= {"Range": f"bytes={start}-", "If-Range": version}
    request = Request(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), headers=headers)
    try:
        response = urlopen(request, timeout=_SILENCE_SECONDS)
    except HTTPError as error:
        error.close()
        if start and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return _open(url, 0, "")
        raise
    if not start or response.status != HTTPStatus.PARTIAL_CONTENT:
        return response, 0
    follows = response.headers.get("Content-Range", "").startswith(f"bytes {start}-")
    if follows and _version_of(response) == version:
        return response, start
    response.close()
    return _open(url, 0, "")


def _version_of(response: HTTPResponse) -> str:
    """The header that tells whether the server's file has changed, or "" if there is none."""
    return response.headers.get("ETag") or response.headers.get("Last-Modified", "")


def _transfer(url: str, part: Path, version: Path, progress: Progress | None) -> None:
    """Download `url` into the file `part`, and resume if a part of it is there.

    The file `version` records which version of the server's file that part belongs to.
    """
    known = version.read_text("utf-8") if version.is_file() and part.is_file() else ""
    response, done = _open(url, part.stat().st_size if known else 0, known)
    with response, open(part, "ab" if done else "wb") as file:
        version.write_text(_version_of(response), "utf-8")
        total = None if response.length is None else done + response.length
        while chunk := response.read(_CHUNK):
            done += file.write(chunk)
            if progress:
                progress(done, total)
        file.flush()
        os.fsync(file.fileno())
    if total is not None and done < total:
        raise ConnectionError(f"it was cut short after {done:,} of {total:,} bytes")
