"""A constant, a linear model and boosted trees, for comparison. Rows are numbers and codes."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import RepeatedKFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

from fastsb.estimators._calibration import fit_noise, grid_step, target_moments
from fastsb.estimators._encoding import numeric_features
from fastsb.estimators._predictive import PredictiveDistribution
from fastsb.estimators._shapes import SkewedStudentT
from fastsb.estimators._target_range import TargetRange

_FOLDS, _FEWEST_TO_STOP_EARLY = 5, 50
_NEARLY_NORMAL = SkewedStudentT(df=200.0, skew=1.0)


def constant_distribution(
    y: np.ndarray, weights: np.ndarray, rows: int, possible: TargetRange
) -> PredictiveDistribution:
    """Return a distribution that has the mean and the standard deviation of y for each of `rows`
    rows.
    """
    mean, std = (np.full(rows, value) for value in target_moments(y, weights))
    return PredictiveDistribution(mean, 0 * std, std, _NEARLY_NORMAL, possible)


def constant_probabilities(
    y: np.ndarray, weights: np.ndarray, rows: int, classes: int
) -> np.ndarray:
    return np.tile(np.bincount(y, weights, classes) / weights.sum(), (rows, 1))


def with_calendar(x: np.ndarray, cycles: Sequence[tuple[int, float]]) -> np.ndarray:
    """Add what fastsb's networks get of each date's cycles, and for the trees the phase itself."""
    waves = numeric_features(torch.from_numpy(x), [], cycles).numpy()
    return np.column_stack([x, waves, *(x[:, column] % period for column, period in cycles)])


def linear(categories: Sequence[int], y: np.ndarray, classify: bool) -> Pipeline:
    filled = SimpleImputer(add_indicator=True, keep_empty_features=True)
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", max_categories=255), list(categories)),
        remainder=make_pipeline(filled, StandardScaler()),
    )
    model = LogisticRegression(max_iter=2000) if classify else RidgeCV(np.logspace(-6, 4, 11))
    return Pipeline([("encoder", encoder), ("model", model)])


def boosted_trees(
    categories: Sequence[int], y: np.ndarray, classify: bool, seed: int = 0
) -> Pipeline:
    """Return gradient-boosted trees.

    They stop early if a tenth of the rows is enough to hold every class.
    """
    codes = OrdinalEncoder(
        handle_unknown="use_encoded_value", unknown_value=np.nan, max_categories=255
    )
    counts = np.unique(y, return_counts=True)[1] if classify else np.array([len(y)])
    stops = len(y) >= max(_FEWEST_TO_STOP_EARLY, 10 * len(counts)) and counts.min() > 1
    model = (HistGradientBoostingClassifier if classify else HistGradientBoostingRegressor)(
        max_iter=1000 if stops else 100,
        early_stopping=bool(stops),
        n_iter_no_change=30,
        min_samples_leaf=20 if classify or len(y) >= 5000 else 5,
        categorical_features=list(range(len(categories))) or None,
        random_state=seed,
    )
    encoder = make_column_transformer((codes, list(categories)), remainder="passthrough")
    return Pipeline([("encoder", encoder), ("model", model)])


def _fitted(model: Pipeline, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Pipeline:
    uneven = weights / weights.mean() if np.ptp(weights) else None
    return clone(model).fit(x, y, model__sample_weight=uneven)


def fit_conformal(
    model: Pipeline,
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    seed: int = 0,
    *,
    possible: TargetRange | None = None,
) -> Callable[[np.ndarray], PredictiveDistribution]:
    """Return the mean of ten fits, on five folds twice over, calibrated as the estimator is.

    Each row has two out-of-fold residuals. They show how much of the error averaging removes, and
    how far the fits' disagreement foretells it. The density is the estimator's own skewed t.
    """
    centre, scale = target_moments(y, weights)
    z, residuals, models = (y - centre) / scale, np.empty((2, len(y))), []
    folds = RepeatedKFold(n_splits=min(_FOLDS, len(y)), n_repeats=2, random_state=seed)
    for i, (kept, held) in enumerate(folds.split(x)):
        models.append(_fitted(model, x[kept], z[kept], weights[kept]))
        residuals[2 * i // folds.get_n_splits(), held] = z[held] - models[-1].predict(x[held])
    order = np.random.default_rng(seed).permutation(len(y))
    residuals, shares = residuals[:, order], weights[order] / weights.mean()
    spread, step = torch.from_numpy(residuals.var(0, ddof=1)), grid_step(y) / scale
    _, noise = fit_noise(residuals, spread, 0 * spread, shares, step, members=len(models))

    def predict(rows: np.ndarray) -> PredictiveDistribution:
        predictions = np.stack([fold.predict(rows) for fold in models])
        spread = torch.from_numpy(predictions.var(0, ddof=1))
        model_std, noise_std = (scale * std.numpy() for std in noise.stds(spread, 0 * spread))
        mean = (centre + scale * predictions.mean(0)).clip(*(possible or TargetRange())[:2])
        return PredictiveDistribution(mean, model_std, noise_std, noise.shape, possible)

    return predict


def fit_probabilities(
    model: Pipeline, x: np.ndarray, y: np.ndarray, weights: np.ndarray, classes: int
) -> Callable[[np.ndarray], np.ndarray]:
    """Fit a classifier, and return a function that predicts a column for every class, including
    those that `y` lacks.
    """
    model = _fitted(model, x, y, weights)
    return lambda rows: model.predict_proba(rows) @ np.eye(classes)[model.classes_]
