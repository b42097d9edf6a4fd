"""From a table file to an estimator's task, and from a fitted estimator to columns of results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastsb._tables._columns import Column, infer_columns, kind_of, level_codes
from fastsb._tables._table import Table, as_text, shorten
from fastsb._tables._text import first, is_blank, measured
from fastsb._warnings import warn
from fastsb.estimators._base import SBEstimator
from fastsb.estimators._classifier import SBClassifier
from fastsb.estimators._data_warnings import AS_ASKED
from fastsb.estimators._regressor import SBRegressor

_MOST_CLASS_NUMBERS = 10


@dataclass(frozen=True)
class Problem:
    """`columns` are by their position in the table, and leave out the target and the weights."""

    table: Table
    columns: dict[int, Column]
    target: Column  # a category for classification
    y: np.ndarray
    weights: np.ndarray

    def fit(self, **parameters: Any) -> SBEstimator:
        estimator = (SBClassifier if self.target.kind == "category" else SBRegressor)(**parameters)
        estimator._fit(self.table, self.columns, self.target, self.y, self.weights)
        return estimator


def _filled(texts: Any) -> np.ndarray:
    return texts.is_valid().to_numpy(zero_copy_only=False)


def _spelt_like_blanks(table: Table, i: int, rows: np.ndarray) -> str:
    words = table.texts(i, verbatim=True).filter(rows).drop_null().unique().to_pylist()
    return ", ".join(map(shorten, sorted(words)[:5]))


def _labelled_rows(table: Table, i: int, declared: bool) -> np.ndarray:
    """The rows that have a class. "NA" or "-" is one if declared, or if there is no other."""
    tidy = table.texts(i)
    if not declared and len(tidy.drop_null().unique()) != 1:
        return _filled(tidy)
    filled = _filled(table.texts(i, verbatim=True))
    if (doubtful := filled & ~_filled(tidy)).any():
        warn(
            f"{doubtful.sum():,} rows of {table.names[i]!r} have "
            f"{_spelt_like_blanks(table, i, doubtful)}, which is taken as a class; empty those "
            "cells if it means that the class is not known"
        )
    return filled


def _keep_scored_rows(
    table: Table, target: int, filled: np.ndarray, weight: int | None, may_be_labels: bool = False
) -> np.ndarray:
    """Drops the rows without a target or with no weight, and returns the weights of the rest."""
    name = table.names[target]
    if not filled.any():
        raise ValueError(f"the target {name!r} must have values, and is blank in every row")
    if not filled.all():
        words = _spelt_like_blanks(table, target, ~filled) if may_be_labels else ""
        remedy = f"; if {words} is a class, name the target in --categorical" if words else ""
        warn(
            f"{(~filled).sum():,} of {len(table):,} rows have no {name!r} and are left out, from "
            f"row {table.frame.index[first(~filled)]}{remedy}"
        )
    table.keep(filled)
    weights = np.ones(len(table)) if weight is None else table.numbers(weight)[0].astype(float)
    if weight is not None and (row := first(~(weights >= 0))) >= 0:
        raise table.complain(weight, row, "is not a weight", "give each row a number, 0 or more")
    if not weights.any():
        raise ValueError("--weight must be positive in some row, and is 0 in all of them")
    table.keep(weights > 0)
    return weights[weights > 0]


def _number_classes(values: np.ndarray) -> bool:
    """Any two values, or a few whole numbers that count up from 0 or 1, each in several rows."""
    distinct = np.unique(values)
    counting = distinct[0] in (0, 1) and (np.diff(distinct) == 1).all()
    few = len(distinct) <= min(_MOST_CLASS_NUMBERS, len(values) / 2)
    return len(distinct) == 2 or bool(counting and few)


def _labels(table: Table, i: int, kind: str, task: str | None, categorical: bool) -> np.ndarray:
    """Whole numbers become integers. Other labels that the user declared keep their spelling."""
    labels = np.array(table.texts(i, verbatim=True).to_pylist(), object)
    try:
        values = table.numbers(i)[0] if kind == "number" else None
    except ValueError:  # numbers among other labels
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


def pose(
    table: Table,
    target: str,
    task: str | None = None,
    categorical: Sequence[str] = (),
    ignore: Sequence[str] = (),
    weight: str | None = None,
) -> Problem:
    """Decides the task, and what each column is."""
    at = table.find(target, "the target")
    weighed = None if weight is None else table.find(weight, "the weight")
    kinds = {table.find(name, "the category"): "category" for name in categorical}
    ignored = {table.find(name, "the column to ignore") for name in ignore}
    if at == weighed or at in ignored:
        raise ValueError(f"the target {target!r} cannot also be the weight, or be ignored")
    kind = kind_of(table, at)
    task = task or ("classification" if at in kinds else None)
    numeric = task == "regression" or (kind == "number" and not task)
    declared = at in kinds or table.stored_as(at) == "category" or bool(task and kind != "number")
    filled = _filled(measured(table.texts(at))) if numeric else _labelled_rows(table, at, declared)
    weights = _keep_scored_rows(table, at, filled, weighed, may_be_labels=not numeric)
    column, y = _target(table, at, kind, task, at in kinds)
    inputs = [i for i in range(len(table.names)) if i not in (at, weighed)]
    inferred = infer_columns(
        table, {i: kinds.get(i) for i in inputs if i not in ignored}, y, weights
    )
    columns = {
        i: inferred.get(i) or Column(table.names[i], "ignored", note=AS_ASKED) for i in inputs
    }
    if not (used := [c.name for c in columns.values() if c.used]):
        raise ValueError(
            "the table must have a column to learn from besides the target, and every other is "
            "constant, empty, an identifier or ignored"
        )
    for name in used:  # predictions will look for it by name
        table.find(name, "the column")
    return Problem(table, columns, column, y, weights)


def truth(
    estimator: SBEstimator, table: Table, target: str | None, weight: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """The target and the weights of the rows that can be scored; the table keeps only those.

    A class is its index in `classes_`, and one more than the last if the model does not have it.
    """
    if not (name := target or estimator._target.name):
        raise ValueError("the model was fitted on a target without a name; pass --target COLUMN")
    at, classes = table.find(name, "the target"), getattr(estimator, "classes_", None)
    weighed = None if weight is None else table.find(weight, "the weight")
    if classes is None:
        weights = _keep_scored_rows(table, at, _filled(measured(table.texts(at))), weighed)
        return table.numbers(at, estimator._target.note)[0].astype(np.float64), weights
    labels = tuple(as_text(label).strip() for label in classes)
    exact = np.isin(
        table.texts(at, verbatim=True).fill_null("").to_pylist(), [*filter(None, labels)]
    )
    weights = _keep_scored_rows(table, at, _filled(table.texts(at)) | exact, weighed)
    verbatim = estimator._target.verbatim or any(map(is_blank, labels))
    codes = level_codes(table, at, labels, verbatim)
    if (row := first(codes == 0)) >= 0:
        problem = f"is none of the model's classes, in {(codes == 0).sum():,} rows"
        warn(str(table.complain(at, row, problem, "they count as errors")))
    return (codes.astype(np.int64) - 1) % (len(classes) + 1), weights


def predictions(estimator: SBEstimator, table: Table, level: float) -> dict[str, np.ndarray]:
    if isinstance(estimator, SBRegressor):
        tails, predictive = estimator._tails(level), estimator.predict_dist(table)
        lower, upper = (predictive.ppf(q) for q in tails)
        mean, std = predictive.mean(), predictive.std()
        return {"prediction": mean, "std": std, "lower": lower, "upper": upper}
    assert isinstance(estimator, SBClassifier)
    probabilities, classes = estimator.predict_proba(table), estimator.classes_
    shares = {f"probability_{as_text(c)}": p for c, p in zip(classes, probabilities.T, strict=True)}
    return {"prediction": classes[probabilities.argmax(1)], **shares}
