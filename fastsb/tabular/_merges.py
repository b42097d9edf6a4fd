"""The merged cells of a worksheet. A workbook stores a range's value only in its top left cell."""

import bisect
import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastsb.tabular._table import Cells, cell_text


class MergedRange(NamedTuple):
    """Rows are numbered from 1, as in the sheet, and columns from 0. All four ends are included."""

    top: int
    bottom: int
    left: int
    right: int


class MergedCells:
    """Gives the value of each merged range to all its cells, in time that ignores its size.

    `fill_down` works on the stream of rows. Filling sideways must wait until the table's columns
    are known, since a title would otherwise look like a header.
    """

    def __init__(self, ranges: Iterable[MergedRange] = ()) -> None:
        self._ranges = sorted({*ranges})
        self._wide_ranges: dict[int, tuple[MergedRange, ...]] = {}
        self._continued_rows: set[int] = set()

    def wide_ranges(self, row: int) -> tuple[MergedRange, ...]:
        """Return the ranges in that row that cover several columns."""
        return self._wide_ranges.get(row, ())

    def continues_into(self, row: int) -> bool:
        """Return whether a range that starts in an earlier row reaches into this one."""
        return row in self._continued_rows

    def covered_columns(self, width: int) -> set[int]:
        """Return the columns below `width` that some range covers to the right of its value."""
        covered = np.zeros(width, bool)
        for _, _, left, right in self._ranges:
            covered[left + 1 : right + 1] = True
        return {*np.flatnonzero(covered).tolist()}

    def fill_down(self, rows: Iterator[list[object]]) -> Iterator[list[object]]:
        """Yield the rows with each range's value in its first column, and None in its others.

        A row with no value outside the ranges from above is yielded empty: it only makes the
        record above it taller.
        """
        waiting, ending = self._ranges[::-1], list[tuple[int, MergedRange]]()
        values, covered = list[object](), bytearray()
        wide: tuple[MergedRange, ...] = ()
        for number, cells in enumerate(rows, 1):
            if not ending and not (waiting and waiting[-1].top <= number):
                yield cells
                continue
            changed = False
            while ending and ending[0][0] < number:
                _, _, left, right = heapq.heappop(ending)[1]
                values[left], changed = None, True
                covered[left : right + 1] = bytes(right + 1 - left)
            carried = len(ending)
            while waiting and waiting[-1].top <= number:
                _, bottom, left, right = merged = waiting.pop()
                if left >= len(cells) or not cell_text(cells[left]):
                    continue
                if covered.find(1, left, right + 1) >= 0:
                    raise ValueError(f"merged ranges overlap in row {number}; unmerge one of them")
                values += [None] * (left + 1 - len(values))
                covered += bytes(max(right + 1 - len(covered), 0))
                values[left], changed = cells[left], True
                covered[left : right + 1] = b"\1" * (right + 1 - left)
                heapq.heappush(ending, (bottom, merged))
            if changed:
                wide = tuple(merged for _, merged in ending if merged.right > merged.left)
            unmerged = {
                i: cell
                for i, cell in enumerate(cells)
                if cell is not None and not (i < len(covered) and covered[i])
            }
            if len(ending) == carried and not any(map(cell_text, unmerged.values())):
                yield []
                continue
            filled = values + [None] * (len(cells) - len(values))
            for i, cell in unmerged.items():
                filled[i] = cell
            if wide:
                self._wide_ranges[number] = wide
            if carried:
                self._continued_rows.add(number)
            yield filled

    def spans(self, row: int, columns: Sequence[int]) -> Iterator[tuple[int, Sequence[int]]]:
        """Yield the first column of each wide range in the row, and the other `columns` under it.

        `columns` are the table's, in order. Ranges that cover no other of them are left out.
        """
        for _, _, left, right in self.wide_ranges(row):
            start, stop = (bisect.bisect_right(columns, end) for end in (left, right))
            if start < stop:
                yield left, columns[start:stop]

    def fill_across(self, columns: Mapping[int, Cells], rows: np.ndarray) -> list[int]:
        """Fill the wide ranges in `columns`, whose cells are in the sheet's `rows`.

        Returns the rows that hold nothing but one merged text, such as a section's heading.
        """
        positions, captions = [*columns], []
        for k, row in enumerate(rows.tolist() if self._wide_ranges else ()):
            spans = [*self.spans(row, positions)]
            if len(spans) == 1 and isinstance(columns[spans[0][0]][k], str):
                others = (cells[k] for i, cells in columns.items() if i != spans[0][0])
                if not any(map(cell_text, others)):
                    captions.append(row)
                    continue
            for left, covered in spans:
                for i in covered:
                    columns[i][k] = columns[left][k]
        return captions
