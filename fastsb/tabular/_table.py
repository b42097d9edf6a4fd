"""A table's cells as text, numbers or days. What cannot be read is named by column and row."""

import copy
import datetime
import decimal
import difflib
import numbers
from collections.abc import Callable
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.extensions import ExtensionArray

from fastsb.tabular import _dates, _old_data, _text, _years
from fastsb.tabular._distinct import Distinct, digit_shapes, distinct
from fastsb.tabular._numerals import Numerals
from fastsb.tabular._text import Evidence

_EVIDENCE_ROWS = 5000
# Cells are a text file's Arrow strings, or a worksheet's objects.
Cells = ExtensionArray | np.ndarray


def as_text(value: object) -> str:
    """Return one spelling for a value, whichever type of cell it came in."""
    if isinstance(value, str | bool | np.bool_ | numbers.Integral):
        return str(value)
    if isinstance(value, numbers.Real | decimal.Decimal):
        number = float(value)
        return str(int(number)) if number.is_integer() and abs(number) < 1e16 else repr(number)
    if isinstance(value, datetime.date | datetime.time | np.datetime64):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta):
        return as_text(value.total_seconds())
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    raise TypeError(f"a cell is a {type(value).__name__}")


def cell_text(cell: object) -> str:
    """Return what a cell of a file shows, which is "" if it is empty."""
    text = cell if type(cell) is str else "" if cell is None else as_text(cell)
    return text.strip(_text.INVISIBLE)


def positional_name(position: int) -> str:
    """Return the name of a column in a table without a header. `position` counts from 0."""
    return f"column_{position + 1}"


def as_arrow(cells: pd.Series) -> pa.Array:
    """Return the cells as one Arrow array, however many chunks pandas holds."""
    array = pa.array(cells)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def as_strings(cells: pd.Series) -> pa.Array:
    """Return `as_text` of each cell, with null for a missing one."""
    if cells.dtype != object and pd.api.types.is_string_dtype(cells.dtype):
        return as_arrow(cells).cast(pa.string())
    codes, values = pd.factorize(cells)
    texts = pa.array([as_text(value) for value in values], pa.string())
    return texts.take(pa.array(codes, mask=codes < 0))


def shorten(text: str) -> str:
    return repr(text if len(text) <= 40 else f"{text[:37]}...")


