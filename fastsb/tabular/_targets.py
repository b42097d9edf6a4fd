"""Takes a table's target and weights apart from its features, and decides the task."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from fastsb import _checks
from fastsb._types import Untyped
from fastsb._warnings import warn
from fastsb.tabular._columns import AS_ASKED, Column, infer_columns, kind_of, level_codes
from fastsb.tabular._table import Table, as_text, shorten
from fastsb.tabular._text import first_true, is_blank, without_unknowns

_MOST_CLASS_NUMBERS = 10


class Features(Table):
    """A table with what its columns were taken to be, for an estimator's `fit`.

    Attributes:
        columns: By their position in the table, without the target and the weights.
        target: How the target was read. With several, it is the first of `targets`.
    """

    def __init__(
        self, table: Table, columns: dict[int, Column], target: Column, *others: Column
    ) -> None:
        vars(self).update(vars(table))
        self.columns, self.target, self.targets = columns, target, (target, *others)

    @property
    def task(self) -> str:
        """Return either "regression" or "classification"."""
        return "classification" if self.target.kind == "category" else "regression"


# These are the rows, their targets and their weights.
Labelled = tuple[Table, np.ndarray, np.ndarray]


def _filled(texts: pa.Array) -> np.ndarray:
    return texts.is_valid().to_numpy(zero_copy_only=False)


def _amounts_given(table: Table, i: int) -> np.ndarray:
    return _filled(without_unknowns(table.texts(i)))


def _spelt_like_blanks(table: Table, i: int, rows: np.ndarray) -> str:
    words = table.texts(i, verbatim=True).filter(rows).drop_null().unique().to_pylist()
    return ", ".join(map(shorten, sorted(words)[:5]))


def _labelled_rows(table: Table, i: int, declared: bool) -> np.ndarray:
    """Return which rows have a class. "NA" or "-" counts as one if the task was declared, or if the
    column has only one other value.
    """
    texts = table.texts(i)
    if not declared and len(texts.drop_null().unique()) != 1:
        return _filled(texts)
    filled = _filled(table.texts(i, verbatim=True))
    if (doubtful := filled & ~_filled(texts)).any():
        warn(
            f"{doubtful.sum():,} rows of {table.names[i]!r} have "
            f"{_spelt_like_blanks(table, i, doubtful)}, which is taken as a class; empty those "
            "cells if it means that the class is not known"
        )
    return filled


def _scored_rows(
    table: Table, target: int, filled: np.ndarray, weight: int | None, may_be_labels: bool = False
) -> tuple[Table, np.ndarray]:
    """Return the rows that have a target and a positive weight, and those weights."""
    name = table.names[target]
    if not filled.any():
        raise ValueError(f"the target {name!r} must have values, and is blank in every row")
    if not filled.all():
        words = _spelt_like_blanks(table, target, ~filled) if may_be_labels else ""
        remedy = f"; if {words} is a class, name the target in --categorical" if words else ""
        warn(
            f"{(~filled).sum():,} of {len(table):,} rows have no {name!r} and are left out, from "
            f"row {table.frame.index[first_true(~filled)]}{remedy}"
        )
    table = table.filter(filled)
    weights = np.ones(len(table)) if weight is None else table.numbers(weight)[0].astype(float)
    if weight is not None and (row := first_true(~(weights >= 0))) >= 0:
        raise table.cell_error(weight, row, "is not a weight", "give each row a number, 0 or more")
    if not weights.any():
        raise ValueError("--weight must be positive in some row, and is 0 in all of them")
    return table.filter(weights > 0), weights[weights > 0]


def _number_classes(values: np.ndarray) -> bool:
    """Return whether numbers look like classes: any two values, or a few integers that count up
    from 0 or 1, each in several rows.
    """
    distinct = np.unique(values)
    counting = distinct[0] in (0, 1) and (np.diff(distinct) == 1).all()
    few = len(distinct) <= min(_MOST_CLASS_NUMBERS, len(values) / 2)
    return len(distinct) == 2 or bool(counting and few)


def _labels(table: Table, i: int, kind: str, task: str | None, categorical: bool) -> np.ndarray:
    """Return the class labels.

    Whole numbers become integers, and other labels that the user declared keep their spelling.
    """
    labels = np.array(table.texts(i, verbatim=True).to_pylist(), object)
    try:
        values = table.numbers(i)[0] if kind == "number" else None
    except ValueError:  # The column mixes numbers with other labels.
        values = None
    if values is None or np.isnan(values).any():
        return labels
    merges = categorical and len({*labels}) > len(np.unique(values))
    if (values % 1 == 0).all() and not merges:
        return values.astype(np.int64)
    return labels if task else np.array([*map(as_text, values)], object)


def _target(
    table: Table, i: int, kind: str, task: str | None, categorical: bool
) -> tuple[Column, np.ndarray]:
    name, remedy = table.names[i], ", or pass --task classification"
    if kind == "date" and task != "classification":
        raise ValueError(
            f"the target must be numbers or labels, and {name!r} holds dates; turn them into a "
            f"number of days{remedy}"
        )
    if task == "regression" or (kind == "number" and not task):
        values, mark = table.numbers(i, remedy=remedy)
        if task or not _number_classes(values):
            return Column(name, "number", note=mark), values
    labels = _labels(table, i, kind, task, categorical)
    return Column(name, "category", verbatim=bool(task) and labels.dtype == object), labels


def split_target(
    table: Table,
    target: str | Sequence[str],
    *,
    task: str | None = None,
    categorical: Sequence[str] = (),
    ignore: Sequence[str] = (),
    weight: str | None = None,
) -> tuple[Features, Untyped, np.ndarray]:
    """X, y (rows,) and sample_weight (rows,) for `fit`. Rows without a target are left out.

    Args:
        table: From `read_table`.
        target: The column to predict; or several of one task, which make y a DataFrame.
        task: "regression" or "classification"; by default, as the target suggests.
        categorical: Columns whose values are labels, whatever they look like.
        ignore: Columns not to learn from.
        weight: The column that says how much each row counts.

    Examples:
        >>> _ = Path("houses.csv").write_text("area,price\\n54.5,210\\n71,305\\n90,420\\n")
        >>> table = fastsb.tabular.read_table("houses.csv")
        >>> X, y, weights = fastsb.tabular.split_target(table, "price")
        >>> X.task
        'regression'
    """
    if not isinstance(table, Table):
        raise TypeError(f"table must come from read_table, got {type(table).__name__}")
    if task is not None:
        _checks.choice("task", task, ("regression", "classification"))
    targets, categorical, ignore = (
        [names] if isinstance(names, str) else names for names in (target, categorical, ignore)
    )
    places = [*dict.fromkeys(table.find(name, "the target") for name in targets)]
    _checks.integer("the number of targets", len(places))
    weighed = None if weight is None else table.find(weight, "the weight")
    kinds = {table.find(name, "the category"): "category" for name in categorical}
    ignored = {table.find(name, "the column to ignore") for name in ignore}
    readings = []
    for at in places:
        if at == weighed or at in ignored:
            raise ValueError(
                f"the target {table.names[at]!r} cannot also be the weight, or be ignored"
            )
        kind = kind_of(table, at)
        target_task = task or ("classification" if at in kinds else None)
        numeric = target_task == "regression" or (kind == "number" and not target_task)
        declared = (
            at in kinds
            or table.stored_as(at) == "category"
            or bool(target_task and kind != "number")
        )
        filled = _amounts_given(table, at) if numeric else _labelled_rows(table, at, declared)
        table, weights = _scored_rows(table, at, filled, weighed, may_be_labels=not numeric)
        readings.append((at, kind, target_task, at in kinds))
    target_columns, values = zip(*(_target(table, *reading) for reading in readings), strict=True)
    if len({column.kind for column in target_columns}) > 1:
        listing = ", ".join(f"{column.name!r} ({column.kind})" for column in target_columns)
        raise ValueError(
            f"the targets must be of one task, got {listing}; pass --task, or fit each alone"
        )
    y, inputs = values[0], [i for i in range(len(table.names)) if i not in (*places, weighed)]
    wanted = {i: kinds.get(i) for i in inputs if i not in ignored}
    inferred = infer_columns(table, wanted, y, weights)
    columns = {
        i: inferred.get(i) or Column(table.names[i], "ignored", note=AS_ASKED) for i in inputs
    }
    if not (used := [c.name for c in columns.values() if c.used]):
        raise ValueError(
            "the table must have a column to learn from besides the target, and every other is "
            "constant, empty, an identifier or ignored"
        )
    for name in used:  # Predictions will look for each column by its name.
        table.find(name, "the column")
    several = {
        column.name: target_values
        for column, target_values in zip(target_columns, values, strict=True)
    }

    def placed(i: int, column: Column) -> Column:
        return replace(column, position=i, table_width=len(table.names))

    return (
        Features(
            table,
            {i: placed(i, c) for i, c in columns.items()},
            *map(placed, places, target_columns),
        ),
        y if len(target_columns) == 1 else pd.DataFrame(several),
        weights,
    )


def read_target(
    table: Table,
    target: Column,
    classes: np.ndarray | None,
    *,
    name: str | None,
    weight: str | None,
) -> Labelled:
    """Return the rows that can be scored for a fitted model, whose target was read as `target`.

    A class is its index in `classes`, and one more than the last if the model does not have it.
    """
    if not (name := name or target.name):
        raise ValueError("the model was fitted on a target without a name; pass --target COLUMN")
    at = table.find(name, "the target")
    weighed = None if weight is None else table.find(weight, "the weight")
    if classes is None:
        table, weights = _scored_rows(table, at, _amounts_given(table, at), weighed)
        return table, table.numbers(at, target.note)[0].astype(np.float64), weights
    labels = tuple(as_text(label).strip() for label in classes)
    cells = table.texts(at, verbatim=True).fill_null("").to_pylist()
    exact = np.isin(cells, [*filter(None, labels)])
    table, weights = _scored_rows(table, at, _filled(table.texts(at)) | exact, weighed)
    verbatim = target.verbatim or any(map(is_blank, labels))
    codes = level_codes(table, at, labels, verbatim)
    if (row := first_true(codes == 0)) >= 0:
        problem = f"is none of the model's classes, in {(codes == 0).sum():,} rows"
        warn(str(table.cell_error(at, row, problem, "they count as errors")))
    return table, (codes.astype(np.int64) - 1) % (len(classes) + 1), weights
