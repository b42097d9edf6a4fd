"""What the two estimators share: their parameters, their input and the course of a fit."""

import copy
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data

from fastsb import _checks
from fastsb._container import Header, Tensors
from fastsb._warnings import warn
from fastsb.estimators import _data_warnings, _old_data
from fastsb.estimators._cross_fitting import CrossFitter, FitOptions
from fastsb.estimators._dependence import read_groups, read_order
from fastsb.estimators._fitting import checked_options, fit_rows
from fastsb.estimators._folds import FEW_ROWS, Rows, effective_rows
from fastsb.estimators._predictor import Predictor
from fastsb.estimators._storage import restore_predictor, store_predictor
from fastsb.estimators._stored_estimator import restore_estimator, store_estimator
from fastsb.estimators._target_range import TargetRange
from fastsb.estimators._torch_settings import on_cpu
from fastsb.estimators._validation import as_frame, as_targets, check_weights, labelled
from fastsb.io import Storable
from fastsb.kernels import threads_for_kernels
from fastsb.nn import MIN_KEEP_RATE, summary
from fastsb.tabular import (
    Column,
    Features,
    Table,
    first_true,
    infer_columns,
    match_columns,
    read_column,
)


class Target(NamedTuple):
    """`y` is float64. Rows of weight zero are left out."""

    y: np.ndarray
    weights: np.ndarray
    classes: np.ndarray | None = None
    target_range: TargetRange | None = None


def _as_matrix(table: Table, columns: dict[int, Column]) -> np.ndarray:
    x = np.empty((len(table), len(columns)))
    for k, (i, column) in enumerate(columns.items()):
        x[:, k] = read_column(table, i, column)
    return x


def _is_learned(attribute: str) -> bool:
    return attribute.endswith("_") or attribute in ("_predictor", "_rows")


