"""The contenders. Each returns a function from rows to their predictive distributions."""

from typing import Any

import numpy as np
from scipy import stats

from fastsb import SBRegressor
from fastsb.estimators._baselines import boosted_trees, fit_conformal

_LARGE, _PATIENCE = 5000, 50


def fit_fastsb(x: np.ndarray, y: np.ndarray, seed: int) -> Any:
    return SBRegressor(random_state=seed).fit(x, y).predict_dist


def fit_trees(x: np.ndarray, y: np.ndarray, seed: int) -> Any:
    return fit_conformal(boosted_trees([], y, False, seed), x, y, np.ones(len(y)), seed)


def fit_ngboost(x: np.ndarray, y: np.ndarray, seed: int) -> Any:
    """NGBoost (Duan et al. 2020) with a Gaussian output, its rounds chosen on held-out rows.

    Large sets take longer strides on half the rows, and can spare a tenth for validation. Small
    ones are fitted again on all their rows.
    """
    from ngboost import NGBRegressor

    large = len(y) >= _LARGE
    rate, most, share = (0.1, 500, 0.5) if large else (0.02, 1000, 1.0)
    options = {"learning_rate": rate, "minibatch_frac": share, "random_state": seed}
    order = np.random.default_rng(seed).permutation(len(y))
    held, kept = np.split(order, [len(y) // (10 if large else 5)])
    # Its stopping tolerance is absolute, so the target is standardised.
    centre, scale = y.mean(), y.std()
    y = (y - centre) / scale
    model = NGBRegressor(n_estimators=most, verbose=False, **options)
    model.fit(x[kept], y[kept], x[held], y[held], early_stopping_rounds=_PATIENCE)
    rounds = model.best_val_loss_itr + 1
    if not large:
        model = NGBRegressor(n_estimators=rounds, verbose=False, **options).fit(x, y)

    def predict(rows: np.ndarray) -> Any:
        normal = model.pred_dist(rows, max_iter=rounds)
        return stats.norm(centre + scale * normal.loc, scale * normal.scale)

    return predict


METHODS = {"fastsb": fit_fastsb, "ngboost": fit_ngboost, "trees": fit_trees}
