"""The real numeric arrays of a MATLAB level 5 file. SciPy's reader is not used, as a wrong type
code crashes it and it unpacks without a limit."""

import struct
import zlib
from collections.abc import Iterator

import numpy as np

_HEADER, _MATRIX, _COMPRESSED = 128, 14, 15
_ORDERS = {b"IM": "<", b"MI": ">"}
_DTYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8"}
_DTYPES |= {12: "i8", 13: "u8"}
_NUMERIC_CLASSES, _COMPLEX = range(6, 16), 0x800


def _elements(data: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    """Each is a type, a length and that many bytes, padded to a multiple of 8 unless compressed.
    With at most 4 bytes, the type and the length may share one word."""
    while data:
        kind, size = struct.unpack_from(f"{order}II", data)
        start, end = 8, 8 + size + (0 if kind == _COMPRESSED else -size % 8)
        if kind >> 16:
            kind, size, start, end = kind & 0xFFFF, kind >> 16, 4, 8
        if start + size > min(end, len(data)):
            raise ValueError("an element is cut short")
        yield kind, data[start : start + size]
        data = data[end:]


def _variables(data: memoryview, order: str, most_bytes: int) -> Iterator[memoryview]:
    for kind, body in _elements(data, order):
        if kind == _COMPRESSED:
            stream = zlib.decompressobj()
            unpacked = stream.decompress(body, most_bytes + 1)
            most_bytes -= len(unpacked)
            if most_bytes < 0 or not stream.eof:
                raise ValueError("a compressed variable is cut short or too large")
            kind, body = next(_elements(memoryview(unpacked), order), (0, body))
        if kind != _MATRIX:
            raise ValueError(f"an element of type {kind} is not a variable")
        yield body


def read_arrays(data: bytes, most_bytes: int) -> dict[str, np.ndarray]:
    """By name, in the types that they are stored in. Raises ValueError on a damaged file."""
    if not (order := _ORDERS.get(data[_HEADER - 2 : _HEADER])):
        raise ValueError("it has no level 5 header")
    arrays = {}
    try:
        for variable in _variables(memoryview(data)[_HEADER:], order, most_bytes):
            parts = _elements(variable, order)
            (flags,) = struct.unpack_from(f"{order}I", next(parts)[1])
            if flags & 0xFF not in _NUMERIC_CLASSES or flags & _COMPLEX:
                continue
            (_, lengths), (_, name), (kind, values) = next(parts), next(parts), next(parts)
            flat = np.frombuffer(values, order + _DTYPES[kind])
            shape = np.frombuffer(lengths, f"{order}u4")
            arrays[str(name, "latin-1")] = flat.reshape(shape, order="F")
    except (KeyError, StopIteration, struct.error, zlib.error) as error:
        raise ValueError(f"a variable is damaged: {error!r}") from error
    return arrays
