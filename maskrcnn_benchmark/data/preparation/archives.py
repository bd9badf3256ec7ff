"""Download and unpack a ZIP archive, going on from wherever an earlier try stopped."""

import os
import shutil
import zlib
from pathlib import Path, PureWindowsPath
from zipfile import BadZipFile, ZipFile, ZipInfo, is_zipfile

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.downloads import Progress, Track, download
from maskrcnn_benchmark.utils.files import atomic_write


def fetch_and_unpack(url: str, archive: Path, on_bytes: Progress, track: Track) -> None:
    """Unpack the ZIP file `archive` into its folder, downloading it from `url` if it is absent.

    A download is deleted afterwards. Nothing is done if all was unpacked before.
    """
    folder = archive.parent
    listing = folder / f".{archive.name}.unpacked"
    if listing.is_file():
        if all((folder / name).is_file() for name in listing.read_text("utf-8").splitlines()):
            return
        listing.unlink()
    downloaded = folder / f".{archive.name}"
    if not archive.is_file():
        archive = download(url, downloaded, on_bytes, _refuse_unless_zip)
    try:
        with ZipFile(archive) as content:
            members = [member for member in content.infolist() if not member.is_dir()]
            for member in members:
                _refuse_escape(member.filename, archive)
                _refuse_replacing(content, member, folder / member.filename)
            for member in track(members, f"Unpacking {archive.name.lstrip('.')}"):
                _unpack(content, member, folder / member.filename)
    except (BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{archive} is damaged ({error}). Delete it, and try again.") from error
    with atomic_write(listing, "w") as file:
        file.writelines(f"{member.filename}\n" for member in members)
    downloaded.unlink(missing_ok=True)


def _refuse_unless_zip(path: Path) -> None:
    if not is_zipfile(path):
        raise InputError(f"{path} is not a ZIP archive. Check --url-base.")


def _refuse_escape(name: str, archive: Path) -> None:
    """Refuse a member whose name would take it out of the archive's folder."""
    path = PureWindowsPath(name)  # knows both kinds of slash, and drives
    if path.anchor or ".." in path.parts:
        raise InputError(
            f"{archive} holds {name!r}, which would land outside {archive.parent}. "
            "Delete it, and use another --url-base."
        )


def _refuse_replacing(content: ZipFile, member: ZipInfo, path: Path) -> None:
    """Refuse to unpack a member over a user's file of another size.

    A file that another unpacker left cut short may be completed.
    """
    if not path.is_file():
        return
    size = path.stat().st_size
    if size == member.file_size:
        return
    with content.open(member) as source:
        if source.read(size) != path.read_bytes():
            raise InputError(
                f"{path} differs from the official file, and would be overwritten. "
                "Move it, or choose another --output."
            )


def _unpack(content: ZipFile, member: ZipInfo, path: Path) -> None:
    """Write one member to `path`, whole or not at all, unless a file of its size is there."""
    if path.is_file() and path.stat().st_size == member.file_size:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f".{path.name}.part")
    with content.open(member) as source, open(part, "wb") as file:
        shutil.copyfileobj(source, file)
    os.replace(part, path)
