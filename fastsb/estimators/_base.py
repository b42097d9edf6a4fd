"""What the two estimators share: their parameters, their input and the course of a fit."""

import numbers
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from fastsb import _checks
from fastsb._tables._columns import Column, infer_columns, read_column
from fastsb._tables._table import Table
from fastsb._tables._text import first
from fastsb._warnings import warn
from fastsb.estimators import _data_warnings
from fastsb.estimators._isolation import isolated
from fastsb.estimators._predictors import Predictor
from fastsb.estimators._search import Trainer
from fastsb.nn._sticks import KEPT_FROM
from fastsb.nn._summary import summary

_FEW_ROWS = 20


def _frame(x: Any) -> pd.DataFrame:
    if sparse.issparse(x):
        raise TypeError("X must be dense, got a sparse matrix; call .toarray() on it")
    if hasattr(x, "to_pandas"):  # Polars and Arrow
        x = x.to_pandas()
    if isinstance(x, pd.DataFrame):
        if not x.size:
            raise ValueError(f"X must have at least one row and one column, got shape {x.shape}")
        return x
    if isinstance(x, np.ma.MaskedArray):
        x = np.ma.filled(x.astype(np.float64 if x.dtype.kind in "biuf" else object), np.nan)
    elif isinstance(x, list | tuple) and np.asarray(x).dtype.kind == "U":
        x = np.array(x, object)  # NumPy would turn the numbers among the text into text
    return pd.DataFrame(check_array(x, dtype=None, ensure_all_finite=False), copy=False)


def check_weights(weights: Any, rows: int) -> np.ndarray:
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


