"""How much memory a Parquet file's values take. Its metadata counts a repeated value once."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

_BATCH_ROWS, _DELTA_BATCH_ROWS = 16_384, 1024


def _text_bytes(values: pa.Array) -> int:
    kind = values.type
    if isinstance(kind, pa.BaseExtensionType):
        return _text_bytes(values.storage)
    if pa.types.is_dictionary(kind):
        if values.dictionary.type not in (
            pa.string(),
            pa.binary(),
            pa.large_string(),
            pa.large_binary(),
        ):
            return 0
        return pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0
    if pa.types.is_struct(kind):
        return sum(map(_text_bytes, values.flatten()))
    if pa.types.is_nested(kind):
        return _text_bytes(values.values)
    return 0 if pa.types.is_primitive(kind) else values.nbytes


def expanded_bytes(data: bytes) -> Iterator[int]:
    """Yield lower bounds on the unpacked size, the cheapest first, so that the caller can stop
    early.
    """
    from pyarrow import parquet

    file = parquet.ParquetFile(pa.BufferReader(data))
    groups = [*map(file.metadata.row_group, range(file.num_row_groups))]
    yield sum(group.total_byte_size for group in groups)

    total, texts, deltas = 0, set[str](), set[str]()
    for i, column in enumerate(file.schema):
        for chunk in (group.column(i) for group in groups):
            total += chunk.num_values * max(column.length, 8)
            if column.physical_type == "BYTE_ARRAY":
                delta = any(encoding.startswith("DELTA") for encoding in chunk.encodings)
                (deltas if delta else texts).add(column.path)
    yield total

    if texts or deltas:
        # Read as dictionaries, repeated text is measured without being repeated.
        file = parquet.ParquetFile(pa.BufferReader(data), read_dictionary=[*texts - deltas])
        rows = _DELTA_BATCH_ROWS if deltas else _BATCH_ROWS
        for group in range(len(groups)):
            for batch in file.iter_batches(rows, row_groups=[group]):
                total += sum(map(_text_bytes, batch.columns))
                yield total
