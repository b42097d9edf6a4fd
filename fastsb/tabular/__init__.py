"""Users' table files: reading and writing them, and what their columns mean."""

from fastsb import _pickles
from fastsb.tabular._columns import (
    AS_ASKED,
    Column,
    distinct_texts,
    infer_columns,
    kind_of,
    read_column,
)
from fastsb.tabular._positions import match_columns
from fastsb.tabular._reading import read_table
from fastsb.tabular._table import Table, as_text, shorten
from fastsb.tabular._targets import Features, Labelled, read_target, split_target
from fastsb.tabular._text import first_true, is_blank
from fastsb.tabular._writing import check_format, write_table

__all__ = [
    "Column",
    "Features",
    "Table",
    "check_format",
    "read_table",
    "split_target",
    "write_table",
]

_pickles.use_public_paths(__name__)