class SBEstimator(BaseEstimator):
    columns_: tuple[Column, ...]
    held_out_: dict[str, float]
    _predictor: Predictor
    _rows: float  # the number of equally weighted rows that the calibration is worth
    _target: Column  # its name is empty if y had none

    def __init__(
        self,
        *,
        max_depth: int = 16,
        width: int | None = None,
        steps: int | None = None,
        n_jobs: int | None = None,
        verbose: bool = False,
        random_state: Any = None,
    ) -> None:
        self.max_depth, self.width, self.steps = max_depth, width, steps
        self.n_jobs, self.verbose, self.random_state = n_jobs, verbose, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_predictor")

    def _encode_target(self, y: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        """y as float64, and the fitted attributes that follow from it."""
        raise NotImplementedError

    def _train(self, trainer: Trainer, outputs: int) -> tuple[Predictor, dict[str, float]]:
        raise NotImplementedError

    def _seed(self) -> int:
        state = self.random_state
        if state is None or isinstance(state, np.random.Generator):
            return int(np.random.default_rng(state).integers(2**31))
        return int(check_random_state(state).randint(2**31 - 1))

    def _sizes(self) -> tuple[int | None, int, int | None]:
        return (
            None if self.width is None else _checks.integer("width", self.width, 1, 4096),
            _checks.integer("max_depth", self.max_depth, 1, 1000),
            None if self.steps is None else _checks.integer("steps", self.steps),
        )

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learns from an array or a DataFrame of numbers, categories, dates and blanks.

        A row with a whole weight k counts exactly as k copies of it. A fit that fails leaves the
        estimator as it was.
        """
        if y is None:
            raise ValueError("fit requires y to be passed, but the target y is None")
        frame, name = _frame(X), getattr(y, "name", None)
        name = y.columns[0] if isinstance(y, pd.DataFrame) and y.shape[1] == 1 else name
        y = column_or_1d(y.to_numpy() if isinstance(y, pd.Series) else y, warn=True)
        check_consistent_length(frame, y)
        blank = type(self)()
        validate_data(blank, frame, skip_check_array=True)
        table, weights = Table(frame), check_weights(sample_weight, len(y))
        table.keep(weights > 0)
        y, weights = y[weights > 0], weights[weights > 0]
        columns = infer_columns(table, dict.fromkeys(range(len(table.names))), y, weights)
        target = Column(name if isinstance(name, str) else "", "ignored")
        self._fit(table, columns, target, y, weights)
        if not hasattr(blank, "feature_names_in_"):
            del self.feature_names_in_
        return self

    def _fit(
        self,
        table: Table,
        columns: dict[int, Column],
        target: Column,
        y: np.ndarray,
        weights: np.ndarray,
    ) -> None:
        """`columns` are by their position in `table`, and all the weights are positive."""
        if (row := first(pd.isna(y))) >= 0:
            raise ValueError(
                f"y must have no NaN or blank, got one in row {table.frame.index[row]}; "
                "drop the rows without a target"
            )
        if len(y) < 2:
            raise ValueError("fit needs at least 2 rows, got 1 sample")
        sizes, (y, fitted) = self._sizes(), self._encode_target(y)
        used = {i: column for i, column in columns.items() if column.used}
        x = np.empty((len(y), len(used)))
        for k, (i, column) in enumerate(used.items()):
            x[:, k] = read_column(table, i, column)
        outputs = len(fitted.get("classes_", [0]))
        verbose = (
            self.verbose
            if isinstance(self.verbose, numbers.Integral)
            else _checks.boolean("verbose", self.verbose)
        )
        if used:
            _data_warnings.warn_of_ignored([*columns.values()])
        if "classes_" not in fitted:
            _data_warnings.warn_of_wild_targets(table, target.name, y)
        with isolated(self.n_jobs, self._seed()):
            trainer = Trainer((x, y, weights), [*used.values()], outputs, sizes, bool(verbose))
            del x
            predictor, scores = self._train(trainer, outputs)
        self.__dict__.update(fitted, _target=target, _rows=trainer.judged.effective_rows)
        self._adopt(predictor, [*columns.values()], scores)
        self._warn(bool(used))

    def _adopt(
        self, predictor: Predictor, columns: Sequence[Column], scores: dict[str, float]
    ) -> None:
        with isolated():
            stacks = [summary(ensemble).stacks[0] for ensemble in predictor.ensembles]
        self.keep_rates_ = predictor.weights @ np.array([s.keep_rates for s in stacks])
        self.depth_posterior_ = predictor.weights @ np.array([s.depth_posterior for s in stacks])
        self.depth_ = int((self.keep_rates_ >= KEPT_FROM).sum())
        self._predictor, self.columns_, self.held_out_ = predictor.eval(), tuple(columns), scores
        self.n_features_in_ = len(columns)
        self.feature_names_in_ = np.array([column.name for column in columns], object)

    def _warn(self, has_inputs: bool) -> None:
        messages = {
            f"the depth has reached max_depth={self.max_depth}; a larger one may fit better": (
                self.depth_ >= self.max_depth
            ),
            f"only {self._rows:.0f} distinct rows, allowing for their weights, are too few to "
            f"calibrate on; the uncertainty is a rough guess below {_FEW_ROWS}": (
                round(self._rows) < _FEW_ROWS
            ),
            "every column is constant, empty or an identifier, so all rows get the same "
            "prediction": not has_inputs,
        }
        for message in (message for message, applies in messages.items() if applies):
            warn(message)

    def _locate(self, X: Any) -> tuple[Table, dict[int, Column]]:
        """The used columns, by their position in the table.

        A `Table` is matched by name; anything else by scikit-learn's rules, except that a DataFrame
        may leave out the columns that `fit` ignored.
        """
        check_is_fitted(self)
        used = [column for column in self.columns_ if column.used]
        if isinstance(X, Table):
            found = {X.find(column.name, "the model's column"): column for column in used}
            if len(found) < len(used):
                name = next(c.name for c in used if c not in found.values())
                raise ValueError(
                    f"the model's column {name!r} is not in the table, which has only another "
                    "that is spelt much like it; add it"
                )
            return X, found
        table = Table(_frame(X))
        names = {*table.frame.columns}
        present = [c for c in self.columns_ if c.used or c.name in names]
        named = hasattr(self, "feature_names_in_")
        if not (named and [c.name for c in present] == [*table.frame.columns]):
            validate_data(self, table.frame, reset=False, skip_check_array=True)
            present = [*self.columns_]
        return table, {i: column for i, column in enumerate(present) if column.used}

    def _read(self, X: Any) -> list[np.ndarray]:
        table, columns = self._locate(X)
        return [read_column(table, i, column) for i, column in columns.items()]

    def _run(self, X: Any) -> list[np.ndarray]:
        table, columns = self._locate(X)
        values = [read_column(table, i, column) for i, column in columns.items()]
        _data_warnings.warn_of_unfamiliar(table, columns, values, self._predictor.encoder)
        with isolated(self.n_jobs):
            return self._predictor.run(values, len(table))
