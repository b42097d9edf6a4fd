"""Makes delimited text as regular as Arrow's CSV reader needs it to be.

That reader wants the same number of cells in every row, takes a quote after a space literally, and
passes over a stray quote in silence. The text is UTF-8, in which delimiters, quotes and line breaks
are single bytes, so array operations can find them. On flags, `a > b` is "a and not b" in one pass.
"""

import csv
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastsb.tabular import _text
from fastsb.tabular._distinct import from_bytes

_LINE_FEED, _RETURN, _SPACE, _QUOTE = b'\n\r "'
# A block stays in the processor's cache, and is long enough to repay Arrow's work for each column.
_BLOCK_BYTES, _BYTES_PER_COLUMN = 1 << 20, 1 << 12


class Block(NamedTuple):
    """Consecutive rows of a file, without the empty ones.

    Attributes:
        text: The rows, with the same number of cells in each and no space before a cell.
        numbers: (rows,) each row's number in the file.
        lengths: (rows,) how many cells it had.
        overfull: (rows,) whether it has lost a cell that was not blank.
        doubtful: By number, the original text of each row that may be damaged.
    """

    text: bytes | memoryview
    numbers: np.ndarray
    lengths: np.ndarray
    overfull: np.ndarray
    doubtful: dict[int, str]


class _Marks(NamedTuple):
    """What part the bytes of a text play.

    Attributes:
        codes: The bytes, with NUL in place of each space that a cell starts with.
        is_delimiter, ends_line: A flag for each byte, within quotes or not.
        ends_cell, ends_row: The same two, but only outside quotes.
        faults: The places of NUL bytes, and of quotes that do not enclose a whole cell.
    """

    codes: np.ndarray
    is_delimiter: np.ndarray
    ends_line: np.ndarray
    ends_cell: np.ndarray
    ends_row: np.ndarray
    faults: np.ndarray