class Table:
    """What `read_table` returns: the cells in a DataFrame, `frame`, whose index numbers the rows.

    Attributes:
        given: The conventions that the user chose: "decimal" is "." or ",", "dates" is "dmy",
            "mdy" or "ymd". A column's own cells overrule them.
        years_from: The earliest year that a two-digit year stands for, if the user chose one.
        has_header: If False, the columns are named column_1, column_2 and so on, and a model
            matches them by position.
        aliases: By position, a second name that also finds the column.
        in_file: Whether remedies should speak of the command line.
        semicolons: Whether the file had them, which makes 1.234 as doubtful as 1,234.
    """

    def __init__(
        self, frame: pd.DataFrame, in_file: bool = False, semicolons: bool = False
    ) -> None:
        self.frame, self.in_file, self.semicolons = frame, in_file, semicolons
        self.names = [str(name) for name in frame.columns]
        self._loose_names = [*map(_text.normalise, self.names)]
        self.given: dict[str, str] = {}
        self.years_from: int | None = None
        self.has_header, self.aliases = True, dict[int, str]()
        self._shown: dict[str, set[str]] = {}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(_old_data.migrate_table(state))

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def has_points(self) -> bool:
        """Return whether the decimal mark is a point, because nothing suggests that a point
        separates thousands.
        """
        marks = {self.given.get("decimal"), *self._elsewhere("decimal", _text.decimal_evidence)}
        return not self.semicolons and "," not in marks

    def filter(self, rows: np.ndarray) -> Self:
        """Return a table of the rows where `rows` is True."""
        table = copy.copy(self)
        table.frame = self.frame if rows.all() else self.frame[rows]
        table._shown = dict(self._shown)
        return table

    def extended(self, added: pd.DataFrame) -> "Table":
        """Return the table with further columns.

        A name that it already has gets a number, as in prediction_2.
        """
        taken, names = {*self._loose_names}, []
        for name in map(str, added.columns):
            free = (name if k == 1 else f"{name}_{k}" for k in range(1, len(taken) + 2))
            names.append(next(option for option in free if _text.normalise(option) not in taken))
        added = added.set_axis(names, axis=1).set_axis(self.frame.index)
        return self._with_frame(pd.concat([self.frame, added], axis=1))

    def _with_frame(self, frame: pd.DataFrame) -> "Table":
        table = Table(frame, self.in_file, self.semicolons)
        table.given, table.years_from, table.aliases = self.given, self.years_from, self.aliases
        return table

    def _renamed(self, names: dict[int, str]) -> "Table":
        """Return a table in which the columns at those positions have those names."""
        taken = {*names.values()}
        kept = (f"{name}_2" if name in taken else name for name in self.names)
        header = [names.get(i, name) for i, name in enumerate(kept)]
        return self._with_frame(self.frame.set_axis(header, axis=1))

    def _positions_of(self, name: str) -> list[int]:
        """Return the columns that match `name` exactly, or else loosely, or else by an alias."""
        key = _text.normalise(name)
        return (
            [i for i, other in enumerate(self.names) if other == name]
            or [i for i, other in enumerate(self._loose_names) if other == key]
            or [i for i, other in self.aliases.items() if _text.normalise(other) == key]
        )

    def find(self, name: str, role: str) -> int:
        """Return the position of the column with that name, or else of the one that differs only in
        case or spacing.
        """
        positions = self._positions_of(name)
        if len(positions) > 1:
            raise ValueError(
                f"{role} {name!r} must name one column, but columns {positions[0] + 1} and "
                f"{positions[1] + 1} both have that name; rename one"
            )
        if not positions:
            names = dict(zip(self._loose_names, self.names, strict=True))
            near = difflib.get_close_matches(_text.normalise(name), names, 1)
            some = ", ".join(map(shorten, self.names[:12])) + ", ..." * (len(self.names) > 12)
            hint = f"did you mean {names[near[0]]!r}?" if near else f"its columns are {some}"
            raise ValueError(f"{role} {name!r} is not in the table; {hint}")
        return positions[0]

    def cells(self, i: int) -> pd.Series:
        cells = self.frame.iloc[:, i]
        return cells.infer_objects() if cells.dtype == object else cells

    def stored_as(self, i: int) -> str:
        """Return how the column is stored: as "number", "date", "category" or "text"."""
        return self._storage(i, self.cells(i))

    def _storage(self, i: int, cells: pd.Series) -> str:
        dtype = cells.dtype
        if dtype.kind == "c":
            raise ValueError(f"Complex data not supported: column {self.names[i]!r} is {dtype}")
        if isinstance(dtype, pd.CategoricalDtype) or dtype.kind == "b":
            return "category"
        return "number" if dtype.kind in "iufm" else "date" if dtype.kind == "M" else "text"

    def _strings(self, i: int, rows: int | None = None) -> pa.Array:
        try:
            return as_strings(self.cells(i) if rows is None else self.cells(i).iloc[:rows])
        except TypeError as error:
            raise TypeError(
                f"each cell of the X argument must be a string, a date or a number, but column "
                f"{self.names[i]!r} holds something else ({error}); convert or drop it"
            ) from error

    def texts(self, i: int, rows: int | None = None, *, verbatim: bool = False) -> pa.Array:
        """Return the cells as an Arrow array of stripped strings.

        If `verbatim`, only an empty cell is blank.
        """
        return _text.strip_blanks(self._strings(i, rows), verbatim)

    def _distinct_texts(self, i: int, *, verbatim: bool = False) -> Distinct:
        """Return the distinct values of `texts`, and each cell's index among them."""
        written, codes = distinct(self._strings(i))
        tidy = distinct(_text.strip_blanks(written, verbatim))
        return Distinct(tidy.values, tidy.codes.take(codes))

    def cell_error(self, i: int, row: int, problem: str, remedy: str) -> ValueError:
        cell = shorten(str(self.frame.iloc[row, i]).strip())
        place = f"column {self.names[i]!r}, row {self.frame.index[row]}"
        return ValueError(f"{place}: {cell} {problem}; {remedy}")

    def _elsewhere(self, topic: str, evidence: Callable[[pa.Array], Evidence]) -> set[str]:
        """Return the conventions that are evident in the columns of nothing but numbers, or nothing
        but dates.
        """
        if topic not in self._shown:
            self._shown[topic] = set()
            for i in (i for i in range(len(self.names)) if self.stored_as(i) == "text"):
                if topic == "decimal":
                    texts = Numerals(self._strings(i, _EVIDENCE_ROWS)).shapes.drop_null()
                    fitting = _text.are_numbers(texts)
                else:
                    texts = _text.without_unknowns(self.texts(i, _EVIDENCE_ROWS)).drop_null()
                    fitting = _text.are_dates(texts)
                if fitting.all() and not (
                    topic == "dates" and _years.year_first_evidence(texts).likely
                ):
                    self._shown[topic] |= evidence(texts).shown
        return self._shown[topic]

    def _convention(self, i: int, cells: Distinct, topic: str, known: str) -> str:
        """Return a column's convention.

        Its own cells decide first, then the user's choice, the other columns and what is `known`.
        """
        evidence = _text.decimal_evidence if topic == "decimal" else _text.order_evidence
        shown_by_cells = evidence(texts := cells.values)
        if len(shown_by_cells.shown) > 1:
            early, late = sorted(
                _text.first_true(cells.codes == k) for k in shown_by_cells.only.values()
            )
            example = _text.plain_numerals(self.texts(i, early + 1)[early:])[0].as_py()
            other = f"{shorten(example)} in row {self.frame.index[early]}"
            raise self.cell_error(i, late, f"is not written like {other}", "write both one way")
        if shown_by_cells.shown or shown_by_cells.doubtful < 0:
            return min(shown_by_cells.shown, default=known)
        if self.given.get(topic) in shown_by_cells.only:
            return self.given[topic]
        if len(elsewhere := self._elsewhere(topic, evidence)) == 1:
            return min(elsewhere)
        if topic == "decimal" and not _text.matches(texts, ",").any():
            if not self.semicolons:
                return "."
            # Where all the numbers have a point, the two readings differ only in their unit.
            if not _text.matches(texts, r"^[^.]*[1-9][^.]*$").any():
                return known or "."
        if known:
            return known
        problem, remedy = {
            "decimal": (
                "may have decimals or thousands",
                "pass --decimal point or --decimal comma",
            ),
            "dates": ("may have the day or the month first", "pass --dates dmy or --dates mdy"),
        }[topic]
        row = _text.first_true(cells.codes == shown_by_cells.doubtful)
        raise self.cell_error(i, row, problem, remedy if self.in_file else "convert it")

    def numbers(self, i: int, known: str = "", remedy: str = "") -> tuple[np.ndarray, str]:
        """Return the column's numbers, with NaN for a blank, and the decimal mark if the cells have
        one.
        """
        cells, mark = self.cells(i), ""
        if self._storage(i, cells) == "number" or cells.dtype == bool:
            cells = cells.dt.total_seconds() if cells.dtype.kind == "m" else cells
            plain = isinstance(cells.dtype, np.dtype)  # NumPy's own arrays need no copy.
            values = cells.to_numpy() if plain else cells.to_numpy(np.float64, na_value=np.nan)
        else:
            numerals = Numerals(self._strings(i))
            shapes, codes = numerals.shapes, numerals.codes
            if (wrong := _text.flags(shapes.is_valid()) & ~_text.are_numbers(shapes)).any():
                row = _text.first_true(wrong[codes])
                raise self.cell_error(i, row, "is not a number", f"correct or empty it{remedy}")
            mark = self._convention(i, Distinct(shapes, codes), "decimal", known)
            values = numerals.values(mark or ".")
        if (row := _text.first_true(np.isinf(values))) >= 0:
            raise self.cell_error(i, row, "is infinite", "correct or empty it")
        return values, mark

    def days(self, i: int, known: str = "", remedy: str = "") -> tuple[np.ndarray, str]:
        """Return the days since 1970, with NaN for a blank, and the order of day and month if the
        cells have one.
        """
        return _dates.read_dates(self, i, known, remedy=remedy)[:2]

    def zoned(self, i: int) -> np.ndarray:
        """Return whether each cell of a column of dates has a time zone."""
        if self._storage(i, cells := self.cells(i)) == "date":
            return np.full(len(self), cells.dt.tz is not None)
        shapes, codes = digit_shapes(self._strings(i))
        return _text.are_zoned(_text.strip_blanks(shapes)).take(codes)
