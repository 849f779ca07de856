"""CSV files as people save them: compressed or not, in any common encoding, with any common separator."""

import bz2
import csv
import gzip
import io
import itertools
import lzma
import zipfile
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import IO, Any

import numpy as np

from rewriter.formats.encodings import read_text
from rewriter.formats.tables.columns import Table, TextColumn, find_columns, loosely
from rewriter.language.limits import LimitError

MAX_LINE_LENGTH = 2**24

_SEPARATORS = ",;\t|"
_BLANKS = " \t\xa0\x1a"
_LINES_ABOVE_HEADER = 100
_ROWS_AT_ONCE = 512
_MANY_TEXTS = 10_000
_NOT_CSV = "it is not a CSV or Parquet file; export a workbook as CSV"


def read_csv(content: bytes, client_column: str, wanted: Sequence[str] | None) -> Table:
    try:
        return read_text(lambda: _unpacked(content), lambda text: _read(_lines(text), client_column, wanted))
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError) as error:
        raise ValueError(f"it is damaged: {error}") from None


def _unpacked(content: bytes) -> IO[bytes]:
    stream = io.BytesIO(content)
    opened: Any = stream
    if content.startswith(b"\x1f\x8b"):
        opened = gzip.open(stream)  # noqa: SIM115
    elif content.startswith(b"BZh") and content[4:10] == b"1AY&SY":
        opened = bz2.open(stream)  # noqa: SIM115
    elif content.startswith(b"\xfd7zXZ"):
        opened = lzma.open(stream)  # noqa: SIM115
    elif content.startswith(b"PK\x03\x04"):
        archive = zipfile.ZipFile(stream)
        members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(members) != 1:
            raise ValueError(f"{_NOT_CSV}, or unpack the archive")
        opened = archive.open(members[0])
    elif content.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError(_NOT_CSV)
    return opened  # type: ignore[no-any-return]


def _lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_LINE_LENGTH):
        if len(line) == MAX_LINE_LENGTH:
            raise LimitError(f"a line is longer than {MAX_LINE_LENGTH - 1:,} characters")
        yield line


def _records(lines: Iterator[str], separator: str) -> Iterator[list[str]]:
    # Without `strict`, a quote that is never closed would swallow the rest of the file.
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _find_header(lines: list[str], names: Sequence[str]) -> tuple[int, str]:
    """The line, and the separator, that give the most of the wanted names. A title may stand above it."""
    keys = set(map(loosely, names))

    def merit(choice: tuple[int, str]) -> tuple[int, int]:
        try:
            cells = next(_records(iter(lines[choice[0] :]), choice[1]))
        except csv.Error:
            cells = []
        return len(keys.intersection(map(loosely, cells))), len(cells)

    return max(itertools.product(range(len(lines)), _SEPARATORS), key=merit)


def _read(lines: Iterator[str], client_column: str, wanted: Sequence[str] | None) -> Table:
    top = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    if not any(map(str.strip, top)):
        raise ValueError("it is empty, with not even a row of column names")
    skipped, separator = _find_header(top, [client_column, *(wanted or ())])
    records = _records(itertools.chain(top[skipped:], lines), separator)
    batches = _batches(records, skipped + 1)
    (header,) = next(batches)[1]
    positions = find_columns([name.strip() for name in header], client_column, wanted)
    coders = {name: _Coder() for name in positions}
    rows = array("q")
    for numbers, batch in batches:
        if not _is_all_data(batch, header, positions[client_column]):
            kept = dict(_data_rows(zip(numbers, batch), header))
            numbers, batch = list(kept), list(kept.values())
        rows.extend(numbers)
        for name, position in positions.items():
            coders[name].extend(map(itemgetter(position), batch))
    return Table({name: coder.column(separator) for name, coder in coders.items()}, np.asarray(rows))


class _Coder:
    """Gives each new text the next code, until it is plain that texts seldom repeat. Then it just keeps them."""

    def __init__(self) -> None:
        self._known: dict[str, int] = defaultdict(itertools.count().__next__)
        self._codes = array("q")
        self._rest: list[str] = []

    def extend(self, cells: Iterable[str]) -> None:
        if len(self._known) > max(_MANY_TEXTS, 0.9 * len(self._codes)):
            self._rest.extend(cells)
        else:
            self._codes.extend(map(self._known.__getitem__, cells))

    def column(self, separator: str) -> TextColumn:
        texts = [*self._known, *self._rest]
        codes = np.concatenate([np.asarray(self._codes), np.arange(len(self._known), len(texts))])
        return TextColumn(texts, codes, separator)


def _batches(records: Iterator[list[str]], row: int) -> Iterator[tuple[Sequence[int], list[list[str]]]]:
    """Rows with their numbers, which start at `row`: first the header alone, then many at a time."""
    for size in itertools.chain([1], itertools.repeat(_ROWS_AT_ONCE)):
        batch: list[list[str]] = []
        try:
            batch.extend(itertools.islice(records, size))
        except csv.Error as error:
            raise ValueError(f"row {row + len(batch)} cannot be read ({error}); check its quotes") from None
        if not batch:
            return
        yield range(row, row + len(batch)), batch
        row += len(batch)


def _is_all_data(batch: list[list[str]], header: list[str], client: int) -> bool:
    """A short cut, where `_data_rows` would surely keep every row."""
    return (
        len(header) > 1
        and set(map(len, batch)) == {len(header)}
        and header[-1] not in map(itemgetter(-1), batch)
        and all(map(str.strip, map(itemgetter(client), batch), itertools.repeat(_BLANKS)))
    )


def _data_rows(numbered: Iterator[tuple[int, list[str]]], header: list[str]) -> Iterator[tuple[int, list[str]]]:
    """Leaves out blank rows, and the header where joined files repeat it."""
    named = max(position for position, name in enumerate(header) if name.strip()) + 1
    first = header[0]
    # A joined file keeps its byte order mark, which hides a quote that follows it.
    headers = [[spelling, *header[1:]] for spelling in (first, f"\ufeff{first}", f'\ufeff"{first}"')]
    for row, cells in numbered:
        filled = "".join(cells).strip(_BLANKS)
        if not filled or cells in headers or (filled == "```" and len(cells) == 1):
            continue
        if len(cells) < named or (len(cells) > len(header) and any(map(str.strip, cells[len(header) :]))):
            count = f"{len(cells)} cell{'s' * (len(cells) > 1)}"
            raise ValueError(f"row {row} has {count}, but the header has {len(header)}: {cells!r:.200}")
        yield row, cells