def _runs(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where each run of True starts, and where it stops."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return edges[::2], edges[1::2]


def _odd_so_far(flags: np.ndarray) -> np.ndarray:
    """Return `np.logical_xor.accumulate(flags)`, which is far quicker on packed bits."""
    bits = np.packbits(flags)
    for shift in (1, 2, 4):
        bits ^= bits >> shift
    bits[1:] ^= np.bitwise_xor.accumulate(bits & 1)[:-1] * np.uint8(255)
    return np.unpackbits(bits, count=len(flags)).view(bool)


def _within(starts: np.ndarray, stops: np.ndarray, size: int) -> np.ndarray:
    """Flag the bytes in the ranges from `starts` to `stops`, which must not touch."""
    edges = np.zeros(size + 1, bool)
    edges[starts] = edges[stops] = True
    return _odd_so_far(edges[:-1])


def _counts(flags: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the number of flags from each of the `starts` to the next, or to the end."""
    narrowest = np.min_scalar_type(np.diff(starts, append=len(flags)).max())
    return np.add.reduceat(flags.view(np.uint8), starts, dtype=narrowest).astype(np.int32)


def _initial_spaces(is_space: np.ndarray, starts_cell: np.ndarray) -> np.ndarray:
    """Flag the spaces that a cell starts with."""
    is_initial = is_space & starts_cell
    if (is_initial[:-1] & is_space[1:]).any():
        starts, stops = _runs(is_space)
        return _within(starts[is_initial[starts]], stops[is_initial[starts]], len(is_space))
    return is_initial


def _literal_quotes(is_quote: np.ndarray, starts_cell: np.ndarray) -> np.ndarray:
    """Flag the quotes in cells that do not start with one, as in 5".

    A run of an odd number of quotes closes a quoted cell if one is open. Otherwise it opens one,
    but only at the start of a cell. An even run changes nothing.
    """
    starts, stops = _runs(is_quote)
    is_odd, at_start = (stops - starts) % 2 == 1, starts_cell[starts]
    toggles = np.cumsum(is_odd & at_start)
    toggles -= np.maximum.accumulate(toggles * (is_odd & ~at_start))
    is_literal = ~at_start & np.append(True, toggles[:-1] % 2 == 0)
    return _within(starts[is_literal], stops[is_literal], len(is_quote))


def _quoted_bytes(
    is_quote: np.ndarray, starts_cell: np.ndarray, is_separator: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return flags for the bytes within quotes, and the places of closing quotes before text."""
    is_quoted = _odd_so_far(is_quote)
    if ((is_quote & is_quoted)[1:] > (starts_cell[1:] | is_quote[:-1])).any():
        is_quote = is_quote > _literal_quotes(is_quote, starts_cell)
        is_quoted = _odd_so_far(is_quote)
    return is_quoted, np.flatnonzero((is_quote > is_quoted)[:-1] > (is_separator | is_quote)[1:])


def _mark(text: bytes, delimiter: str, *, is_last: bool) -> _Marks:
    """Mark the parts that the text's bytes play.

    Each step is skipped if the text lacks its character, which is quick to find out.
    """
    codes = np.frombuffer(text, np.uint8)
    ends_cell = is_delimiter = codes == ord(delimiter)
    ends_row = ends_line = is_break = codes == _LINE_FEED
    faults = np.flatnonzero(codes == 0 if 0 in text else [])
    if _RETURN in text:
        is_break = ends_line | (codes == _RETURN)
        ends_line[:-1] |= is_break[:-1] & ~ends_line[1:]
    if _SPACE in text or _QUOTE in text:
        is_separator = is_delimiter | is_break
        starts_cell, is_initial_space = np.append(True, is_separator[:-1]), np.zeros_like(is_break)
        if delimiter == " ":  # Only the first of several spaces separates.
            is_delimiter &= ~starts_cell
        if _SPACE in text:
            is_initial_space = _initial_spaces((codes == _SPACE) > is_delimiter, starts_cell)
        if _QUOTE in text:
            starts_cell[1:] |= is_initial_space[:-1]
            is_quoted, strays = _quoted_bytes(codes == _QUOTE, starts_cell, is_separator)
            if is_last and is_quoted[-1]:  # The last row has a quote that is never closed.
                is_quoted[-1], strays = False, np.append(strays, len(text) - 1)
            ends_cell, ends_row = is_delimiter > is_quoted, ends_line > is_quoted
            is_initial_space, faults = is_initial_space > is_quoted, np.append(faults, strays)
        if is_initial_space.any():
            codes = codes * ~is_initial_space
    return _Marks(codes, is_delimiter, ends_line, ends_cell, ends_row, faults)


def _doubtful_rows(
    marks: _Marks, starts: np.ndarray, ends: np.ndarray, lengths: np.ndarray
) -> list[int]:
    """Return the rows that have a fault, that are very long, or that consist of several lines with
    as many delimiters as the row has."""
    is_doubtful, size = ends - starts > csv.field_size_limit(), ends[-1] + 1
    is_doubtful[np.searchsorted(ends, marks.faults[marks.faults < size])] = True
    if np.count_nonzero(marks.ends_line[:size]) > len(ends):
        line_ends = np.flatnonzero(marks.ends_line[:size])
        line_starts = np.append(0, line_ends[:-1] + 1)
        first_lines = np.flatnonzero(np.append(True, marks.ends_row[line_ends[:-1]]))
        lines = np.diff(first_lines, append=len(line_ends))
        is_unlike = _counts(marks.is_delimiter[:size], line_starts) != lengths.repeat(lines) - 1
        # A line may also be empty, but for a closing quote and a carriage return.
        is_unlike &= line_ends - line_starts > 2
        is_doubtful |= (lines > 1) & (_counts(is_unlike, first_lines) == 0)
    return np.flatnonzero(is_doubtful).tolist()


def _hold_values(cells: np.ndarray, sizes: np.ndarray, delimiter: str) -> np.ndarray:
    """Flag the pieces of `cells`, which each start with a delimiter, that are not all blank."""
    pieces = from_bytes(cells, np.append(0, np.cumsum(sizes)))
    blank, has_more = f"[{_text.INVISIBLE}]*", sizes > 1
    pattern = rf'^(\x{{{ord(delimiter):x}}} *("{blank}"|{blank}))*$'
    has_more[has_more] = ~_text.matches(pieces.filter(has_more), pattern)
    return has_more


def _whole_rows(
    text: bytes, delimiter: str, width: int, first_number: int, *, is_last: bool
) -> tuple[Block, int, int] | None:
    """Return the whole rows at the start of `text`, their count and their size; or else None."""
    marks = _mark(text, delimiter, is_last=is_last)
    if not len(ends := np.flatnonzero(marks.ends_row)):
        return None
    starts, stops, size = np.append(0, ends[:-1] + 1), ends, ends[-1] + 1
    lengths, overfull = _counts(marks.ends_cell[:size], starts) + 1, np.zeros(len(ends), bool)
    doubtful = {
        first_number + row: text[starts[row] : ends[row] + 1].decode()
        for row in _doubtful_rows(marks, starts, ends, lengths)
    }

    # Bytes that are to go become NUL, which no row may hold.
    original, codes = np.frombuffer(text, np.uint8, size), marks.codes[:size].copy()
    if _RETURN in text:
        # A lone carriage return must not come to stand before a line feed.
        codes[ends] = _LINE_FEED
        stops = ends - ((original[ends - 1] == _RETURN) & (ends > starts))
    if (is_long := lengths > width).any():
        first_delimiters = np.cumsum(lengths - 1) - (lengths - 1)
        cuts = np.flatnonzero(marks.ends_cell)[first_delimiters[is_long] + width - 1]
        is_surplus = _within(cuts, stops[is_long], size)
        overfull[is_long] = _hold_values(original[is_surplus], stops[is_long] - cuts, delimiter)
        codes *= ~is_surplus
    numbers = np.arange(first_number, first_number + len(ends))
    if (is_empty := stops == starts).any():
        codes[stops[is_empty]] = codes[ends[is_empty]] = 0
        rows = np.flatnonzero(~is_empty)
        numbers, lengths, overfull, stops = (a[rows] for a in (numbers, lengths, overfull, stops))
    if (is_short := lengths < width).any():
        codes = np.insert(codes, stops[is_short].repeat(width - lengths[is_short]), ord(delimiter))
    kept = codes.data if codes.min() else codes.tobytes().translate(None, b"\0")
    return Block(kept, numbers, lengths, overfull, doubtful), len(ends), size


def rectangular_blocks(text: bytes, delimiter: str, width: int) -> Iterator[Block]:
    """Yield the rows of `text` with `width` cells each."""
    limit = usual_limit = max(_BLOCK_BYTES, _BYTES_PER_COLUMN * width)
    start, number = 0, 1
    while part := text[start : start + limit]:
        if (is_last := start + limit >= len(text)) and part[-1] != _LINE_FEED:
            part += b"\n"
        if (rows := _whole_rows(part, delimiter, width, number, is_last=is_last)) is None:
            limit *= 2
            continue
        block, count, size = rows
        yield block
        start, number, limit = start + size, number + count, usual_limit


def count_lines(data: bytes) -> int:
    """Return the number of line breaks in a text whose lines all end in the same way."""
    parts = np.split(np.frombuffer(data, np.uint8), range(_BLOCK_BYTES, len(data), _BLOCK_BYTES))
    breaks = (end for end in (_LINE_FEED, _RETURN) if end in data)
    return max((sum(int(np.count_nonzero(p == end)) for p in parts) for end in breaks), default=0)
