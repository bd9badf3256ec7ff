"""An ONNX file's checksum, which is the last entry of its metadata."""

import re
import zlib
from pathlib import Path
from typing import Any

from maskrcnn_benchmark.errors import InputError

_ENTRY = re.compile(rb"r.\n\x08checksum\x12.CRC-32 (\w{8}) of (\d+) bytes\Z", re.DOTALL)
"""As protobuf encodes it."""


def with_checksum(proto: Any) -> bytes:
    """An `onnx.ModelProto` as a file. Protobuf merges messages that follow one another."""
    body, entry = proto.SerializeToString(), type(proto)()
    value = f"CRC-32 {zlib.crc32(body):08x} of {len(body)} bytes"
    entry.metadata_props.add(key="checksum", value=value)
    return body + entry.SerializeToString()


def ends_with_checksum(path: Path) -> bool:
    """Whether the file has the end and the length that `with_checksum` gave it."""
    with open(path, "rb") as file:
        start = file.seek(max(path.stat().st_size - 100, 0))
        entry = _ENTRY.search(file.read())
    return entry is not None and start + entry.start() == int(entry[2])


def verify(model: str | Path | bytes, name: str) -> None:
    """A tool that rewrites the graph keeps the entry, but not its place, and that file passes."""
    data = model if isinstance(model, bytes) else Path(model).read_bytes()
    entry = _ENTRY.search(data, max(len(data) - 100, 0))
    is_as_written = entry and entry.start() == int(entry[2])
    if entry and is_as_written and entry[1] != b"%08x" % zlib.crc32(data[: entry.start()]):
        raise InputError(f"{name} does not match its checksum. Copy or export it again.")
