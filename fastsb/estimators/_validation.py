"""What users pass to an estimator as X, as y and as weights, checked."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

import narwhals as nw
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils import check_array, check_consistent_length, column_or_1d

from fastsb.estimators._argument_types import Record, TableLike, TargetLike
from fastsb.tabular import Labelled, Table, match_columns, read_target

if TYPE_CHECKING:
    from fastsb.estimators._base import SBEstimator


def are_records(x: object) -> bool:
    """Return whether x is a dict by the columns' names, or a list of those."""
    first = x[0] if isinstance(x, list | tuple) and x else x
    return isinstance(first, Mapping) and not sparse.issparse(first)


def as_frame(x: TableLike) -> pd.DataFrame:
    if are_records(x):
        is_one_row = isinstance(x, Mapping) and not any(map(pd.api.types.is_list_like, x.values()))
        x = pd.DataFrame(cast(Sequence[Record], [x] if is_one_row else x))
    if sparse.issparse(x):
        raise TypeError("X must be dense, got a sparse matrix; call .toarray() on it")
    # A pandas frame is used directly, since narwhals would refuse repeated names.
    if not isinstance(x, pd.DataFrame):
        x = nw.from_native(x, eager_only=True, pass_through=True, allow_series=True)
        x = x.to_pandas() if isinstance(x, nw.DataFrame | nw.Series) else x
    if isinstance(x, pd.DataFrame):
        if not x.size:
            raise ValueError(f"X must have at least one row and one column, got shape {x.shape}")
        return x
    if isinstance(x, np.ma.MaskedArray):
        x = np.ma.filled(x.astype(np.float64 if x.dtype.kind in "biuf" else object), np.nan)
    elif isinstance(x, list | tuple) and np.asarray(x).dtype.kind == "U":
        x = np.array(x, object)  # NumPy would otherwise turn the numbers among the text into text.
    return pd.DataFrame(check_array(x, dtype=None, ensure_all_finite=False), copy=False)


def as_targets(y: TargetLike) -> list[tuple[str, np.ndarray]]:
    """Return each target's name and values. A single target may have no name."""
    if sparse.issparse(y):
        raise ValueError("y must be dense, got a sparse matrix; call .toarray() on it")
    if len(shape := y.shape if hasattr(y, "shape") else np.asarray(y).shape) == 2 and shape[1] > 1:
        frame = as_frame(y)
        names = [name if isinstance(name, str) else f"y{k}" for k, name in enumerate(frame.columns)]
        if len({*names}) < len(names):
            raise ValueError(f"the targets must have distinct names, got {names}; rename them")
        return [(name, frame.iloc[:, k].to_numpy()) for k, name in enumerate(names)]
    name = y.columns[0] if isinstance(y, pd.DataFrame) and y.size else getattr(y, "name", None)
    values = column_or_1d(y.to_numpy() if isinstance(y, pd.Series) else y, warn=True)
    return [(name if isinstance(name, str) else "", values)]


def check_weights(weights: ArrayLike | None, rows: int) -> np.ndarray:
    weights = np.asarray(1.0 if weights is None else weights, np.float64)
    weights = np.full(rows, weights) if not weights.ndim else weights
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},), got {weights.shape}")
    if (wrong := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise ValueError(
            f"sample_weight must be finite and not negative, got {weights[wrong][0]} at position "
            f"{wrong.argmax()}"
        )
    if not weights.any():
        raise ValueError("sample_weight must have a positive entry, but all the weights are zero")
    return weights


def labelled(
    estimator: "SBEstimator",
    X: TableLike,
    y: TargetLike | None,
    sample_weight: ArrayLike | str | None,
) -> Labelled:
    """Return one table that also holds the targets and the weights, under column names that X does
    not use.
    """
    table = X if isinstance(X, Table) else Table(as_frame(X))
    if not (table is X or isinstance(y, str | None) or isinstance(sample_weight, str)):
        # This matches the columns by scikit-learn's rules, as `predict` does.
        table, used = estimator._locate(X)
        frame = table.frame.iloc[:, [*used]]
        table = Table(frame.set_axis([column.name for column in used.values()], axis=1))
    names = {"y": y, "sample_weight": sample_weight}
    if isinstance(X, Table):
        others = [name for name in names.values() if isinstance(name, str)]
        is_default = y is None or (isinstance(y, str) and y == estimator.target_.name)
        targets = [estimator.target_] if is_default else []
        table = match_columns(X, estimator.columns_, targets, others=others)
    for role, values in names.items():
        if not isinstance(values, str | None):
            check_consistent_length(table.frame, values)
            table = table.extended(pd.DataFrame({role: column_or_1d(np.asarray(values))}))
            names[role] = table.names[-1]
    classes = getattr(estimator, "classes_", None)
    name, weight = (cast(str | None, column_name) for column_name in names.values())
    return read_target(table, estimator.target_, classes, name=name, weight=weight)
