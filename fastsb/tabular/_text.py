"""Numbers, dates and blanks as people spell them. Everything works on Arrow string arrays."""

import re
import unicodedata
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

INVISIBLE = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\ufeff\u200b"
_BLANKS = [
    *("", "na", "n/a", "n.a.", "n.a", "nan", "-nan", "nat", "<na>", "null", "missing", r"\n"),
    *("?", "-", "--", "–", "—", ".", "..", "#n/a", "#na", "#n/a n/a", "#div/0!", "#value!"),
    *("#num!", "#null!", "#ref!", "#name?", "(blank)", "(null)"),
]
_BLANKS_AMONG_NUMBERS = ["none", "nil", "unknown", "n/d", "n.d.", "not available"]


def _number(mark: str, group: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group} ']\d{{3}})+)"
    return rf"(?i)^[-+]?(({whole}([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?|inf(inity)?)%?$"


_NUMBER = {".": _number(".", ","), ",": _number(",", ".")}
MINUS_SIGNS = "−–"  # These count as minus signs besides the hyphen.
_CURRENCY = "[$€£¥]"
# Accountants put a negative amount in parentheses, or its minus sign last. The unit may stand
# inside or outside of either.
_AMOUNT = rf"(?:{_CURRENCY} *)?([.,]?\d[\d.,' ]*?) *(?:{_CURRENCY}|(%))?"
_IN_PARENTHESES = rf"^\( *{_AMOUNT} *\)(%?)$"
_MINUS_LAST = rf"^{_AMOUNT} *-(%?)$"
_TIME = r"([T ] *\d\d?:\d\d(:\d\d(\.\d+)?)? ?([AP]M|Z|UTC|[-+]\d\d(:?\d\d)?)?)?"
MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_YEAR_LAST = r"(?P<a>\d\d?)(?P<mark>[-/.])(?P<b>\d\d?)[-/.](?:\d{4}|\d\d)"
_FIRST_NEAR_YEAR, _DAYS_IN_400_YEARS = 1800, 146_097
# This pattern matches up to a year outside 1800 to 2199. No colon may come first, as one does
# before a zone.
_REMOTE_YEAR = re.compile(r"([^:]*?)(?<!\d)(?!0000|1[89]|2[01])(\d{4})(?!\d)")
_DATE = (
    rf"(?i)^((\d{{4}}[-/.]\d\d?[-/.]\d\d?|{_YEAR_LAST}|\d\d?[- ]{MONTH}[- ](\d{{4}}|\d\d)"
    rf"|{MONTH} \d\d?,? (\d{{4}}|\d\d)){_TIME}|(19|20)\d\d-(0[1-9]|1[0-2]))$"
)


class Evidence(NamedTuple):
    """The cells that bear on a choice between two conventions.

    For each convention it holds the first cell that only that one can read, and then the first cell
    that they read differently. A cell is given by its index, and -1 means none.
    """

    only: dict[str, int]
    doubtful: int

    @property
    def shown(self) -> set[str]:
        return {convention for convention, cell in self.only.items() if cell >= 0}


def first_true(chosen: np.ndarray) -> int:
    return int(chosen.argmax()) if chosen.any() else -1


def flags(values: pa.Array) -> np.ndarray:
    values = values.fill_null(False) if values.null_count else values
    return values.to_numpy(zero_copy_only=False)


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return flags(pc.match_substring_regex(texts, pattern))


def null_where(is_null: pa.Array, texts: pa.Array) -> pa.Array:
    """Return the texts with null where the flag is set.

    The nulls are an array, since with a scalar some versions of Arrow corrupt a slice of strings.
    """
    return pc.if_else(is_null, pa.nulls(len(texts), texts.type), texts)


def _without(texts: pa.Array, words: list[str]) -> pa.Array:
    return null_where(pc.is_in(pc.utf8_lower(texts), pa.array(words)), texts)


def strip_blanks(texts: pa.Array, verbatim: bool = False) -> pa.Array:
    """Return the texts without surrounding spaces, and with null for a blank.

    If `verbatim`, "NA" is not a blank.
    """
    return _without(pc.utf8_trim_whitespace(texts), [""] if verbatim else _BLANKS)


def is_blank(text: str) -> bool:
    return text.lower() in _BLANKS


def without_unknowns(texts: pa.Array) -> pa.Array:
    """Turn words such as "none" into nulls, in cells that are to be numbers or dates.

    In a category they would be levels.
    """
    return _without(texts, _BLANKS_AMONG_NUMBERS)


