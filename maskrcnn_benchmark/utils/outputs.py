"""The one way in which `convert`, `predict`, `export` and `test` publish their files.

A command locks its output, writes drafts in a hidden folder, and moves them into place when they
are complete. It replaces only what it wrote itself, and never an input. Drafts are removed however
the command ends, or after a kill by the next command that writes there.
"""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.signals import exiting_on_sigterm, signals_held
from maskrcnn_benchmark.utils.threads import thread_map

WRITTEN_LIST = ".maskrcnn-written"
"""The list of the files that a command wrote into a folder."""
UNFINISHED = ".maskrcnn-unfinished"
"""A marker that lies in a folder while files move into it. No data is read from such a folder."""

_DRAFTS = ".maskrcnn-draft"
_LOCK = ".maskrcnn-lock"
_SPARE = b" " * 8192
"""Room at the end of the list, so that the last files can be entered when the disk is full."""
_THREADS = 4
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

IsOurs = Callable[[Path], bool]
"""Tells by a file itself, without the list, that an earlier command of the same kind wrote it."""


class OutputFolder:
    """A folder in which only files that were written there, and have not changed, are replaced.

    A hidden list has a hash of each file's name and content, entered before the file appears.
    The `writer` is a part of that hash, so no command takes another's files for its own.
    """

    def __init__(
        self,
        path: Path,
        inputs: Iterable[Path] = (),
        is_ours: IsOurs | None = None,
        writer: str = "",
    ) -> None:
        """Note the input files to protect, and read the list of files written here before."""
        self.path = path
        self._writer = writer
        self._list = path / WRITTEN_LIST
        self._inputs = {_identity(file): file for file in inputs}
        self._is_ours = is_ours
        self._read_list()

    def _read_list(self) -> None:
        """Read the hidden list of written files, and note where its entries end."""
        content = self._list.read_bytes().rstrip() if self._list.is_file() else b""
        self._written = set(content.split())
        self._end = len(content)

    def owns(self, file: Path) -> bool:
        """Whether the file was written here, and has not changed since."""
        if file.is_symlink() or not file.is_file():
            return False
        if self._is_ours and self._is_ours(file):
            return True
        return bool(self._written) and self._list_entry(file, file) in self._written

    def refuse_replacing(self, targets: Iterable[Path]) -> None:
        """Raise an InputError if one of these paths is an input or another file of the user's."""
        for target in filter(os.path.lexists, targets):
            if self._is_input(target):
                raise InputError(
                    f"The input {target} would be overwritten. Choose another --output."
                )
            if not self.owns(target):
                raise InputError(
                    f"{target} would be overwritten, and is not as this command wrote it. "
                    "Move it, or choose another --output."
                )

    def _is_input(self, file: Path) -> bool:
        """Whether this is an input under any name. A deleted input's inode may serve a new file."""
        identity = _identity(file)
        known = self._inputs.get(identity)
        return identity is not None and known is not None and _identity(known) == identity

    @contextmanager
    def claimed(self, shown: Path | None = None) -> Iterator[None]:
        """Make the folder and keep other processes out of it. Messages call it `shown`."""
        shown = shown or self.path
        with exiting_on_sigterm(), ExitStack() as stack:
            with signals_held():
                _refuse_broken_link(self.path)
                made = _temporary_folders(self.path)
                try:
                    self.path.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(FileLock(self.path / _LOCK).acquire(blocking=False))
                except Timeout:
                    raise InputError(
                        f"Another command is writing {shown}. Wait, or choose another --output."
                    ) from None
                except OSError as error:
                    _remove_empty(list(filter(os.path.exists, made)))
                    if is_out_of_room(error):
                        raise
                    raise InputError(
                        f"Cannot write {shown}: {error.strerror}. Choose another --output."
                    ) from error
                stack.callback(self._clean_up, made)
            shutil.rmtree(self.path / _DRAFTS, ignore_errors=True)
            self._read_list()
            self._add_to_list([])
            yield

    def _clean_up(self, made: list[Path]) -> None:
        """End a claim: remove the drafts, the lock, an empty list and empty `made` folders."""
        with signals_held():
            shutil.rmtree(self.path / _DRAFTS, ignore_errors=True)
            with suppress(OSError):  # Windows cannot remove a lock that is held.
                if not self._written:
                    self._list.unlink(missing_ok=True)
                (self.path / _LOCK).unlink()
            _remove_empty(made)

    def draft_folder(self, name: str) -> Path:
        """A folder for drafts, which goes when the claim ends."""
        folder = self.path.absolute() / _DRAFTS / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def publish(self, draft: Path, target: Path) -> None:
        """Move one draft to `target`, unless that would replace a file of the user's."""
        self.refuse_replacing([target])
        self._add_to_list([self._list_entry(target, _synced(draft))])
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(draft, target)

    def publish_together(self, drafts: Path, outdated: Iterable[Path] = ()) -> None:
        """Move all that is in the folder `drafts` here, in place of the `outdated` files.

        Whatever can fail for lack of room comes before any change, and signals wait for the end.
        After a kill, UNFINISHED stays until the command is repeated.
        """
        files = {self.path / file.relative_to(drafts): file for file in files_in(drafts, True)}
        outdated = list(outdated)
        self.refuse_replacing(x for x in (*files, *outdated) if not x.name.startswith(".maskrcnn"))
        folders = {parent for file in files for parent in file.relative_to(self.path).parents}
        self.refuse_replacing(filter(os.path.isfile, (self.path / name for name in folders)))

        def entry(target: Path) -> bytes:
            """Flush the draft of `target` to disk, and return its entry for the list."""
            return self._list_entry(target, _synced(files[target]))

        self._add_to_list(thread_map(entry, list(files), _THREADS))
        with signals_held():
            (self.path / UNFINISHED).touch()
            for file in (*outdated, *files):
                file.unlink(missing_ok=True)
                _remove_empty(list(file.parents[: len(file.relative_to(self.path).parts) - 1]))
            _merge(drafts, self.path)
            (self.path / UNFINISHED).unlink()

    def _list_entry(self, target: Path, content: Path) -> bytes:
        """The hash that records that this writer put the file `content` at `target`."""
        name = hashlib.sha256(json.dumps(target.relative_to(self.path).parts).encode())
        name.update(os.fsencode(self._writer))
        with open(content, "rb") as file:
            return hashlib.file_digest(file, lambda: name).hexdigest()[:32].encode()

    def _add_to_list(self, entries: Iterable[bytes]) -> None:
        """Append new entries to the hidden list, and keep spare room after them."""
        new = sorted(set(entries) - self._written)
        self._list.touch()
        with open(self._list, "r+b", buffering=0) as file:
            self._end = write_at(file, self._end, b"".join(b"\n" + entry for entry in new))
            with suppress(OSError):
                file.write(_SPARE)
        self._written.update(new)


