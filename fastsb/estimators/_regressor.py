"""The regressor."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import RegressorMixin

from fastsb import _checks
from fastsb._metrics import coverage, score_regression
from fastsb._warnings import warn
from fastsb.estimators._base import SBEstimator
from fastsb.estimators._calibration import fit_noise, grid_step, target_moments
from fastsb.estimators._predictive import PredictiveDistribution
from fastsb.estimators._predictor import RegressionPredictor, pool_means, pool_scales
from fastsb.estimators._search import NOISE_PRESET, CrossFitter, search
from fastsb.tabular import Table

_NOISE_EPOCHS = 12


class SBRegressor(RegressorMixin, SBEstimator):
    """Predicts a number with calibrated uncertainty, from networks that infer their own depth.

    Args:
        max_depth: The most layers that a network may use. `fit` warns if it uses them all.
        width: The units in a layer; by default 64 or 96, by the number of rows.
        steps: The length of the longest training run, which the others follow. By default it grows
            with the fourth root of the number of rows.
        n_jobs: The most threads to use, of those that torch has. By default, or with -1, all.
        verbose: Show a progress bar for each run.
        random_state: A seed or a NumPy generator. No global generator is used or changed.

    Attributes:
        columns_: What each column was taken to be.
        target_: Likewise for y. Its name is empty if y had none.
        held_out_: Scores on rows that the networks had not seen: "rmse", "log_likelihood", "crps",
            and the "coverage" of the 90% intervals, with "coverage_50" and "coverage_99".
        depth_: The number of layers that are kept at a rate of at least 0.05.
        depth_posterior_: The probability of each depth from 0 to `max_depth`.
        keep_rates_: For each layer, the expected share of its units that are on.
    """

    _predictor: RegressionPredictor
    _stored_type = "SBRegressor"

    def _encode_target(self, y: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        values, _ = Table(pd.DataFrame({"y": y})).numbers(0, remedy=", or use SBClassifier")
        if np.isnan(values).any():
            raise ValueError(f"y must be numbers, got {y[np.isnan(values)][0]!r}; drop such rows")
        return values.astype(np.float64), {}

    def _train(self, fitter: CrossFitter) -> tuple[RegressionPredictor, dict[str, float]]:
        """The predictor and its held-out scores."""
        folds, y, weights = fitter.folds, fitter.out_of_fold.y, fitter.out_of_fold.weights
        centre, scale = map(float, target_moments(folds.y, folds.weights))
        # As the networks see it, so that the target's unit stays out of the calibration's bits.
        z = ((folds.y - centre) / scale).astype(np.float32).astype(np.float64)
        truth = torch.from_numpy(z[: len(y)])
        found, shares = search(
            fitter, "gaussian", z, error=lambda draws: draws[:, 0] - truth[:, None]
        )
        pair, spread = pool_means([candidate.draws for candidate in found], shares)
        residuals = (truth - pair).numpy()

        sizes = np.abs(residuals.mean(0))
        sizes = fitter.out_of_fold.packed(
            sizes / max(np.median(sizes), 0.01 * sizes.mean(), 1e-30) * 0.75
        )
        steps = fitter.short_run(_NOISE_EPOCHS)
        scales = fitter.train(
            "noise", NOISE_PRESET, "residual_scale", y=sizes, steps=steps, depth=fitter.noise_depth
        )
        g = pool_scales(scales.draws)
        of_pair, noise = fit_noise(residuals, spread, g, weights, grid_step(y) / scale)

        model_std, noise_std = (scale * std.numpy() for std in of_pair.stds(spread, g))
        mean = centre + scale * pair.mean(0).numpy()
        held_out = PredictiveDistribution(mean, model_std, noise_std, of_pair.shape)
        scores = score_regression(held_out, y, weights)
        scores |= {f"coverage_{p}": coverage(held_out, y, p / 100, weights) for p in (50, 99)}
        ensembles, varying = [c.ensemble for c in found], scales.ensemble if noise.slope else None
        parts = fitter.encoder, ensembles, shares, noise
        return RegressionPredictor(*parts, scales=varying, units=(centre, scale)), scores

    def _tails(self, confidence_level: float) -> tuple[float, float]:
        level = _checks.number("confidence_level", confidence_level)
        if not 0 < level < 1:
            raise ValueError(f"confidence_level must be between 0 and 1, such as 0.9, got {level}")
        needed = math.ceil(level / (1 - level) - 1e-9)
        if round(getattr(self, "_rows", needed)) < needed:
            warn(
                f"an interval at level {level:g} needs at least {needed:,} rows to calibrate, and "
                f"the fit had {self._rows:,.0f}; its coverage is extrapolated"
            )
        return (1 - level) / 2, (1 + level) / 2

    def predict_dist(self, X: Any) -> PredictiveDistribution:
        """Each row's distribution, with `logpdf`, `cdf`, `ppf` and `sample`."""
        mean, model, noise = self._run(X)
        return PredictiveDistribution(mean, model, noise, self._predictor.calibration.shape)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean; or the mean and the standard deviation of a new observation."""
        return_std, predictive = _checks.boolean("return_std", return_std), self.predict_dist(X)
        return (predictive.mean(), predictive.std()) if return_std else predictive.mean()

    def predict_interval(self, X: Any, confidence_level: float = 0.9) -> np.ndarray:
        """(rows, 2): the bounds that a new observation falls outside equally often."""
        tails, predictive = self._tails(confidence_level), self.predict_dist(X)
        return np.column_stack([predictive.ppf(q) for q in tails])

    def predict_uncertainty(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """The standard deviations due to the model and to the noise. They add in squares."""
        _, model, noise = self._run(X)
        return model, noise

    def predict_frame(self, X: Any, confidence_level: float = 0.9) -> pd.DataFrame:
        """A row for each of X: the "prediction", its "std", and the "lower" and "upper" bounds."""
        tails, predictive = self._tails(confidence_level), self.predict_dist(X)
        lower, upper = (predictive.ppf(q) for q in tails)
        moments = {"prediction": predictive.mean(), "std": predictive.std()}
        return pd.DataFrame(moments | {"lower": lower, "upper": upper})
