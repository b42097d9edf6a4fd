"""What each column is taken to be, and its cells as the numbers that a model reads."""

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fastsb._warnings import warn
from fastsb.tabular import _old_data, _text
from fastsb.tabular._dates import read_dates
from fastsb.tabular._table import Table
from fastsb.tabular._years import YearSpan

AS_ASKED = "as asked"  # This is the note on a column that the user chose to ignore.
_MOST_LEVELS, _LEAST_COVERED, _INSPECTED = 20_000, 0.1, 20_000
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?id|index|row ?(names?)?|unnamed: ?\d+|)|.*[a-z]I[Dd]")
# A code has a leading zero, or more digits than a float can keep.
_CODE = r"^\(?(0\d+|\d{16,})[-)]?$"
_FEW_LABELS = 20
_FRACTION = re.compile(r"\d+[.,](0*[1-9]\d*)")


@dataclass(frozen=True)
class Column:
    """How a model reads one column of a table.

    Attributes:
        kind: "number", "date", "category" or "ignored".
        levels: A category's values, where "" is a blank. All others, rare or new, count as one.
        note: Why it is ignored; or how its text was written: "." or "," for a number's decimal
            mark, "dmy", "mdy" or "ymd" for a date.
        verbatim: Whether it was declared a category, so that "NA" or "-" is a level like any other.
        rare: Up to 20,000 of the values that were too rare to become levels.
        zoned: Whether its dates had a time zone; None if only some did, or if that is not known.
        years: The first and the last year of its dates, which place new two-digit years.
        century_assumed: Whether all of those years had two digits, and nothing gave their century.
        position: Its place, from 0, in the table that `split_target` was given.
        table_width: That table's number of columns. The two match a table without a header.
    """

    name: str
    kind: str
    levels: tuple[str, ...] = ()
    note: str = ""
    verbatim: bool = field(default=False, repr=False, compare=False)
    rare: tuple[str, ...] = field(default=(), repr=False, compare=False)
    zoned: bool | None = field(default=None, repr=False, compare=False)
    years: tuple[int, int] | None = field(default=None, repr=False, compare=False)
    century_assumed: bool = field(default=False, repr=False, compare=False)
    position: int | None = field(default=None, repr=False, compare=False)
    table_width: int | None = field(default=None, repr=False, compare=False)

    @property
    def used(self) -> bool:
        return self.kind != "ignored"

    def __str__(self) -> str:
        notes = {".": "", ",": "decimal comma", "dmy": "day first", "mdy": "month first"}
        notes["ymd"] = "year first"
        note = f"{len(self.levels):,} levels" if self.levels else notes.get(self.note, self.note)
        if self.years and self.century_assumed:
            note += ", " * bool(note) + f"years taken as {self.years[0]} to {self.years[1]}"
        return f"{self.kind} ({note})" if note else self.kind


