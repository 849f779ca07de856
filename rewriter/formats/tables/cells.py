"""What a cell means at a dtype. A cell that could be read two ways is an error, never a guess."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from rewriter.formats.tables.columns import Column, NumberColumn, TextColumn
from rewriter.language.types import DTYPES
from rewriter.ops import Array

_NO_TEXT = {"", "NA"}
_NO_CLIENT = {*_NO_TEXT, "N/A", "n/a", "#N/A", "NULL", r"\N"}
_NO_NUMBER = {*map(str.lower, _NO_CLIENT), "nan", "-nan", "none", "<na>"}
_TRUTHS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0"), False),
}
_PADDING = " \t\r\n\0\xa0\u200b\u202f\u3000\ufeff"
_OTHER_MARK = {".": ",", ",": "."}
_NUMBER = {
    mark: re.compile(
        rf"""[-+]? (?: (?: \d+ | (?!0)\d{{1,3}} (?: [{other} '\u2019\xa0\u202f] \d{{3}} )+ ) (?: [{mark}]\d* )?
                     | [{mark}]\d+ ) (?: e[-+]?\d{{1,4}} )?
           | [-+]? inf(?:inity)?""",
        re.VERBOSE | re.IGNORECASE,
    )
    for mark, other in _OTHER_MARK.items()
}
_TO_PLAIN = {mark: str.maketrans(mark, ".", f"{other} '\u2019\xa0\u202f") for mark, other in _OTHER_MARK.items()}
_ONLY_FLOATS = "the cell is empty or NA, which only a float column can hold"


class BadCell(ValueError):
    """`index` is the cell's place in its column."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


def client_ids(column: Column) -> tuple[list[Any], Array]:
    """The distinct ids in order of first appearance, and each row's place among them, or -1 where it has no client."""
    keys: list[Any]
    if isinstance(column, TextColumn):
        absent = _NO_CLIENT if column.separator else {""}
        keys, codes = (
            [None if text in absent else text for text in _cleaned(column.texts, column.separator)],
            column.codes,
        )
    elif column.values.ndim == 1:
        distinct, codes = np.unique(column.values, return_inverse=True)
        keys = [*(None if key != key else key for key in distinct.tolist()), None]
        codes = np.where(column.is_null, len(distinct), codes)
    else:
        raise ValueError("the client column holds lists")
    used, first_rows = np.unique(codes, return_index=True)
    ids: dict[Any, int] = {}
    places = np.full(len(keys), -1)
    for code in used[np.argsort(first_rows)].tolist():
        if keys[code] is not None:
            places[code] = ids.setdefault(keys[code], len(ids))
    return list(ids), places[codes]


def lookalikes(ids: Sequence[Any]) -> tuple[str, str] | None:
    """Two ids that a slip of the hand may have told apart: by case, width or a last full stop."""
    seen: dict[str, str] = {}
    for id_ in ids:
        if isinstance(id_, str):
            first = seen.setdefault(unicodedata.normalize("NFKC", id_).casefold().strip(". "), id_)
            if first != id_:
                return first, id_
    return None


def read_cells(column: Column, rows: Array, dtype: np.dtype[Any] | None, decimal: str | None) -> Array:
    """The cells at the indices `rows`. With no dtype, the column's own, or the first that fits all its text."""
    if isinstance(column, NumberColumn):
        return _cast(column.values[rows], column.is_null[rows], dtype)
    used, codes = np.unique(column.codes[rows], return_inverse=True)
    texts = [column.texts[code] for code in used.tolist()]
    if column.separator and decimal != "," and (plain := _plain_numbers(texts, dtype, column.separator)) is not None:
        return plain[codes]
    texts = _cleaned(texts, column.separator)
    if dtype is None:
        dtype = _inferred(texts, decimal) if column.separator else DTYPES["str"]

    def each(read: Callable[[Any], Any], cells: Sequence[Any]) -> list[Any]:
        values = []
        for code, cell in enumerate(cells):
            try:
                values.append(read(cell))
            except ValueError as error:
                raise BadCell(int(np.argmax(codes == code)), str(error)) from None
        return values

    if dtype.kind == "U":
        values = each(lambda text: _text(text, _NO_TEXT if column.separator else set()), texts)
    elif dtype.kind == "b":
        values = each(_truth, texts)
    else:
        numerals = list(map(_numeral, texts))
        marks = decimal or _decimal_marks(numerals, column.separator)
        limits = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
        values = each(lambda numeral: _number(numeral, marks, limits), numerals)
    return np.array(values, dtype)[codes]


def _plain_numbers(texts: list[Any], dtype: np.dtype[Any] | None, separator: str) -> Array | None:
    """A short cut for a column of numbers as programs write them. None sends any other column the long way."""
    joined = "\n".join([text for text in texts if text not in _NO_TEXT])
    if re.search(r"[^-+.eE0-9\n]", joined) or (separator == ";" and "." in joined):
        return None
    if dtype is None and "." in joined and not re.search(r"\n0[0-9]", "\n" + joined):
        dtype = DTYPES["float64"]
    try:
        if dtype is not None and dtype.kind == "f":
            with np.errstate(over="ignore"):
                values = np.array([np.nan if text in _NO_TEXT else float(text) for text in texts], dtype)
            return None if np.isinf(values).any() else values
        return np.array(list(map(int, texts)), dtype) if dtype is not None and dtype.kind in "iu" else None
    except (ValueError, OverflowError):
        return None


def _cleaned(texts: Sequence[str | None], separator: str | None) -> list[str | None]:
    """A typed table's text is exact. A CSV file's has padding, and two ways to write an accent."""
    return [text and unicodedata.normalize("NFC", text.strip(_PADDING)) for text in texts] if separator else list(texts)


def _numeral(text: str | None) -> str | None:
    text = (text or "").strip(_PADDING)
    return None if text.lower() in _NO_NUMBER else text.replace("\u2212", "-")


def _inferred(texts: Sequence[str | None], decimal: str | None) -> np.dtype[Any]:
    numerals = [numeral for numeral in map(_numeral, texts) if numeral is not None]
    if numerals and all(str(text).lower() in ("true", "false") for text in texts):
        return DTYPES["bool"]
    # A leading zero marks a code, such as a postcode.
    is_code = any(re.fullmatch(r"0\d+", numeral) for numeral in numerals)
    if is_code or not any(all(map(_NUMBER[mark].fullmatch, numerals)) for mark in decimal or _NUMBER):
        return DTYPES["str"]
    is_whole = len(numerals) == len(texts) and all(re.fullmatch(r"[-+]?\d+", numeral) for numeral in numerals)
    return DTYPES["int64" if is_whole else "float64"]


def _decimal_marks(numerals: Sequence[str | None], separator: str | None) -> str:
    """The decimal marks that the column may be using."""
    present = [numeral for numeral in numerals if numeral is not None]
    joined = "".join(present)
    # Semicolons are the sign of a locale in which 1.234 is a thousand and more; commas rule that out.
    if "," not in joined and (separator != ";" or "." not in joined):
        return "."
    if separator in (",", None) and "." in joined:
        return "."
    misfits = {mark: sum(not _NUMBER[mark].fullmatch(numeral) for numeral in present) for mark in _NUMBER}
    return "".join(mark for mark, count in misfits.items() if count == min(misfits.values()))


def _number(numeral: str | None, marks: str, limits: np.iinfo[Any] | np.finfo[Any]) -> float:
    if numeral is None:
        if isinstance(limits, np.iinfo):
            raise ValueError(_ONLY_FLOATS)
        return np.nan
    readings = {numeral.translate(_TO_PLAIN[mark]) for mark in marks if _NUMBER[mark].fullmatch(numeral)}
    if len(readings) > 1 and isinstance(limits, np.iinfo):
        readings = {reading for reading in readings if float(reading).is_integer()} or readings
    if len(readings) != 1:
        choice = 'say which mark is the decimal one, with --decimal or decimal=","'
        if readings:
            raise ValueError(f"{numeral!r} could be {' or '.join(sorted(readings))}; {choice}")
        hint = (
            f" where {marks!r} is the decimal mark; {choice}"
            if _NUMBER[_OTHER_MARK[marks[0]]].fullmatch(numeral)
            else ""
        )
        raise ValueError(f"{numeral!r:.80} is not a number{hint}")
    (plain,) = readings
    if isinstance(limits, np.finfo):
        value = float(plain)
        with np.errstate(over="ignore"):
            fits = abs(value) <= float(limits.max) or plain[-1].isalpha() or np.isfinite(limits.dtype.type(value))
    else:
        exact = Decimal(plain)
        fits = limits.min <= exact <= limits.max and exact == int(exact)
        value = int(exact) if fits else 0
    if not fits:
        raise ValueError(f"{numeral!r:.80} does not fit {limits.dtype}")
    return value


def _truth(text: str | None) -> bool:
    if text is None or text in _NO_TEXT:
        raise ValueError(_ONLY_FLOATS)
    if text.lower() not in _TRUTHS:
        raise ValueError(f"{text!r:.80} is neither true nor false")
    return _TRUTHS[text.lower()]


def _text(text: str | None, absent: set[str]) -> str:
    if text is None or text in absent:
        raise ValueError(_ONLY_FLOATS)
    return text


def _cast(values: Array, is_null: Array, dtype: np.dtype[Any] | None) -> Array:
    def refuse(bad: Array, problem: Callable[[Any], str]) -> None:
        if bad.any():
            raise BadCell(int(np.argwhere(bad)[0, 0]), problem(values[bad][0]))

    if dtype is None:
        dtype = DTYPES["float64"] if is_null.any() and values.dtype.kind != "f" else values.dtype
    if dtype.kind != "f":
        refuse(is_null | (values != values), lambda _: _ONLY_FLOATS)
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        if dtype.kind == "f":
            refuse(np.isinf(cast) & ~np.isinf(values), lambda value: f"{value} does not fit {dtype}")
            cast[is_null] = np.nan
        elif dtype.kind != "U":
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            exact = values.astype({"f": np.float64, "b": np.uint8}.get(values.dtype.kind, values.dtype))
            refuse(
                (exact < low) | (exact >= high + 1) | (exact % 1 != 0), lambda value: f"{value} does not fit {dtype}"
            )
    return cast
