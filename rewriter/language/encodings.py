"""Text files in the encodings that editors and spreadsheets save."""

import warnings
from itertools import filterfalse

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_STRETCH = 2**16
# chardet expects prose, and takes a table's digits, quotes and control characters for binary data. Which ASCII
# character stands where says nothing about these encodings, so it is shown letters.
_AS_PROSE = bytes(ord("e") if 0 < byte < 128 else byte for byte in range(256))


def to_utf_8(content: bytes) -> bytes:
    """A file's text, with no byte order mark, and with its line ends as they are."""
    import chardet

    # Past the start, a stretch of ASCII tells nothing, and would take as long to look at as to parse.
    stretches = (content[start : start + _STRETCH] for start in range(_STRETCH, len(content), _STRETCH))
    sample = b"".join([content[:_STRETCH], *filterfalse(bytes.isascii, stretches)]).translate(_AS_PROSE)
    found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS, compat_names=False)
    encoding = found["encoding"] or "utf-8"
    if encoding == "cp1252":
        warnings.warn("the file is not in UTF-8, so it was read as Windows-1252", stacklevel=2)
    errors = "backslashreplace" if encoding == "cp1252" else "strict"
    return content if encoding in ("ascii", "utf-8") else content.decode(encoding, errors).encode()