@contextmanager
def publishing_folder(
    path: Path,
    origin: str | None = None,
    inputs: Iterable[Path] = (),
    is_ours: IsOurs | None = None,
) -> Iterator[Path]:
    """Yields an empty folder, whose files then replace what the same command wrote in `path`.

    With an `origin`, which says what the files are made from, `path` must be new or empty, or hold
    only the unchanged files of that origin. A new folder appears in one step.
    """
    _refuse_broken_link(path)
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Choose a folder as --output.")
    is_new = not path.exists()
    writer = "results" if origin is None else f"made from {origin}"
    folder = OutputFolder(_drafts_beside(path) if is_new else path, inputs, is_ours, writer)
    with folder.claimed(path):
        if is_new:
            folder = OutputFolder(folder.draft_folder("whole"), writer=writer)
        elif origin is not None and not all(map(folder.owns, files_in(path))):
            raise InputError(f"{path} is not empty. Choose a new folder for --output.")
        drafts = folder.draft_folder(path.resolve().name)
        yield drafts
        folder.publish_together(drafts, filter(folder.owns, files_in(folder.path)))
        if is_new:
            shutil.rmtree(folder.path / _DRAFTS)
            os.rename(folder.path, path)
    if not is_new:
        _remove_abandoned(_drafts_beside(path.resolve()))


