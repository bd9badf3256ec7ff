"""An ONNX file's checksum, which is the last entry of its metadata."""

import re
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

from maskrcnn_benchmark.errors import InputError

if TYPE_CHECKING:
    from onnx import ModelProto

_ENTRY = re.compile(rb"r.\n\x08checksum\x12.CRC-32 (\w{8}) of (\d+) bytes\Z", re.DOTALL)
"""The checksum's entry as protobuf encodes it, with the CRC and the length of all before it."""
_TAIL_BYTES = 100
"""How much of a file's end is searched for the entry."""


def with_checksum(proto: "ModelProto") -> bytes:
    """Serialise a model, and append its checksum as one more entry of its metadata.

    The result is one valid model, since protobuf merges messages that follow one another.
    """
    body = proto.SerializeToString()
    entry = type(proto)()
    value = f"CRC-32 {zlib.crc32(body):08x} of {len(body)} bytes"
    entry.metadata_props.add(key="checksum", value=value)
    return body + entry.SerializeToString()


def ends_with_checksum(path: Path) -> bool:
    """Whether the file has the end and the length that `with_checksum` gave it."""
    with open(path, "rb") as file:
        start = file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        entry = _ENTRY.search(file.read())
    return entry is not None and start + entry.start() == int(entry[2])


def verify(model: str | Path | bytes, name: str) -> None:
    """Raise an InputError if an ONNX file, which messages call `name`, fails its checksum.

    A file without one passes. So does one whose graph another tool has rewritten, since that keeps
    the entry but not its place.
    """
    data = model if isinstance(model, bytes) else Path(model).read_bytes()
    entry = _ENTRY.search(data, max(len(data) - _TAIL_BYTES, 0))
    if entry is None or entry.start() != int(entry[2]):
        return
    if entry[1] != b"%08x" % zlib.crc32(data[: entry.start()]):
        raise InputError(f"{name} does not match its checksum. Copy or export it again.")
