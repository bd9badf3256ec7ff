"""A folder for predictions, in which only files that were written here are ever replaced."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from maskrcnn_benchmark.data.media.finding import SKIP_MARKER, WRITTEN_LIST
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.miscellaneous import mkdir

_SPARE = b" " * 8192
"""Room at the end of the list, so that the last files can be entered when the disk is full."""


class OutputFolder:
    """A hidden list has a hash of each file's name and content, entered before the file appears."""

    def __init__(self, path: Path) -> None:
        self.path, self._list = path, path / WRITTEN_LIST
        self._written = set(self._list.read_bytes().split() if self._list.is_file() else ())

    def owns(self, file: Path) -> bool:
        """Whether the file was written here, and has not changed since."""
        is_plain = file.is_file() and not file.is_symlink()
        return is_plain and self._entry(file, file) in self._written

    def refuse_foreign(self, targets: Iterable[Path]) -> None:
        for target in filter(os.path.lexists, targets):
            if not self.owns(target):
                raise InputError(
                    f"{target} would be overwritten, and is not as `predict` wrote it. "
                    "Move it, or choose another --output."
                )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder, and keep other processes out of it."""
        mkdir(self.path)
        if not any(self.path.iterdir()):
            (self.path / SKIP_MARKER).touch()
        try:
            lock = FileLock(self.path / ".maskrcnn-lock").acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another `predict` is writing to {self.path}. Wait, or choose another --output."
            ) from None
        with lock:
            self._list.touch()
            self._end = len(self._list.read_bytes().rstrip())
            self._enter(b"")
            yield

    def draft(self, target: Path) -> Path:
        """Where to write `target` until it is done. What a killed process left there goes."""
        mkdir(target.parent)
        name = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
        draft = target.with_name(f".maskrcnn-draft-{name}{target.suffix}")
        draft.unlink(missing_ok=True)
        return draft

    def publish(self, draft: Path, target: Path) -> None:
        self.refuse_foreign([target])
        if (entry := self._entry(target, draft)) not in self._written:
            self._enter(b"\n" + entry)
            self._written.add(entry)
        with open(draft, "r+b") as file:
            os.fsync(file.fileno())
        os.replace(draft, target)

    def _entry(self, target: Path, content: Path) -> bytes:
        name = hashlib.sha256(json.dumps(target.relative_to(self.path).parts).encode())
        with open(content, "rb") as file:
            return hashlib.file_digest(file, lambda: name).hexdigest()[:32].encode()

    def _enter(self, line: bytes) -> None:
        with open(self._list, "r+b", buffering=0) as file:
            self._end = write_at(file, self._end, line)
            with suppress(OSError):
                file.write(_SPARE)


def write_at(file: IO[bytes], place: int, content: bytes) -> int:
    """Write all of `content` to an unbuffered file, and give the place of its end."""
    file.seek(place)
    while content:
        content = content[file.write(content) :]
    return file.tell()
