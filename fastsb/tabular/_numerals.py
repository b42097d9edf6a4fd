"""Cells of text as numbers. Their shapes show how they are spelt, and Arrow reads the digits."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastsb.tabular import _text
from fastsb.tabular._distinct import digit_shapes


class Numerals:
    """Cells that may be numbers.

    Attributes:
        shapes: Their distinct `digit_shapes` as `plain_numerals` spells them. A blank is null.
        codes: (cells,) the index of each cell's shape.
    """

    def __init__(self, cells: pa.Array) -> None:
        self._cells, (self._as_written, self.codes) = cells, digit_shapes(cells)
        tidy = _text.without_unknowns(_text.strip_blanks(self._as_written))
        self.shapes = _text.plain_numerals(tidy)

    def _magnitudes(self, chosen: np.ndarray, mark: str) -> np.ndarray:
        """Return the absolute values of the cells whose shapes are `chosen`, before any percent."""
        cells = self._cells if chosen.all() else self._cells.filter(chosen.take(self.codes))
        written = self._as_written.filter(chosen)
        for character in {*"".join(written.to_pylist())} - {*"01eE-", mark}:
            cells = pc.replace_substring(cells, character, "-" * (character in _text.MINUS_SIGNS))
        if mark != ".":
            cells = pc.replace_substring(cells, mark, ".")
        if _text.matches(written, f"[-{_text.MINUS_SIGNS}][^01]*$").any():
            cells = pc.ascii_rtrim(cells, "-")
        return np.abs(cells.cast(pa.float64()).to_numpy())

    def values(self, mark: str) -> np.ndarray:
        """Return (cells,) numbers, with NaN for a cell that is none with the decimal `mark`."""
        is_number = _text.are_numbers(self.shapes, mark)
        has_digits = is_number & _text.flags(pc.match_substring(self.shapes, "1"))
        is_infinite = _text.flags(pc.match_substring(pc.ascii_lower(self.shapes), "inf"))
        values = np.select([~is_number, is_infinite], [np.nan, np.inf]).take(self.codes)
        values[has_digits.take(self.codes)] = self._magnitudes(has_digits, mark)
        divisors = np.where(_text.flags(pc.ends_with(self.shapes, "%")), 100.0, 1.0)
        divisors[_text.flags(pc.starts_with(self.shapes, "-"))] *= -1
        return np.divide(values, divisors.take(self.codes), out=values)