def normalise(text: str) -> str:
    """Return a name or a level without its case, spacing and insignificant zeros."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    whole, mark, fraction = text.replace(",", ".").partition(".")
    if whole.isascii() and whole.isdigit() and (fraction.isdigit() or not mark):
        return f"{whole.lstrip('0') or 0}.{fraction}".rstrip("0").rstrip(".")
    return text


def plain_numerals(texts: pa.Array) -> pa.Array:
    """Return the cells without currency signs, and with plain spaces, apostrophes and signs.

    The accounting spellings (40.25) and 40.25- become -40.25, and "$ -" becomes 0.
    """
    if not matches(texts, r"[^-0-9.,]|\d-$").any():
        return texts
    for pattern, plain in (
        (r"[\x{a0}\x{202f}\x{2009}]", " "),
        ("’", "'"),
        (f"[{MINUS_SIGNS}]", "-"),
        (rf"^{_CURRENCY} *-$|^- *{_CURRENCY}$", "0"),
        (rf"^([-+]?){_CURRENCY} *| *{_CURRENCY}$", r"\1"),
        (" %$", "%"),
    ):
        texts = pc.replace_substring_regex(texts, pattern, plain)
    if matches(texts, "[-)]%?$").any():
        for pattern in (_IN_PARENTHESES, _MINUS_LAST):
            texts = pc.replace_substring_regex(texts, pattern, r"-\1\2\3")
    return texts


def are_numbers(texts: pa.Array, marks: str = ".,") -> np.ndarray:
    """Flag the cells that are numbers with one of the decimal `marks`."""
    return matches(texts, "|".join(_NUMBER[mark] for mark in marks))


def decimal_evidence(texts: pa.Array) -> Evidence:
    point, comma = (matches(texts, pattern) for pattern in _NUMBER.values())
    only = {".": first_true(point & ~comma), ",": first_true(comma & ~point)}
    return Evidence(only, first_true(point & comma & matches(texts, "[.,]")))


def are_dates(texts: pa.Array) -> np.ndarray:
    return matches(texts, _DATE)


def are_zoned(texts: pa.Array) -> np.ndarray:
    return matches(texts, r"(?i):\d\d(\.\d+)? ?(Z|UTC|[-+]\d\d(:?\d\d)?)$")


def order_evidence(texts: pa.Array) -> Evidence:
    """Return the evidence on the order of day and month.

    Dates that are written with points always have the day first.
    """
    parts = pc.extract_regex(texts, rf"^{_YEAR_LAST}(?:[T ]|$)").flatten()
    a, b = (parts[i].cast(pa.int8()).fill_null(0).to_numpy() for i in (0, 2))
    dotted = flags(pc.equal(parts[1], ".")) & (b <= 12)
    only = {"dmy": first_true((a > 12) | dotted), "mdy": first_true(b > 12)}
    return Evidence(only, first_true(a != b))


def days(moments: pd.Series | pd.Index | np.ndarray) -> np.ndarray:
    """Convert pandas datetimes to days since 1970. One with a time zone counts in UTC."""
    moments = pd.DatetimeIndex(moments)
    stamps = (moments if moments.tz is None else moments.tz_convert(None)).to_numpy("M8[us]")
    return (stamps - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def _parsed_days(cells: list[str], day_first: bool) -> np.ndarray:
    """Parse dates in any year, although pandas before 3.0 reads only those from 1677 to 2262.

    The calendar repeats every 400 years, so a remote date is read in a year that is like its own.
    """
    cycles, near = np.zeros(len(cells)), [*cells]
    for i, match in enumerate(map(_REMOTE_YEAR.match, cells)):
        if match:
            cycles[i], year_in_cycle = divmod(int(match[2]) - _FIRST_NEAR_YEAR, 400)
            near[i] = f"{match[1]}{_FIRST_NEAR_YEAR + year_in_cycle}{cells[i][match.end() :]}"
    moments = pd.to_datetime(near, format="mixed", dayfirst=day_first, utc=True, errors="coerce")
    return days(moments) + _DAYS_IN_400_YEARS * cycles


def to_days(texts: pa.Array, order: str) -> np.ndarray:
    """Convert texts to days since 1970, with NaN for a null and for a day that does not exist."""
    codes = pc.dictionary_encode(texts)
    distinct, values = codes.dictionary, np.full(len(codes.dictionary) + 1, np.nan)
    year_first = matches(distinct, r"^\d{4}")
    for chosen, day_first in ((year_first, False), (~year_first, order == "dmy")):
        cells = distinct.filter(chosen).to_pylist()
        values[:-1][chosen] = _parsed_days(cells, day_first)
    return values[codes.indices.fill_null(-1).to_numpy()]
