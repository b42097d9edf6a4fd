"""What the two estimators share: their parameters, their input and the course of a fit."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data

from fastsb import _checks
from fastsb._container import Header, Tensors
from fastsb._types import AnyModule, Options
from fastsb._warnings import warn
from fastsb.estimators import _data_warnings, _old_data
from fastsb.estimators._argument_types import RandomState, TableLike, TargetLike
from fastsb.estimators._cross_fitting import CrossFitter, FitOptions
from fastsb.estimators._dependence import (
    choose_trends,
    read_groups,
    read_order,
    split_in_time,
    without_groups,
)
from fastsb.estimators._explanation import Explainer, part_names, reference_rows
from fastsb.estimators._folds import FEW_ROWS, Rows, effective_rows
from fastsb.estimators._options import checked_options
from fastsb.estimators._plain_rows import PlainRows
from fastsb.estimators._predictor import Predictor
from fastsb.estimators._storage import restore_predictor, store_predictor
from fastsb.estimators._stored_estimator import restore_estimator, store_estimator
from fastsb.estimators._target_range import TargetRange
from fastsb.estimators._torch_settings import on_cpu
from fastsb.estimators._validation import are_records, as_frame, as_targets, check_weights, labelled
from fastsb.io import Storable
from fastsb.kernels import threads_for_kernels
from fastsb.nn import MIN_KEEP_RATE, summary
from fastsb.tabular import (
    AS_ASKED,
    Column,
    Features,
    Table,
    first_true,
    infer_columns,
    match_columns,
    read_column,
)

Scores = dict[str, float]
_EXPLAINED_AT_ONCE = 1024
_EARLY_SHARE = 0.45  # With an order, the fit to the earlier rows gets this share of the time.


class Target(NamedTuple):
    """One checked target. `y` is float64, and rows of weight zero are left out."""

    y: np.ndarray
    weights: np.ndarray
    classes: np.ndarray | None = None
    target_range: TargetRange | None = None


def _as_matrix(table: Table, columns: dict[int, Column]) -> np.ndarray:
    x = np.empty((len(table), len(columns)), order="F")
    for k, (i, column) in enumerate(columns.items()):
        x[:, k] = read_column(table, i, column)
    return x


def _is_learned(attribute: str) -> bool:
    return attribute.endswith("_") or attribute in ("_predictor", "_rows")


class SBEstimator(BaseEstimator, Storable):
    columns_: tuple[Column, ...]
    target_: Column
    held_out_: dict[str, float]
    estimators_: list[Self]
    feature_importances_: np.ndarray
    classes_: np.ndarray  # With several targets, this is a list of arrays.
    max_depth: int
    n_jobs: int | None
    random_state: RandomState
    _predictor: Predictor
    _rows: float  # The calibration is worth this many equally weighted rows.
    _stored_type: ClassVar[str]
    # Under metadata routing, the groups that a splitter gets reach the estimator too.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True, "order": True}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.target_tags.multi_output = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_predictor") or hasattr(self, "estimators_")

    def _encode_target(self, table: Features, y: np.ndarray, weights: np.ndarray) -> Target:
        raise NotImplementedError

    def _weighted(self, classes: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the rows' weights times those of their classes. Only a classifier has any."""
        raise NotImplementedError

    def _learn(self, fitter: CrossFitter, target: Target) -> tuple[Predictor, Scores]:
        """Return a predictor of the fitter's rows, and its held-out scores."""
        raise NotImplementedError

    def _calibrate(self, predictor: AnyModule, rows: Rows) -> Scores:
        """Refit the predictor's uncertainty to rows that it has not seen, and score it on them."""
        raise NotImplementedError

    def _unfitted(self) -> Self:
        """Return a copy without the fit. It also has the parameters that a subclass has fixed."""
        unfitted = object.__new__(type(self))
        unfitted.__dict__.update(
            {n: value for n, value in vars(self).items() if not _is_learned(n)}
        )
        return unfitted

    def _take_fit(self, other: "SBEstimator") -> None:
        """Adopt the fitted state of `other`, and drop that of any earlier fit."""
        for name in [n for n in vars(self) if _is_learned(n)]:
            delattr(self, name)
        self.__dict__.update(vars(other))

    def fit(
        self,
        X: TableLike,
        y: TargetLike,
        sample_weight: ArrayLike | str | None = None,
        *,
        groups: ArrayLike | str | None = None,
        order: ArrayLike | str | None = None,
    ) -> Self:
        """Learns from an array or a DataFrame of numbers, categories, dates and blanks.

        A fit that fails leaves the estimator as it was.

        Args:
            X: (rows, columns), or the `Features` from `fastsb.tabular.split_target`.
            y: (rows,), or (rows, targets).
            sample_weight: A row with a whole weight k counts exactly as k copies of it.
            groups: The subject of each row, or the name of that column of X. Subjects are held out
                whole, so the scores and the intervals are those of new subjects. A column that is
                named here is no input.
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
        subjects, groups = groups, read_groups(groups, table, kept)
        order, inputs = read_order(order, table, kept), without_groups(subjects, table)
        table, y, weights = table.filter(kept), targets[0][1][kept], weights[kept]
        if isinstance(table, Features):
            columns, described = table.columns, table.targets
        else:
            columns = dict.fromkeys(range(len(table.names)), Column("", "ignored"))
            columns |= infer_columns(table, dict.fromkeys(inputs), y, weights)
            described = (*(Column(name, "ignored") for name, _ in targets),)
        for i in columns.keys() - inputs:
            columns = columns | {
                i: replace(
                    columns[i], name=table.names[i], kind="ignored", levels=(), note=AS_ASKED
                )
            }
        table = Features(table, columns, *described)
        if len(targets) != len(table.targets):
            raise ValueError(
                f"y must have the {len(table.targets)} targets of split_target, got {len(targets)}"
            )
        used = {i: column for i, column in table.columns.items() if column.used}
        rows, fitted = Rows(_as_matrix(table, used), y, weights, groups, order), []
        if used:
            _data_warnings.warn_of_ignored([*table.columns.values()])
        if groups is None:
            _data_warnings.warn_of_repeating_ids(table, rows.x, [*used.values()])
        for k, (column, (_, y)) in enumerate(zip(table.targets, targets, strict=True)):
            fitted.append(single := self._unfitted())
            share = options.with_share_of_time(1 / (len(targets) - k))
            single._fit(Features(table, table.columns, column), rows._replace(y=y[kept]), share)
            if not named:
                del single.feature_names_in_
        self._take_fit(fitted[0] if len(fitted) == 1 else self._holding(fitted))
        return self

    def _holding(self, estimators: list[Self]) -> Self:
        """Return a copy that holds one fitted estimator for each target."""
        holder, first = self._unfitted(), vars(estimators[0])
        shared = "columns_", "n_features_in_", "feature_names_in_"
        holder.__dict__.update(
            {name: first[name] for name in shared if name in first}, estimators_=estimators
        )
        holder.feature_importances_ = np.mean([e.feature_importances_ for e in estimators], 0)
        if "classes_" in first:
            holder.classes_ = [estimator.classes_ for estimator in estimators]  # type: ignore[assignment]
        return holder

    def _has_feature_names(self, frame: pd.DataFrame) -> bool:
        """Return whether the frame has feature names by scikit-learn's rules, which refuse names of
        mixed types.
        """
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
        rows = rows if target.weights.all() else rows.take(target.weights > 0)
        used, outputs = (
            [c for c in columns if c.used],
            1 if target.classes is None else len(target.classes),
        )
        with on_cpu(self.n_jobs), threads_for_kernels():
            if rows.order is not None:  # A fit to the earlier rows is calibrated on the later ones.
                early, late = split_in_time(rows, used)
                share = options.with_share_of_time(_EARLY_SHARE)
                first, _ = self._learn(
                    CrossFitter(early, columns=used, outputs=outputs, options=share), target
                )
                choose_trends(first, late, used)
                later_scores = self._calibrate(first, late)
            fitter = CrossFitter(rows, columns=used, outputs=outputs, options=options)
            predictor, scores = self._learn(fitter, target)
            predictor.reference = reference_rows(fitter.first_rows.numpy())
            self._rows = fitter.out_of_fold.effective_rows
            if rows.order is not None:
                predictor.encoder.hold_dates(first.encoder.layout.held_dates)
                predictor.adopt_calibration(first, late.x)
                if (
                    rows.groups is not None
                ):  # The later rows may be of known groups, which are easier.
                    predictor.inflation = max(predictor.inflation, 1.0)
                scores, self._rows = later_scores, effective_rows(late.weights, late.groups)
        if target.classes is not None:
            self.classes_ = target.classes
        self.target_ = table.target
        self._adopt(predictor, columns, scores)
        self._warn(bool(used), grouped=rows.groups is not None)

    def calibrate(
        self, X: TableLike, y: TargetLike, sample_weight: ArrayLike | str | None = None
    ) -> Self:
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
            pairs = zip(copy.deepcopy(self.estimators_), targets, strict=True)
            self.estimators_ = [single.calibrate(X, y, sample_weight) for single, (_, y) in pairs]
            return self
        table, y, weights = labelled(self, X, y, sample_weight)
        classes = getattr(self, "classes_", None)
        if classes is not None and (y == len(classes)).any():
            raise ValueError(f"y must have only the classes of fit, {classes}; drop the other rows")
        if classes is not None:
            weights = self._weighted(classes, y, weights)
        if round(count := effective_rows(weights)) < FEW_ROWS:
            raise ValueError(f"calibrate needs at least {FEW_ROWS} rows, got {count:.0f}; add some")
        rows, predictor = (
            Rows(_as_matrix(*self._locate(table)), y, weights),
            self._predictor.shallow_copy(),
        )
        with on_cpu(self.n_jobs), threads_for_kernels():
            self.held_out_ = self._calibrate(predictor, rows)
        if predictor.reference is None:
            predictor.reference = reference_rows(np.random.default_rng(0).permutation(rows.x))
        self._predictor, self._rows = predictor, count
        return self

    def _adopt(
        self, predictor: Predictor, columns: Sequence[Column], scores: dict[str, float]
    ) -> None:
        # More of torch's threads would only synchronise at each of many small operations.
        with on_cpu(n_jobs=1):
            stacks = [summary(ensemble.stack).stacks[0] for ensemble in predictor.ensembles]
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

    def _locate(self, X: TableLike) -> tuple[Table, dict[int, Column]]:
        """Return the table, and the used columns by their position in the table.

        A `Table` is matched by name, or by position if it has no header. Anything else follows
        scikit-learn's rules, except that a DataFrame may leave out the columns that `fit` ignored.
        """
        check_is_fitted(self)
        used = [column for column in self.columns_ if column.used]
        if isinstance(X, Table):
            X = match_columns(X, self.columns_)
            by_position = {X.find(column.name, "the model's column"): column for column in used}
            if len(by_position) < len(used):
                name = next(c.name for c in used if c not in by_position.values())
                raise ValueError(
                    f"the model's column {name!r} is not in the table, which has only another "
                    "that is spelt much like it; add it"
                )
            return X, by_position
        table = Table(as_frame(X))
        if are_records(X):  # The keys of records have no order, so they are matched by name.
            return self._locate(table)
        names = {*table.frame.columns}
        present = [c for c in self.columns_ if c.used or c.name in names]
        named = hasattr(self, "feature_names_in_")
        if not (named and [c.name for c in present] == [*table.frame.columns]):
            validate_data(self, table.frame, reset=False, skip_check_array=True)
            present = [*self.columns_]
        return table, {i: column for i, column in enumerate(present) if column.used}

    def _read(self, X: TableLike) -> np.ndarray:
        return _as_matrix(*self._locate(X))

    def _inputs(self, X: TableLike) -> np.ndarray:
        """Return the rows as the predictor takes them, and warn of any that are unfamiliar."""
        check_is_fitted(self)
        if (x := self._plain_rows.read(X)) is not None:
            return x
        table, columns = self._locate(X)
        x = _as_matrix(table, columns)
        _data_warnings.warn_of_unfamiliar(table, columns, [*x.T], self._predictor)
        return x

    def _run(self, X: TableLike, *, point_only: bool = False) -> list[np.ndarray]:
        x, predictor = self._inputs(X), self._predictor
        with on_cpu(self.n_jobs, uses_blas=False), threads_for_kernels():
            return predictor.run(x, predictor.point if point_only else None)

    def _explained(
        self, X: TableLike, value: Callable[[np.ndarray], np.ndarray], output: int | None = 0
    ) -> pd.DataFrame:
        """Explain one `output` of `value(prediction)`, or with None each row's largest."""
        x, predictor = self._inputs(X), self._predictor
        if predictor.reference is None:
            raise ValueError(
                "explain needs typical rows, and this estimator was stored without them; call "
                "calibrate(X, y) with rows that it has not seen, or fit it again"
            )
        used = [i for i, column in enumerate(self.columns_) if column.used]
        parts = part_names(predictor, [self.columns_[i] for i in used])
        values = np.empty((len(x), len(parts) + 1))
        with on_cpu(self.n_jobs), threads_for_kernels():
            explainer = predictor.kept("explainer", lambda: Explainer(predictor, value))
            for rows in np.array_split(np.arange(len(x)), 1 + len(x) // _EXPLAINED_AT_ONCE):
                explained = explainer(x[rows])
                outputs = (
                    (explained.sum(1) + explainer.baseline).argmax(1) if output is None else output
                )
                values[rows, :-1] = explained[np.arange(len(rows)), :, outputs]
                values[rows, -1] = explainer.baseline[outputs]
        named = [(used[column], name, values[:, k]) for k, (column, name) in enumerate(parts)]
        named += [(i, c.name, np.zeros(len(x))) for i, c in enumerate(self.columns_) if not c.used]
        _, names, columns = zip(*sorted(named, key=lambda part: part[0]), strict=True)
        baseline = next(
            n for n in ("baseline" + "_" * k for k in range(len(names) + 1)) if n not in names
        )
        index = X.index if isinstance(X, pd.DataFrame) else None
        return pd.DataFrame(np.column_stack([*columns, values[:, -1]]), index, [*names, baseline])

    @property
    def _plain_rows(self) -> PlainRows:
        predictor, is_named = self._predictor, hasattr(self, "feature_names_in_")
        return predictor.kept("reader", lambda: PlainRows(predictor, self.columns_, is_named))

    def __getstate__(self) -> Options:
        """Store the predictor as a model file does, so that a pickle names no private class."""
        state = dict(super().__getstate__())
        if "_predictor" in state:
            state["_predictor"] = store_predictor(self._predictor)
        return state

    def __setstate__(self, state: Options) -> None:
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
        # This import is late because it needs the onnx extra.
        from fastsb.estimators._onnx import export_estimator

        check_is_fitted(self)
        return export_estimator(self)