def _mostly(fitting: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether the values that do not fit are so few that they look like typing errors, and
    not like categories.
    """
    return fitting.sum() >= 5 * (~fitting).sum() or counts[fitting].sum() >= 0.98 * counts.sum()


def _marked_labels(distinct: pa.Array, counts: np.ndarray) -> np.ndarray:
    """Flag the values such as (1) or 2- that are labels, although they could be negative amounts.

    They are amounts if the column has decimals, thousands or a unit. Otherwise they are labels if
    two of these hold: the column has few values, its values recur, and it has no plain number.
    """
    marked = _text.matches(distinct, r"^(\(\d+\)|\d+-)$")
    if not marked.any() or _text.matches(distinct, r"\d[.,' ]\d|[$€£¥%]").any():
        return np.zeros_like(marked)
    few, recurring = len(distinct) <= _FEW_LABELS, counts.sum() >= 2 * len(distinct)
    return marked & (sum([few, recurring, not _text.are_numbers(distinct).any()]) >= 2)


def kind_of(table: Table, i: int) -> str:
    """Return "number", "date" or "category"."""
    if (stored := table.stored_as(i)) != "text":
        return stored
    tally = pc.value_counts(_text.without_unknowns(table.texts(i)).drop_null()[:_INSPECTED])
    distinct, counts = tally.field("values"), tally.field("counts").to_numpy()
    if not len(distinct) or _text.matches(distinct, _CODE).any():
        return "category"
    numerals = _text.are_numbers(_text.plain_numerals(distinct))
    if _mostly(numerals & ~_marked_labels(distinct, counts), counts):
        return "number"
    return "date" if _mostly(_text.are_dates(distinct), counts) else "category"


def distinct_texts(table: Table, i: int, verbatim: bool) -> tuple[list[str], np.ndarray]:
    """Return the column's values, with "" for a blank, and each cell's index among them."""
    values, codes = table._distinct_texts(i, verbatim=verbatim)
    return values.fill_null("").to_pylist(), codes


def _category(table: Table, i: int, copies: np.ndarray, verbatim: bool) -> Column:
    """Describe a categorical column.

    A level must occur twice, as nothing can be learned from one row and also checked on another.
    """
    name, (values, codes) = table.names[i], distinct_texts(table, i, verbatim)
    if len(values) == 1:
        return Column(name, "ignored", note="constant" if values[0] else "empty")
    counts = np.bincount(codes, copies)
    common = sorted(np.flatnonzero(counts > 1), key=lambda k: (-counts[k], values[k]))
    if counts[common[:_MOST_LEVELS]].sum() < _LEAST_COVERED * counts.sum():
        return Column(name, "ignored", note="identifier or free text")
    levels = {values[k] for k in common[:_MOST_LEVELS]}
    rare = tuple(sorted({*values} - levels)[:_MOST_LEVELS])
    return Column(name, "category", tuple(sorted(levels)), verbatim=verbatim, rare=rare)


def _zoned(table: Table, i: int, filled: np.ndarray) -> bool | None:
    zoned = table.zoned(i)[filled]
    if zoned.all() or not zoned.any():
        return bool(zoned[0])
    warn(
        f"column {table.names[i]!r} has a time zone in {zoned.sum():,} rows and none in "
        f"{(~zoned).sum():,}, which are read as UTC; write all its times one way"
    )
    return None


def infer_column(table: Table, i: int, copies: np.ndarray, kind: str | None = None) -> Column:
    """Infer how to read one column.

    `copies` holds how many times each row counts, and `kind` is what the user has declared.
    """
    name, declared = table.names[i], kind or table.stored_as(i)
    if (kind := kind or kind_of(table, i)) == "category":
        return _category(table, i, copies, verbatim=declared == "category")
    remedy = "make the column's dtype category"
    remedy = "name the column in --categorical or --ignore" if table.in_file else remedy
    dates = read_dates(table, i, remedy=f", or {remedy}") if kind == "date" else None
    values, note = dates[:2] if dates else table.numbers(i, remedy=f", or {remedy}")
    filled = values[~np.isnan(values)]
    if not len(filled) or (len(filled) == len(values) and filled.min() == filled.max()):
        return Column(name, "ignored", note="constant" if len(filled) else "empty")
    counter = kind == "number" and _IDENTIFIER.fullmatch(name) and (filled % 1 == 0).all()
    if counter and len(np.unique(filled)) > 0.9 * np.count_nonzero(copies):
        return Column(name, "ignored", note="identifier")
    if dates is None:
        return Column(name, kind, note=note)
    zoned, assumed = _zoned(table, i, ~np.isnan(values)), dates.century_assumed
    return Column(name, kind, note=note, zoned=zoned, years=dates.years, century_assumed=assumed)


def _hashes(values: np.ndarray, salt: int) -> np.ndarray:
    """Hash a column's values. The sum over the columns is a hash of the row."""
    return pd.util.hash_array(pd.factorize(values)[0].astype(np.uint64) + np.uint64(salt << 32))


def infer_columns(
    table: Table, kinds: dict[int, str | None], y: np.ndarray, weights: np.ndarray
) -> dict[int, Column]:
    """Infer the columns at the positions in `kinds`, which holds each one's declared kind or None.

    Copies of a row, and its whole weight, do not make a level of a value that only it has: an
    identifier stays one when the table is upsampled.
    """
    copies = weights if (weights % 1 == 0).all() else np.ones(len(weights))
    columns = {i: infer_column(table, i, copies, kind) for i, kind in kinds.items()}
    used = {i: column for i, column in columns.items() if column.used}
    doubtful = [
        i
        for i, c in used.items()
        if c.levels or (c.kind == "number" and _IDENTIFIER.fullmatch(c.name))
    ]
    if not doubtful:
        return columns

    def hashes(i: int) -> np.ndarray:
        if used[i].levels:
            return _hashes(distinct_texts(table, i, used[i].verbatim)[1], i + 1)
        return _hashes(read_column(table, i, used[i]), i + 1)

    rows = sum(map(hashes, used), _hashes(y, 0))
    once = (~pd.Series(rows).duplicated()).to_numpy(np.float64)
    if (once != copies).any():
        for i in doubtful:
            # Where only this column tells rows apart, equal rows are to be expected.
            needed = used[i].levels and len(pd.unique(rows - hashes(i))) < 0.9 * once.sum()
            if not needed:
                columns[i] = infer_column(table, i, once, kinds[i])
    return columns


def _differ_in_zeros(value: str, level: str) -> bool:
    """Return whether two labels differ only in trailing zeros, as the section numbers 1.1 and 1.10
    do.
    """
    first, second = _FRACTION.fullmatch(value), _FRACTION.fullmatch(level)
    return bool(first and second and first[1] != second[1])


def level_codes(table: Table, i: int, levels: tuple[str, ...], verbatim: bool) -> np.ndarray:
    """Return each cell's position in `levels`, counted from 1, or 0 if it has none.

    A cell is matched exactly if possible, then as a blank, and then with the one level that differs
    from it only in case, spacing or insignificant zeros.
    """
    values, codes = distinct_texts(table, i, verbatim)
    exact = {level: code for code, level in enumerate(levels, 1)}
    if exact.keys() >= {*values}:
        return np.array([exact[value] for value in values], np.int16).take(codes)
    keys = [*map(_text.normalise, levels)]
    sharing = Counter(keys)
    loose = {key: level for key, level in zip(keys, levels, strict=True) if sharing[key] == 1}
    # A cell that is stored as a number has lost its zeros, and may stand for either spelling.
    spelt = verbatim and pd.api.types.infer_dtype(table.cells(i)) in ("string", "categorical")

    def code(value: str) -> int:
        if value in exact or _text.is_blank(value):
            return exact.get(value) or exact.get("", 0)
        level = loose.get(_text.normalise(value))
        return 0 if level is None or (spelt and _differ_in_zeros(value, level)) else exact[level]

    return np.array([*map(code, values)], np.int16)[codes]


def read_column(table: Table, i: int, column: Column) -> np.ndarray:
    if column.kind == "category":
        return level_codes(table, i, column.levels, column.verbatim)
    if column.kind == "number":
        return table.numbers(i, column.note)[0]
    if column.years is None:
        return _old_data.days_without_training_years(table, i, column.note)
    return read_dates(table, i, column.note, YearSpan(*column.years, column.century_assumed)).days