class SBEstimator(BaseEstimator, Storable):
    columns_: tuple[Column, ...]
    target_: Column
    held_out_: dict[str, float]
    estimators_: list[Any]
    feature_importances_: np.ndarray
    classes_: Any
    max_depth: int
    n_jobs: int | None
    random_state: Any
    _predictor: Predictor
    _rows: float  # the number of equally weighted rows that the calibration is worth
    _stored_type: ClassVar[str]
    _calibrate: ClassVar[Any]
    # Under metadata routing, the groups that a splitter gets reach the estimator too.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True, "order": True}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.target_tags.multi_output = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_predictor") or hasattr(self, "estimators_")

    def _encode_target(self, table: Features, y: np.ndarray, weights: np.ndarray) -> Target:
        raise NotImplementedError

    def _weighted(self, classes: Any, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weights

    def _train(self, fitter: CrossFitter, target: Target) -> tuple[Predictor, dict[str, float]]:
        """The predictor and its held-out scores."""
        raise NotImplementedError

    def _unfitted(self) -> Self:
        """Return a copy without the fit. It also has the parameters that a subclass has fixed."""
        unfitted = object.__new__(type(self))
        unfitted.__dict__.update(
            {n: value for n, value in vars(self).items() if not _is_learned(n)}
        )
        return unfitted

    def _take_fit(self, other: "SBEstimator") -> None:
        """In place of any earlier one, which may have had other attributes."""
        for name in [n for n in vars(self) if _is_learned(n)]:
            delattr(self, name)
        self.__dict__.update(vars(other))

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, order: Any = None
    ) -> Self:
        """Learns from an array or a DataFrame of numbers, categories, dates and blanks.

        A fit that fails leaves the estimator as it was.

        Args:
            X: (rows, columns), or the `Features` from `fastsb.tabular.split_target`.
            y: (rows,), or (rows, targets).
            sample_weight: A row with a whole weight k counts exactly as k copies of it.
            groups: The subject of each row, or the name of that column of X. Subjects are held out
                whole, so the scores and the intervals are those of new subjects.
            order: Likewise, each row's time, as a number or a date. The scores and the calibration
                then come from the last quarter of the rows, which takes a second fit.
        """
        if y is None:
            raise ValueError("fit requires y to be passed, but the target y is None")
        options, targets = checked_options(self), as_targets(y)
        table = X if isinstance(X, Features) else Table(as_frame(X))
        check_consistent_length(table.frame, targets[0][1])
        named = table is X or self._has_feature_names(table.frame)
        kept = (weights := check_weights(sample_weight, len(table))) > 0
        groups, order = read_groups(groups, table, kept), read_order(order, table, kept)
        table, y, weights = table.filter(kept), targets[0][1][kept], weights[kept]
        if not isinstance(table, Features):
            columns = infer_columns(table, dict.fromkeys(range(len(table.names))), y, weights)
            table = Features(table, columns, *(Column(name, "ignored") for name, _ in targets))
        if len(targets) != len(table.targets):
            raise ValueError(
                f"y must have the {len(table.targets)} targets of split_target, got {len(targets)}"
            )
        used = {i: column for i, column in table.columns.items() if column.used}
        rows, each = Rows(_as_matrix(table, used), y, weights, groups, order), []
        if used:
            _data_warnings.warn_of_ignored([*table.columns.values()])
        if groups is None:
            _data_warnings.warn_of_repeating_ids(table, rows.x, [*used.values()])
        for k, (column, (_, y)) in enumerate(zip(table.targets, targets, strict=True)):
            each.append(own := self._unfitted())
            share = options.with_share_of_time(1 / (len(targets) - k))
            own._fit(Features(table, table.columns, column), rows._replace(y=y[kept]), share)
            if not named:
                del own.feature_names_in_
        self._take_fit(each[0] if len(each) == 1 else self._holding(each))
        return self

    def _holding(self, estimators: list[Any]) -> Self:
        """An estimator of several targets."""
        own, first = self._unfitted(), vars(estimators[0])
        shared = "columns_", "n_features_in_", "feature_names_in_"
        own.__dict__.update(
            {name: first[name] for name in shared if name in first}, estimators_=estimators
        )
        own.feature_importances_ = np.mean([e.feature_importances_ for e in estimators], 0)
        if "classes_" in first:
            own.classes_ = [estimator.classes_ for estimator in estimators]
        return own

    def _has_feature_names(self, frame: pd.DataFrame) -> bool:
        """By scikit-learn's rules, which also refuse names of mixed types."""
        validate_data(unfitted := self._unfitted(), frame, skip_check_array=True)
        return hasattr(unfitted, "feature_names_in_")

    def _fit(self, table: Features, rows: Rows, options: FitOptions) -> None:
        if (row := first_true(pd.isna(rows.y))) >= 0:
            raise ValueError(
                f"y must have no NaN or blank, got one in row {table.frame.index[row]}; "
                "drop the rows without a target"
            )
        if len(rows.y) < 2:
            raise ValueError("fit needs at least 2 rows, got 1 sample")
        target, columns = (
            self._encode_target(table, rows.y, rows.weights),
            [*table.columns.values()],
        )
        rows = rows._replace(y=target.y, weights=target.weights)
        with on_cpu(self.n_jobs), threads_for_kernels():
            predictor, scores, self._rows = fit_rows(
                rows if target.weights.all() else rows.take(target.weights > 0),
                used := [column for column in columns if column.used],
                options,
                outputs=1 if target.classes is None else len(target.classes),
                train=lambda fitter: self._train(fitter, target),
                calibrate=self._calibrate,
            )
        if target.classes is not None:
            self.classes_ = target.classes
        self.target_ = table.target
        self._adopt(predictor, columns, scores)
        self._warn(bool(used), grouped=rows.groups is not None)

    def calibrate(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Refits the uncertainty, and `held_out_`, to rows that `fit` has not seen: the latest
        month, say, or another hospital. It scales the intervals, or the temperature and the sets.

        Args:
            X, y, sample_weight: As in `fit`, with at least 20 rows.

        Examples:
            >>> X, y = fastsb.datasets.periodic(300)
            >>> model = fastsb.SBRegressor(steps=50).fit(X[:200], y[:200])
            >>> model = model.calibrate(X[200:], y[200:])
        """
        check_is_fitted(self)
        if hasattr(self, "estimators_"):
            if len(targets := as_targets(y)) != len(self.estimators_):
                raise ValueError(f"y must have {len(self.estimators_)} targets, got {len(targets)}")
            each = zip(copy.deepcopy(self.estimators_), targets, strict=True)
            self.estimators_ = [own.calibrate(X, y, sample_weight) for own, (_, y) in each]
            return self
        table, y, weights = labelled(self, X, y, sample_weight)
        classes = getattr(self, "classes_", None)
        if classes is not None and (y == len(classes)).any():
            raise ValueError(f"y must have only the classes of fit, {classes}; drop the other rows")
        weights = self._weighted(classes, y, weights)
        if round(count := effective_rows(weights)) < FEW_ROWS:
            raise ValueError(f"calibrate needs at least {FEW_ROWS} rows, got {count:.0f}; add some")
        rows, predictor = (
            Rows(_as_matrix(*self._locate(table)), y, weights),
            copy.copy(self._predictor),
        )
        with on_cpu(self.n_jobs), threads_for_kernels():
            self.held_out_ = self._calibrate(predictor, rows)
        self._predictor, self._rows = predictor, count
        return self

    def _adopt(
        self, predictor: Predictor, columns: Sequence[Column], scores: dict[str, float]
    ) -> None:
        with on_cpu(n_jobs=1):  # torch's threads would meet at each of many small operations
            stacks = [summary(each.stack).stacks[0] for each in predictor.ensembles]
        self.keep_rates_ = predictor.weights @ np.array([s.keep_rates for s in stacks])
        self.depth_posterior_ = predictor.weights @ np.array([s.depth_posterior for s in stacks])
        self.depth_ = int((self.keep_rates_ >= MIN_KEEP_RATE).sum())
        self._predictor, self.columns_, self.held_out_ = predictor.eval(), tuple(columns), scores
        self.n_features_in_ = len(columns)
        self.feature_names_in_ = np.array([column.name for column in columns], object)
        if predictor.blanks is not None:
            self.feature_importances_ = np.zeros(len(columns))
            self.feature_importances_[[column.used for column in columns]] = predictor.importances

    def _level(self, confidence_level: float, what: str) -> float:
        level = _checks.number("confidence_level", confidence_level)
        if not 0 < level < 1:
            raise ValueError(f"confidence_level must be between 0 and 1, such as 0.9, got {level}")
        needed = math.ceil(level / (1 - level) - 1e-9)
        if round(getattr(self, "_rows", needed)) < needed:
            warn(
                f"{what} at level {level:g} needs at least {needed:,} rows to calibrate, and the "
                f"fit had {self._rows:,.0f}; its coverage is extrapolated"
            )
        return level

    def _warn(self, has_inputs: bool, *, grouped: bool) -> None:
        if self.depth_ >= self.max_depth:
            warn(f"the depth has reached max_depth={self.max_depth}; a larger one may fit better")
        if round(self._rows) < FEW_ROWS:
            warn(
                f"only {self._rows:.0f} {'groups' if grouped else 'distinct rows'}, allowing for "
                "their weights, are too few to calibrate on; the uncertainty is a rough guess "
                f"below {FEW_ROWS}"
            )
        if not has_inputs:
            cause = "every column is constant, empty or an identifier"
            warn(f"{cause}, so all rows get the same prediction")

    def _locate(self, X: Any) -> tuple[Table, dict[int, Column]]:
        """The used columns, by their position in the table.

        A `Table` is matched by name, or by position if it has no header. Anything else follows
        scikit-learn's rules, except that a DataFrame may leave out the columns that `fit` ignored.
        """
        check_is_fitted(self)
        used = [column for column in self.columns_ if column.used]
        if isinstance(X, Table):
            X = match_columns(X, self.columns_)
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

    def _read(self, X: Any) -> np.ndarray:
        return _as_matrix(*self._locate(X))

    def _run(self, X: Any, **options: bool) -> list[np.ndarray]:
        table, columns = self._locate(X)
        values = [read_column(table, i, column) for i, column in columns.items()]
        _data_warnings.warn_of_unfamiliar(table, columns, values, self._predictor)
        with on_cpu(self.n_jobs), threads_for_kernels():
            return self._predictor.run(values, len(table), **options)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the predictor as a model file does, and so names no private class."""
        state = dict(super().__getstate__())
        if "_predictor" in state:
            state["_predictor"] = store_predictor(self._predictor)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _old_data.migrate_estimator(state, self._stored_type)
        if "_predictor" in state:
            used = sum(column.used for column in state["columns_"])
            state["_predictor"] = restore_predictor(*state["_predictor"], columns=used)
        super().__setstate__(state)

    def _to_stored(self) -> tuple[Header, Tensors]:
        check_is_fitted(self)
        return store_estimator(self)

    @classmethod
    def _from_stored(cls, fields: Header, tensors: Tensors) -> Self:
        return restore_estimator(cls, fields, tensors)

    def _to_onnx(self) -> bytes:
        from fastsb.estimators._onnx import export_estimator  # it needs the onnx extra

        check_is_fitted(self)
        return export_estimator(self)
