"""A column's distinct texts. Patterns are slow, so they are matched on these, not on each cell."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_ZERO, _ONE = b"01"


class Distinct(NamedTuple):
    """Cell k holds `values[codes[k]]`. The values, of which one may be null, are in the order of
    their first cells."""

    values: pa.Array
    codes: np.ndarray


def distinct(texts: pa.Array) -> Distinct:
    encoded = pc.dictionary_encode(texts, null_encoding="encode")
    return Distinct(encoded.dictionary.cast(pa.string()), encoded.indices.to_numpy())


def as_bytes(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes of all the texts, and the offsets (texts + 1,) between them.

    A null counts as an empty text.
    """
    texts = texts.cast(pa.large_string())
    texts = texts.fill_null("") if texts.null_count else texts
    _, offsets, data = texts.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    return np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def from_bytes(codes: np.ndarray | bytes, offsets: np.ndarray) -> pa.Array:
    """Return the texts that lie between the `offsets` in the bytes `codes`, without a copy."""
    buffers = pa.py_buffer(offsets.astype(np.int64, copy=False)), pa.py_buffer(codes)
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, *buffers)


def digit_shapes(texts: pa.Array) -> Distinct:
    """Return the distinct texts that are left when 1 stands for any digit, as in $1,111.11.

    A column of numbers has only a few. A zero stays unless it follows a digit from 1 to 9, so that
    a shape still shows leading zeros, and whether its number is 0. A null has the shape "".
    """
    codes, offsets = as_bytes(texts)
    excess = codes - np.uint8(_ONE)
    is_replaced = excess < 9
    follows_digit = np.append(False, is_replaced)
    follows_digit[offsets] = False
    is_replaced |= follows_digit[:-1] & (codes == _ZERO)
    excess *= is_replaced
    return distinct(from_bytes(np.subtract(codes, excess, out=excess), offsets))
