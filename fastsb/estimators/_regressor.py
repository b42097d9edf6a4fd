"""The regressor."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin

from fastsb import _checks
from fastsb.estimators import _data_warnings, _regression
from fastsb.estimators._base import SBEstimator, Target
from fastsb.estimators._cross_fitting import CrossFitter
from fastsb.estimators._predictive import PredictiveDistribution
from fastsb.estimators._predictor import RegressionPredictor
from fastsb.estimators._several_targets import for_each_target, listed, stacked
from fastsb.estimators._target_range import TargetRange, target_range, wild_rows
from fastsb.tabular import Features, Table


def _probabilities(quantiles: Any) -> np.ndarray:
    levels = np.array(
        [_checks.number("each of quantiles", q) for q in np.ravel(quantiles).tolist()]
    )
    if not len(levels) or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"quantiles must be between 0 and 1, such as [0.1, 0.5], got {quantiles}")
    return levels


class SBRegressor(RegressorMixin, SBEstimator):
    """Predicts a number with calibrated uncertainty, from networks that infer their own depth.

    Args:
        target_range: The values that predictions, intervals and samples may take: "real",
            "positive", "count", (low, high), or "auto" to recognise them.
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
    _calibrate = staticmethod(_regression.calibrate)

    def __init__(
        self,
        *,
        target_range: Any = "auto",
        max_depth: int = 16,
        width: int | None = None,
        steps: int | None = None,
        time_limit: float | None = None,
        device: Any = "cpu",
        n_jobs: int | None = None,
        verbose: bool = False,
        random_state: Any = None,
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
        y, wild = values.astype(np.float64), np.zeros(len(y), bool)
        if self._guesses_range():
            wild = wild_rows(y)
        _data_warnings.warn_of_wild_targets(table, y, wild)
        return Target(y, weights * ~wild, target_range=target_range(self.target_range, y[~wild]))

    def _train(
        self, fitter: CrossFitter, target: Target
    ) -> tuple[RegressionPredictor, dict[str, float]]:
        return _regression.train(fitter, target.target_range or TargetRange())

    @for_each_target(listed)
    def predict_dist(self, X: Any) -> PredictiveDistribution:
        """Each row's distribution, with `logpdf`, `cdf`, `ppf`, `interval` and `sample`."""
        outputs = self._run(X)
        predictive = _regression.distribution(self._predictor, outputs)
        predictive._range_is_guessed = self._guesses_range()
        return predictive

    @for_each_target(stacked)
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean; or the mean and the standard deviation of a new observation."""
        return_std, predictive = _checks.boolean("return_std", return_std), self.predict_dist(X)
        return (predictive.mean(), predictive.std()) if return_std else predictive.mean()

    @for_each_target(stacked)
    def predict_interval(self, X: Any, confidence_level: float = 0.9) -> np.ndarray:
        """(rows, 2): the bounds that hold a new observation with that probability."""
        level = self._level(confidence_level, "an interval")
        return np.column_stack(self.predict_dist(X).interval(level))

    @for_each_target(stacked)
    def predict_quantiles(self, X: Any, quantiles: Any = (0.05, 0.5, 0.95)) -> np.ndarray:
        """(rows, quantiles): the values that a new observation stays below so often."""
        levels, predictive = _probabilities(quantiles), self.predict_dist(X)
        return predictive._quantiles(levels)

    @for_each_target(stacked)
    def predict_uncertainty(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """The standard deviations due to the model and to the noise. They add in squares."""
        _, model, noise = self._run(X)
        return model, noise

    @for_each_target(stacked)
    def predict_frame(
        self, X: Any, confidence_level: float = 0.9, *, quantiles: Any = None
    ) -> pd.DataFrame:
        """A row for each of X: the "prediction", its "std", the "lower" and "upper" bounds, and
        "quantile_Q" for each of `quantiles`."""
        level = self._level(confidence_level, "an interval")
        levels = () if quantiles is None else _probabilities(quantiles).tolist()
        predictive = self.predict_dist(X)
        lower, upper = predictive.interval(level)
        columns = {
            "prediction": predictive.mean(),
            "std": predictive.std(),
            "lower": lower,
            "upper": upper,
        }
        return pd.DataFrame(columns | {f"quantile_{q}": predictive.ppf(q) for q in levels})
