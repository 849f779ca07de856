"""The bytes of a TFF file, gzipped or not, and how to tell one from its start."""

import gzip
import io
import os
import zlib

from rewriter.importers.tff.limits import MAX_BYTES, Damaged
from rewriter.language.limits import LimitError

_GZIP = b"\x1f\x8b"
# Protobuf's tags: a `Computation` opens with its type, and a `Value` with its computation.
_TYPE, _COMPUTATION = b"\x0a", b"\x12"
_KINDS_OF_TYPE = (b"\x0a", b"\x12", b"\x1a", b"\x22", b"\x3a")


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    with open(path, "rb") as file:
        data = _limited(file)
    if not data.startswith(_GZIP):
        return data
    try:
        return _limited(gzip.GzipFile(fileobj=io.BytesIO(data)))
    except (OSError, EOFError, zlib.error) as error:
        raise Damaged(f"its gzip stream is damaged: {error}") from None


def is_wrapped(data: bytes) -> bool:
    """Whether `data` is a `Value` that holds a computation."""
    return data.startswith(_COMPUTATION)


def looks_like_tff(head: bytes) -> bool:
    """Whether a file that starts with `head` (a kilobyte is enough) is a serialised TFF computation."""
    if head.startswith(_GZIP):
        try:
            head = zlib.decompressobj(wbits=31).decompress(head, 64)
        except zlib.error:
            return False
    if is_wrapped(head):
        _, head = _length(head[1:])
    # Text may start with line feeds too, but a type holds one field, so the two lengths agree.
    outer, type_ = _length(head[1:])
    inner, rest = _length(type_[1:])
    return head.startswith(_TYPE) and type_.startswith(_KINDS_OF_TYPE) and outer == inner + len(type_) - len(rest)


def _limited(file: io.BufferedIOBase) -> bytes:
    data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise LimitError(f"it holds more than {MAX_BYTES >> 20} MiB")
    return data


def _length(data: bytes) -> tuple[int, bytes]:
    """The varint that `data` starts with, and the rest."""
    length = 0
    for place, byte in enumerate(data[:5]):
        length |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return length, data[place + 1 :]
    return 0, b""