@contextmanager
def publishing_file(path: Path, is_ours: IsOurs) -> Iterator[Path]:
    """Yields where to write a file that then becomes `path`, if that is free or `is_ours`."""
    destination = OutputFolder(path.parent, is_ours=is_ours)
    destination.refuse_replacing([path])
    folder = OutputFolder(_drafts_beside(path))
    with folder.claimed(path):
        draft = folder.draft_folder("file") / path.name
        yield draft
        destination.refuse_replacing([path])
        os.replace(_synced(draft), path)


def is_free(path: Path) -> bool:
    """Whether nothing is at `path`, and no command is about to publish anything there."""
    _remove_abandoned(_drafts_beside(path))
    return not (os.path.lexists(path) or _drafts_beside(path).exists())


def files_in(folder: Path, with_hidden: bool = False) -> list[Path]:
    """The files and links at any depth, in order."""
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if with_hidden or not name.startswith(".")]
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        for name in names + links:
            if with_hidden or not name.startswith("."):
                files.append(Path(parent, name))
    return sorted(files)


def is_out_of_room(error: BaseException) -> bool:
    """Whether the disk is full, a quota is used up, or a file has reached its largest size."""
    return isinstance(error, OSError) and error.errno in _NO_ROOM


def write_at(file: IO[bytes], place: int, content: bytes) -> int:
    """Write all of `content` to an unbuffered file, and give the place of its end."""
    file.seek(place)
    while content:
        content = content[file.write(content) :]
    return file.tell()


def _drafts_beside(path: Path) -> Path:
    """The hidden folder in which something that is not yet at `path` is locked and drafted."""
    return path.with_name(f"{_DRAFTS}-{_hash_of(path.name).decode()[:16]}")


def _remove_abandoned(folder: Path) -> None:
    """Remove the drafts that a killed command left in a folder of `_drafts_beside`."""
    if folder.exists():
        with suppress(InputError, OSError), OutputFolder(folder).claimed():
            pass


def _refuse_broken_link(path: Path) -> None:
    """Raise an InputError if `path` is a link to something that does not exist."""
    if os.path.islink(path) and not os.path.exists(path):
        raise InputError(
            f"{path} is a link to {os.readlink(path)}, which does not exist. Make that folder, or "
            "choose another --output."
        )


def _temporary_folders(path: Path) -> list[Path]:
    """Which of a folder and its parents to remove if a command leaves them empty, deepest first."""
    return [x for x in (path, *path.parents) if not os.path.exists(x) or x.name.startswith(_DRAFTS)]


def _remove_empty(folders: list[Path]) -> None:
    """Remove these folders in order, and stop at the first that is not empty."""
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


def _merge(source: Path, target: Path) -> None:
    """Move a folder's entries into another: folders first, and then the files that list them."""
    for entry in sorted(source.iterdir(), key=lambda entry: (not entry.is_dir(), entry.name)):
        if entry.is_dir() and (target / entry.name).is_dir():
            _merge(entry, target / entry.name)
        else:
            os.replace(entry, target / entry.name)


def _synced(file: Path) -> Path:
    """Flush a file's content to disk, and return its path."""
    with open(file, "r+b") as opened:
        os.fsync(opened.fileno())
    return file


def _hash_of(text: str) -> bytes:
    """The first 32 hexadecimal digits of the text's SHA-256."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32].encode()


def _identity(path: Path) -> tuple[int, int] | None:
    """A file's device and inode, which all its names share, or None if there is no such file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
