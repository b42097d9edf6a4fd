"""The regressor."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin

from fastsb import _checks
from fastsb._metrics import row_quantiles
from fastsb._types import Predictive
from fastsb.estimators import _data_warnings, _distribution_fitting, _regression
from fastsb.estimators._argument_types import RandomState, RangeLike, TableLike
from fastsb.estimators._base import SBEstimator, Scores, Target
from fastsb.estimators._cross_fitting import CrossFitter
from fastsb.estimators._folds import Rows
from fastsb.estimators._predictive import PredictiveDistribution
from fastsb.estimators._predictor import RegressionPredictor, joined
from fastsb.estimators._search import learn_rare_levels, search
from fastsb.estimators._several_targets import for_each_target, listed, stacked
from fastsb.estimators._target_range import TargetRange, remote_rows, target_range
from fastsb.estimators._torch_settings import on_cpu
from fastsb.kernels import threads_for_kernels
from fastsb.tabular import Features, Table


def _probabilities(quantiles: ArrayLike) -> np.ndarray:
    levels = np.array(
        [_checks.number("each of quantiles", q) for q in np.ravel(quantiles).tolist()]
    )
    if not len(levels) or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(
            f"quantiles must be between 0 and 1, such as [0.1, 0.5], got {quantiles!s}"
        )
    return levels


class SBRegressor(RegressorMixin, SBEstimator):
    """Predicts a number with calibrated uncertainty, from networks that infer their own depth.

    Args:
        target_range: The values that predictions, intervals and samples may take: "real",
            "positive", "count" or (low, high). With "auto", counts and amounts that are often zero
            are never negative, and any other end holds only until a row's inputs call for more.
        max_depth: The most layers that a network may use. `fit` warns if it uses them all.
        width: The units in a layer; by default up to 64 or 96, by the number of rows.
        steps: The length of the longest training run, which the others follow. By default it grows
            with the fourth root of the number of rows.
        time_limit: Seconds for `fit`, which shortens its runs to suit. The result then depends on
            the machine's speed.
        device: Where the networks train. They predict on the CPU.
        n_jobs: The most threads to use, of those that torch has. By default, or with -1, all.
        verbose: Show a progress bar for each run.
        random_state: A seed or a NumPy generator. No global generator is used or changed.

    Attributes:
        columns_: What each column was taken to be.
        target_: Likewise for y. Its name is empty if y had none.
        target_range_: (low, high, whether the values are whole numbers).
        held_out_: Scores on rows that the networks had not seen: "rmse", "log_likelihood", "crps",
            and the "coverage" of the 90% intervals, with "coverage_50" and "coverage_99".
        feature_importances_: Each column's share of the held-out loss that blanking it adds.
        depth_: The number of layers that are kept at a rate of at least 0.05.
        depth_posterior_: The probability of each depth from 0 to `max_depth`.
        keep_rates_: For each layer, the expected share of its units that are on.
        estimators_: With several targets, one estimator for each, which has the attributes above.

    Examples:
        >>> X, y = fastsb.datasets.periodic(200)
        >>> fastsb.SBRegressor(steps=50).fit(X, y).predict_interval(X[:5]).shape
        (5, 2)
    """

    _predictor: RegressionPredictor
    _stored_type = "SBRegressor"

    def __init__(
        self,
        *,
        target_range: RangeLike = "auto",
        max_depth: int = 16,
        width: int | None = None,
        steps: int | None = None,
        time_limit: float | None = None,
        device: torch.device | str = "cpu",
        n_jobs: int | None = None,
        verbose: bool = False,
        random_state: RandomState = None,
    ) -> None:
        self.target_range, self.max_depth, self.width = target_range, max_depth, width
        self.steps, self.time_limit, self.device = steps, time_limit, device
        self.n_jobs, self.verbose, self.random_state = n_jobs, verbose, random_state

    @property
    def target_range_(self) -> tuple[float, float, bool]:
        return (*self._predictor.target_range,)

    def _guesses_range(self) -> bool:
        return isinstance(self.target_range, str) and self.target_range == "auto"

    def _encode_target(self, table: Features, y: np.ndarray, weights: np.ndarray) -> Target:
        values, _ = Table(pd.DataFrame({"y": y})).numbers(0, remedy=", or use SBClassifier")
        if np.isnan(values).any():
            raise ValueError(f"y must be numbers, got {y[np.isnan(values)][0]!r}; drop such rows")
        y = values.astype(np.float64)
        _data_warnings.warn_of_remote_targets(table, y, remote_rows(y))
        return Target(y, weights, target_range=target_range(self.target_range, y))

    def _learn(self, fitter: CrossFitter, target: Target) -> tuple[RegressionPredictor, Scores]:
        # The mean comes from a mix of short and long runs. Remote targets wait until later.
        runs = _regression.RegressionRuns(fitter)
        learn_rare_levels(runs)
        mix = search(runs)
        predictor, held_out = _regression.new_predictor(
            runs, mix, target.target_range or TargetRange(), learns_ends=self._guesses_range()
        )
        # The distribution around it is fitted to rows that the networks have not seen.
        held_out = _distribution_fitting.add_bins(predictor, runs, mix, held_out)
        _regression.correct_total(predictor, runs, held_out)
        held_out, narrowing = _regression.add_noise(predictor, runs, held_out)
        _distribution_fitting.choose_form(predictor, runs, held_out)
        held_out = _distribution_fitting.add_remote_values(predictor, runs, held_out)
        scored = fitter.out_of_fold
        scores = _regression.held_out_scores(
            held_out.distribution(predictor), scored.y, scored.weights
        )
        _regression.add_blanks(predictor, runs)
        # So far a pair of members has predicted each row. From now on all of them do.
        predictor.calibration = predictor.calibration.scaled(narrowing)
        return predictor, scores

    def _calibrate(self, predictor: RegressionPredictor, rows: Rows) -> Scores:
        return _regression.calibrate(predictor, rows)

    def _summarised(
        self, X: TableLike, summarise: Callable[[PredictiveDistribution], list[np.ndarray]]
    ) -> list[np.ndarray]:
        """Return a summary of each row's distribution, without holding all of those at once."""
        x, predictor = self._inputs(X), self._predictor
        with on_cpu(self.n_jobs, uses_blas=False), threads_for_kernels():
            return joined(
                map(summarise, map(predictor.distribution, predictor.chunks(x, predictor))), len(x)
            )

    @for_each_target(listed)
    def predict_dist(self, X: TableLike) -> PredictiveDistribution:
        """Return each row's distribution, with `logpdf`, `cdf`, `ppf`, `interval` and `sample`."""
        outputs = self._run(X)
        predictive = self._predictor.distribution(outputs)
        predictive._range_is_guessed = self._guesses_range()
        return predictive

    @for_each_target(stacked)
    def predict(self, X: TableLike, return_std: bool = False) -> Predictive:
        """Return the mean (rows,), and with `return_std` a new observation's standard deviation."""
        if _checks.boolean("return_std", return_std):
            return (*self._summarised(X, lambda dist: [dist.mean(), dist.std()]),)
        return self._run(X, point_only=True)[0]

    @for_each_target(stacked)
    def predict_interval(self, X: TableLike, confidence_level: float = 0.9) -> np.ndarray:
        """Return the bounds (rows, 2) that hold a new observation with that probability."""
        level = self._level(confidence_level, "an interval")
        return self._summarised(X, lambda dist: [np.column_stack(dist.interval(level))])[0]

    @for_each_target(stacked)
    def predict_quantiles(
        self, X: TableLike, quantiles: ArrayLike = (0.05, 0.5, 0.95)
    ) -> np.ndarray:
        """Return the values (rows, quantiles) that a new observation stays below so often."""
        levels = _probabilities(quantiles)
        return self._summarised(X, lambda dist: [row_quantiles(dist, levels)])[0]

    @for_each_target(stacked)
    def explain(self, X: TableLike) -> pd.DataFrame:
        """Return each column's contribution to each row's prediction, in the target's units.

        They are estimates of Shapley values. With the last column, "baseline", which is the mean
        prediction for typical rows, they add up exactly to `predict`. A date has a column for its
        trend, and one for each of the season, the weekday and the time of day that the model uses.

        Examples:
            >>> X, y = fastsb.datasets.periodic(200)
            >>> fastsb.SBRegressor(steps=50).fit(X, y).explain(X[:5]).columns.tolist()
            ['0', 'baseline']
        """
        return self._explained(X, lambda mean: mean[:, None])

    @for_each_target(stacked)
    def predict_uncertainty(self, X: TableLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the standard deviations (rows,) due to the model and to the noise.

        Their squares add up to the variance.
        """
        model, noise = self._summarised(X, lambda dist: [dist.model_std, dist.noise_std])
        return model, noise

    @for_each_target(stacked)
    def predict_frame(
        self, X: TableLike, confidence_level: float = 0.9, *, quantiles: ArrayLike | None = None
    ) -> pd.DataFrame:
        """Return a DataFrame with a row for each of X: the "prediction", its "std", the "lower" and
        "upper" bounds, and "quantile_Q" for each of `quantiles`.
        """
        level = self._level(confidence_level, "an interval")
        levels = () if quantiles is None else _probabilities(quantiles).tolist()
        names = ["prediction", "std", "lower", "upper", *(f"quantile_{q}" for q in levels)]
        columns = self._summarised(
            X, lambda dist: [dist.mean(), dist.std(), *dist.interval(level), *map(dist.ppf, levels)]
        )
        return pd.DataFrame(dict(zip(names, columns, strict=True)))
