"""Text files in the encodings that editors and spreadsheets save."""

import codecs
import io
import warnings
from collections.abc import Callable
from typing import IO, TypeVar

_Result = TypeVar("_Result")

_UTF_8 = "utf-8-sig"
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def encoding_of(start: bytes) -> str:
    """The encoding of a file that starts with these bytes, as far as they tell."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    return "utf-16-le" if start[1:4:2] == b"\0\0" else "utf-16-be" if start[:4:2] == b"\0\0" else _UTF_8


def read_text(open_bytes: Callable[[], IO[bytes]], read: Callable[[IO[str]], _Result]) -> _Result:
    """Hands `read` the text, with its line ends as they are. If it is not Unicode, starts again in Windows-1252."""
    encoding = encoding_of(open_bytes().read(4))
    try:
        return read(io.TextIOWrapper(open_bytes(), encoding, newline=""))
    except UnicodeDecodeError:
        if encoding != _UTF_8:
            raise
    result = read(io.TextIOWrapper(open_bytes(), "cp1252", "surrogateescape", newline=""))
    warnings.warn("the file is not in UTF-8, so it was read as Windows-1252", stacklevel=2)
    return result
