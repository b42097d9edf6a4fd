"""Finds the header among the first rows of a grid, and makes the columns' names from it."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastsb._warnings import warn
from fastsb.tabular._first_row import looks_like_data
from fastsb.tabular._merges import MergedCells
from fastsb.tabular._table import shorten

TextRow = tuple[int, list[str]]  # A row is its number in the file, and its cells.


class Header(NamedTuple):
    """The rows above a table's data.

    Attributes:
        groups: Rows of merged cells that say which columns belong together.
        rows: The rows that name the columns. A table without a header has none.
        end: The index of the first row of data among the rows that were inspected.
    """

    groups: Sequence[TextRow]
    rows: Sequence[TextRow]
    end: int


def _filled(row: TextRow) -> list[int]:
    return [*itertools.compress(range(len(row[1])), row[1])]


def _first_full_row(rows: Sequence[TextRow]) -> int:
    """Return the first row that spans most of the columns. A title or a note has a cell or two."""
    counts = [len(cells) - cells.count("") for _, cells in rows]
    width = int(np.quantile(counts, 0.9, method="higher"))
    left = min(cells.index(next(filter(None, cells))) for _, cells in rows)
    for i, places in enumerate(map(_filled, rows)):
        index_unnamed = places == [*range(left + 1, left + width)]
        if len(places) >= 0.75 * width or index_unnamed:
            return i
    return 0


def skip_titles(rows: Sequence[TextRow], merges: MergedCells) -> Header:
    """Find where a table without a header starts. Its first rows may have many blanks."""
    full = _first_full_row(rows)
    body = [cells for _, cells in rows[full:]]
    start = next((k for k in range(full) if looks_like_data(rows[k][1], body)), full)
    if any(not merges.wide_ranges(number) for number, _ in rows[:start]):
        warn(f"the rows above row {rows[start][0]} are taken for a title, and are left out")
    return Header((), (), start)


def find_header(rows: Sequence[TextRow], merges: MergedCells, *, trusted: bool) -> Header:
    """Find the header below any title. Unless it is `trusted`, refuse one that looks like data."""
    first = _first_full_row(rows)
    by_column = itertools.zip_longest(*(cells for _, cells in rows[first:]))
    columns = [i for i, cells in enumerate(by_column) if any(cells)]

    def is_data(k: int) -> bool:
        return looks_like_data(rows[k][1], [cells for _, cells in rows[k + 1 :]])

    def grouped_columns(k: int) -> set[int]:
        return {i for _, covered in merges.spans(rows[k][0], columns) for i in covered}

    def is_title(k: int) -> bool:
        return len(places := _filled(rows[k])) == 1 and places[0] <= columns[0]

    def joins_next_row(k: int) -> bool:
        """Return whether row k is a part of the header with the next row.

        That takes two of three signs: groups in row k, a merge downwards, and names below.
        """
        signs = bool(grouped_columns(k)) + merges.continues_into(rows[k + 1][0])
        return signs == 2 or (signs == 1 and not is_data(k + 1))

    # A header with merged cells has fewer values than its columns, and so was passed over.
    above, passed_over = first - 1, False
    if first and not is_title(above) and not merges.continues_into(rows[first][0]):
        names_all = {*_filled(rows[above]), *grouped_columns(above)}.issuperset(columns)
        passed_over = names_all and is_data(first)
    top = last = first = first - passed_over
    while last + 2 < len(rows) and joins_next_row(last):
        last += 1
    while top and not is_title(top - 1):
        if not (grouped_columns(top - 1) or merges.continues_into(rows[top][0])):
            break
        top -= 1
    is_certain = trusted or last > first or merges.continues_into(rows[first][0])
    if not is_certain and is_data(first):
        cells = ", ".join(map(shorten, [*filter(None, rows[first][1])][:3]))
        raise ValueError(
            f"row {rows[first][0]} must name the columns, but looks like data ({cells}); pass "
            "--no-header (header=False) if it is data, or --header (header=True) if these are names"
        )
    return Header(rows[top:first], rows[first : last + 1], last + 1)


def name_columns(
    header: Header, columns: Sequence[int], merges: MergedCells
) -> tuple[list[str], dict[int, str]]:
    """Return the names of the grid's `columns`, and by position the full names that differ.

    A full name starts with the groups above the column. It becomes the column's name if the
    shorter one is not unique, as with Q1 below both 2023 and 2024.
    """
    paths: dict[int, list[str]] = {i: [] for i in columns}
    short_paths: dict[int, list[str]] = {i: [] for i in columns}
    for k, (number, cells) in enumerate([*header.groups, *header.rows]):
        spans = merges.spans(number, columns)
        sources = {i: left for left, covered in spans for i in (left, *covered)}
        for i in columns:
            source = sources.get(i, i)
            if source < len(cells) and cells[source]:
                paths[i].append(cells[source])
                if k >= len(header.groups) and i not in sources:
                    short_paths[i].append(cells[source])
    # A cell that is merged downwards appears once in each of its rows.
    full = [" ".join(dict.fromkeys(paths[i])) for i in columns]
    short = [" ".join(dict.fromkeys(short_paths[i] or paths[i][-1:])) for i in columns]
    sharing, seen, names = Counter(short), Counter[str](), []
    for i, short_name, full_name in zip(columns, short, full, strict=True):
        name = short_name if sharing[short_name] == 1 else full_name
        seen[name] += 1
        # Columns that only share one merged cell are told apart by a number.
        names.append(
            f"{name}_{seen[name]}" if name and not short_paths[i] and seen[name] > 1 else name
        )
    return names, {k: name for k, name in enumerate(full) if name != names[k]}
