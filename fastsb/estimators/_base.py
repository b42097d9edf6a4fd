"""What the two estimators share: their parameters, their input and the course of a fit."""

import numbers
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from fastsb import _checks, _pickles
from fastsb._container import Header, Tensors
from fastsb._warnings import warn
from fastsb.estimators import _data_warnings
from fastsb.estimators._predictor import Predictor
from fastsb.estimators._search import CrossFitter, FitOptions
from fastsb.estimators._storage import restore_predictor, store_predictor
from fastsb.estimators._torch_settings import on_cpu
from fastsb.estimators._validation import as_frame, check_weights
from fastsb.io import Storable
from fastsb.nn import MIN_KEEP_RATE, summary
from fastsb.tabular import Column, Features, Table, first_true, infer_columns, read_column

_FEW_ROWS = 20


class SBEstimator(BaseEstimator, Storable):
    columns_: tuple[Column, ...]
    target_: Column
    held_out_: dict[str, float]
    _predictor: Predictor
    _rows: float  # the number of equally weighted rows that the calibration is worth
    _stored_type: ClassVar[str]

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

    def _train(self, fitter: CrossFitter) -> tuple[Predictor, dict[str, float]]:
        raise NotImplementedError

    def _seed(self) -> int:
        state = self.random_state
        if state is None or isinstance(state, np.random.Generator):
            return int(np.random.default_rng(state).integers(2**31))
        return int(check_random_state(state).randint(2**31 - 1))

    def _options(self) -> FitOptions:
        verbose = bool(self.verbose) if isinstance(self.verbose, numbers.Integral) else self.verbose
        return FitOptions(
            width=None if self.width is None else _checks.integer("width", self.width, 1, 4096),
            max_depth=_checks.integer("max_depth", self.max_depth, 1, 1000),
            steps=None if self.steps is None else _checks.integer("steps", self.steps),
            verbose=_checks.boolean("verbose", verbose),
            seed=self._seed(),
        )

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learns from an array or a DataFrame of numbers, categories, dates and blanks.

        X may also be the `Features` that `fastsb.tabular.split_target` takes from a table file.
        A row with a whole weight k counts exactly as k copies of it. A fit that fails leaves the
        estimator as it was.
        """
        if y is None:
            raise ValueError("fit requires y to be passed, but the target y is None")
        table = X if isinstance(X, Features) else Table(as_frame(X))
        one_column = isinstance(y, pd.DataFrame) and y.shape[1] == 1
        name = y.columns[0] if one_column else getattr(y, "name", None)
        y = column_or_1d(y.to_numpy() if isinstance(y, pd.Series) else y, warn=True)
        check_consistent_length(table.frame, y)
        named = table is X or self._has_feature_names(table.frame)
        weights = check_weights(sample_weight, len(y))
        table, y, weights = table.filter(weights > 0), y[weights > 0], weights[weights > 0]
        if not isinstance(table, Features):
            columns = infer_columns(table, dict.fromkeys(range(len(table.names))), y, weights)
            target = Column(name if isinstance(name, str) else "", "ignored")
            table = Features(table, columns, target)
        self._fit(table, y, weights)
        if not named:
            del self.feature_names_in_
        return self

    def _has_feature_names(self, frame: pd.DataFrame) -> bool:
        """By scikit-learn's rules, which also refuse names of mixed types."""
        validate_data(unfitted := type(self)(), frame, skip_check_array=True)
        return hasattr(unfitted, "feature_names_in_")

    def _fit(self, table: Features, y: np.ndarray, weights: np.ndarray) -> None:
        """All the weights are positive."""
        if (row := first_true(pd.isna(y))) >= 0:
            raise ValueError(
                f"y must have no NaN or blank, got one in row {table.frame.index[row]}; "
                "drop the rows without a target"
            )
        if len(y) < 2:
            raise ValueError("fit needs at least 2 rows, got 1 sample")
        options, (y, fitted) = self._options(), self._encode_target(y)
        columns = [*table.columns.values()]
        used = {i: column for i, column in table.columns.items() if column.used}
        x = np.empty((len(y), len(used)))
        for k, (i, column) in enumerate(used.items()):
            x[:, k] = read_column(table, i, column)
        if used:
            _data_warnings.warn_of_ignored(columns)
        if "classes_" not in fitted:
            _data_warnings.warn_of_wild_targets(table, table.target.name, y)
        with on_cpu(self.n_jobs):
            outputs = len(fitted.get("classes_", [0]))
            fitter = CrossFitter(
                x, y, weights=weights, columns=[*used.values()], outputs=outputs, options=options
            )
            del x
            predictor, scores = self._train(fitter)
        self.__dict__.update(fitted, target_=table.target, _rows=fitter.out_of_fold.effective_rows)
        self._adopt(predictor, columns, scores)
        self._warn(bool(used))

    def _adopt(
        self, predictor: Predictor, columns: Sequence[Column], scores: dict[str, float]
    ) -> None:
        with on_cpu(n_jobs=1):  # torch's threads would meet at each of many small operations
            stacks = [summary(ensemble).stacks[0] for ensemble in predictor.ensembles]
        self.keep_rates_ = predictor.weights @ np.array([s.keep_rates for s in stacks])
        self.depth_posterior_ = predictor.weights @ np.array([s.depth_posterior for s in stacks])
        self.depth_ = int((self.keep_rates_ >= MIN_KEEP_RATE).sum())
        self._predictor, self.columns_, self.held_out_ = predictor.eval(), tuple(columns), scores
        self.n_features_in_ = len(columns)
        self.feature_names_in_ = np.array([column.name for column in columns], object)

    def _warn(self, has_inputs: bool) -> None:
        if self.depth_ >= self.max_depth:
            warn(f"the depth has reached max_depth={self.max_depth}; a larger one may fit better")
        if round(self._rows) < _FEW_ROWS:
            warn(
                f"only {self._rows:.0f} distinct rows, allowing for their weights, are too few to "
                f"calibrate on; the uncertainty is a rough guess below {_FEW_ROWS}"
            )
        if not has_inputs:
            cause = "every column is constant, empty or an identifier"
            warn(f"{cause}, so all rows get the same prediction")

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
        table = Table(as_frame(X))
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
        with on_cpu(self.n_jobs):
            return self._predictor.run(values, len(table))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the predictor as a model file does, and so names no private class."""
        state = dict(super().__getstate__())
        if "_predictor" in state:
            state["_predictor"] = store_predictor(self._predictor)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _pickles.migrate_estimator(state)
        if "_predictor" in state:
            used = sum(column.used for column in state["columns_"])
            state["_predictor"] = restore_predictor(*state["_predictor"], columns=used)
        super().__setstate__(state)

    def _to_stored(self) -> tuple[Header, Tensors]:
        check_is_fitted(self)
        parameters = {name: getattr(self, name) for name in SBEstimator().get_params()}
        if not isinstance(self.random_state, numbers.Integral):
            parameters["random_state"] = None
        fields, tensors = store_predictor(self._predictor)
        fields.update(
            type=self._stored_type,
            parameters=parameters,
            columns=[asdict(column) for column in self.columns_],
            named=hasattr(self, "feature_names_in_"),
            target=asdict(self.target_),
            rows=self._rows,
            held_out=self.held_out_,
        )
        return fields, tensors

    @classmethod
    def _from_stored(cls, fields: Header, tensors: Tensors) -> Self:
        estimator = cls(**fields["parameters"])
        *columns, estimator.target_ = (
            Column(**{**c, "levels": tuple(c["levels"]), "rare": tuple(c.get("rare", ()))})
            for c in (*fields["columns"], fields["target"])
        )
        estimator._rows, used = fields["rows"], sum(column.used for column in columns)
        predictor = restore_predictor(fields, tensors, columns=used)
        estimator._adopt(predictor, columns, fields["held_out"])
        if not fields["named"]:
            del estimator.feature_names_in_
        return estimator

    def _to_onnx(self) -> bytes:
        from fastsb.estimators._onnx import export_estimator  # it needs the onnx extra

        check_is_fitted(self)
        return export_estimator(self)
