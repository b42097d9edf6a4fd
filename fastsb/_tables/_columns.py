"""What each column is taken to be, and its cells as the numbers that a model reads."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from fastsb._tables import _text
from fastsb._tables._table import Table

_MOST_LEVELS, _LEAST_COVERED, _INSPECTED = 1000, 0.1, 20_000
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?id|index|row ?(names?)?|unnamed: ?\d+|)|.*[a-z]I[Dd]")
_CODE = r"^(0\d+|\d{16,})$"  # a leading zero, or more digits than a number keeps


@dataclass(frozen=True)
class Column:
    """How a model reads one column of a table.

    Attributes:
        kind: "number", "date", "category" or "ignored".
        levels: A category's values, where "" is a blank. All others, rare or new, count as one.
        note: Why it is ignored; or how its text was written: "." or "," for a number's decimal
            mark, "dmy" or "mdy" for a date.
    """

    name: str
    kind: str
    levels: tuple[str, ...] = ()
    note: str = ""

    @property
    def used(self) -> bool:
        return self.kind != "ignored"

    def __str__(self) -> str:
        notes = {".": "", ",": "decimal comma", "dmy": "day first", "mdy": "month first"}
        note = f"{len(self.levels):,} levels" if self.levels else notes.get(self.note, self.note)
        return f"{self.kind} ({note})" if note else self.kind


def _mostly(fitting: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the values that do not fit look like slips, and not like categories."""
    return fitting.sum() >= 5 * (~fitting).sum() or counts[fitting].sum() >= 0.98 * counts.sum()


def kind_of(table: Table, i: int) -> str:
    """ "number", "date" or "category"."""
    if (stored := table.stored_as(i)) != "text":
        return stored
    tally = pc.value_counts(_text.measured(table.texts(i)).drop_null()[:_INSPECTED])
    distinct, counts = tally.field("values"), tally.field("counts").to_numpy()
    if not len(distinct) or _text.matches(distinct, _CODE).any():
        return "category"
    if _mostly(_text.are_numbers(_text.bare(distinct)), counts):
        return "number"
    return "date" if _mostly(_text.are_dates(distinct), counts) else "category"


def _distinct(texts: Any) -> tuple[list[str], np.ndarray]:
    found = pc.dictionary_encode(texts.fill_null(""))
    return found.dictionary.to_pylist(), found.indices.to_numpy()


def _category(table: Table, i: int, weights: np.ndarray) -> Column:
    """A level must occur twice: nothing can be learned from one row and checked on another."""
    name, (values, codes) = table.names[i], _distinct(table.texts(i))
    if len(values) == 1:
        return Column(name, "ignored", note="constant" if values[0] else "empty")
    counts = np.bincount(codes, np.maximum(weights, 1) if (weights % 1 == 0).all() else None)
    common = sorted(np.flatnonzero(counts > 1), key=lambda k: (-counts[k], values[k]))
    if counts[common[:_MOST_LEVELS]].sum() < _LEAST_COVERED * counts.sum():
        return Column(name, "ignored", note="identifier or free text")
    return Column(name, "category", tuple(sorted(values[k] for k in common[:_MOST_LEVELS])))


def infer_column(table: Table, i: int, weights: np.ndarray, kind: str | None = None) -> Column:
    name, kind = table.names[i], kind or kind_of(table, i)
    if kind == "category":
        return _category(table, i, weights)
    remedy = "make the column's dtype category"
    remedy = "name the column in --categorical or --ignore" if table.in_file else remedy
    values, note = (table.numbers if kind == "number" else table.days)(i, remedy=f", or {remedy}")
    filled = values[~np.isnan(values)]
    if not len(filled) or (len(filled) == len(values) and filled.min() == filled.max()):
        return Column(name, "ignored", note="constant" if len(filled) else "empty")
    counter = kind == "number" and _IDENTIFIER.fullmatch(name) and (filled % 1 == 0).all()
    if counter and len(np.unique(filled)) > 0.9 * len(values):
        return Column(name, "ignored", note="identifier")
    return Column(name, kind, note=note)


def level_codes(table: Table, i: int, levels: tuple[str, ...]) -> np.ndarray:
    """Each cell's place in `levels`, from 1, or 0. It is matched exactly if it can be."""
    values, codes = _distinct(table.texts(i))
    exact = {level: code for code, level in enumerate(levels, 1)}
    loose = {_text.loosely(level): code for level, code in reversed(exact.items())}
    found = [exact.get(value) or loose.get(_text.loosely(value), 0) for value in values]
    return np.array(found, np.int16)[codes]


def read_column(table: Table, i: int, column: Column) -> np.ndarray:
    if column.kind == "category":
        return level_codes(table, i, column.levels)
    return (table.numbers if column.kind == "number" else table.days)(i, column.note)[0]
