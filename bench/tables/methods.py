"""The contenders, each with its package's defaults and one thread."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.model_selection import KFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fastsb

_CATEGORIES = make_column_selector(dtype_include="category")
LEVELS = np.arange(1, 20) / 20


class Forecast(NamedTuple):
    """`quantiles` is (rows, levels). A method without a density has no `logpdf`."""

    mean: np.ndarray
    quantiles: np.ndarray
    logpdf: Callable[[np.ndarray], np.ndarray] | None = None


def ours(x: pd.DataFrame, classify: bool, seed: int) -> Any:
    return (fastsb.SBClassifier if classify else fastsb.SBRegressor)(random_state=seed, n_jobs=1)


def catboost(x: pd.DataFrame, classify: bool, seed: int) -> Any:
    from catboost import CatBoostClassifier, CatBoostRegressor

    quiet = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
    kind = CatBoostClassifier if classify else CatBoostRegressor
    return kind(cat_features=tuple(_CATEGORIES(x)), random_seed=seed, **quiet)


def bagged_catboost(x: pd.DataFrame, classify: bool, seed: int) -> Any:
    return _Bag(catboost(x, classify, seed), seed)


class _Bag:
    """Eight fits, each without one fold, on which it stops early. AutoGluon bags this way."""

    def __init__(self, model: Any, seed: int) -> None:
        self._model, self._folds = model, KFold(8, shuffle=True, random_state=seed)

    def fit(self, x: pd.DataFrame, y: np.ndarray) -> None:
        self._fits = [
            self._model.copy().fit(
                x.iloc[kept], y[kept], eval_set=(x.iloc[held], y[held]), early_stopping_rounds=100
            )
            for kept, held in self._folds.split(x)
        ]

    def predict(self, x: pd.DataFrame) -> np.ndarray:
        return np.mean([fit.predict(x) for fit in self._fits], 0)

    def predict_proba(self, x: pd.DataFrame) -> np.ndarray:
        return np.mean([fit.predict_proba(x) for fit in self._fits], 0)


def lightgbm(x: pd.DataFrame, classify: bool, seed: int) -> Any:
    from lightgbm import LGBMClassifier, LGBMRegressor

    return (LGBMClassifier if classify else LGBMRegressor)(random_state=seed, n_jobs=1, verbose=-1)


def linear(x: pd.DataFrame, classify: bool, seed: int) -> Any:
    """With its penalty chosen by cross-validation."""
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    levels = OneHotEncoder(handle_unknown="ignore"), _CATEGORIES
    model = RidgeCV(np.logspace(-3, 5, 17), cv=5, scoring="neg_mean_squared_error")
    if classify:
        model = LogisticRegressionCV(
            Cs=np.logspace(-4, 2, 13), scoring="neg_log_loss", max_iter=500
        )
    return make_pipeline(make_column_transformer(levels, remainder=numbers), model)


def _of_pytabkit(name: str, classify: bool, seed: int) -> Any:
    """They take no blank number, so those get the median and a flag."""
    import pytabkit

    kind = getattr(pytabkit, f"{name}_{'Classifier' if classify else 'Regressor'}")
    options: Any = {"device": "cpu", "n_threads": 1, "random_state": seed, "verbosity": 0}
    if classify:  # as pytabkit advises where log loss counts; its default is for accuracy
        options["val_metric_name"] = "cross_entropy"
        options |= {"use_ls": False} if name == "RealMLP_TD" else {}
    numbers = SimpleImputer(strategy="median", add_indicator=True)
    filled = make_column_transformer(("passthrough", _CATEGORIES), remainder=numbers)
    return make_pipeline(filled.set_output(transform="pandas"), kind(**options))


def realmlp(x: pd.DataFrame, classify: bool, seed: int) -> Any:
    return _of_pytabkit("RealMLP_TD", classify, seed)


def tabm(x: pd.DataFrame, classify: bool, seed: int) -> Any:
    return _of_pytabkit("TabM_D", classify, seed)


def ngboost_quantiles(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame, seed: int) -> Forecast:
    """NGBoost's Gaussian. A fifth of the rows choose its number of rounds, and then it refits."""
    from ngboost import NGBRegressor

    levels = OneHotEncoder(handle_unknown="ignore", max_categories=32, sparse_output=False)
    encoder = make_column_transformer((levels, _CATEGORIES), remainder=SimpleImputer())
    x, new = encoder.fit_transform(x), encoder.transform(new)
    options = {"learning_rate": 0.03, "verbose": False, "random_state": seed}
    kept, held, y_kept, y_held = train_test_split(x, y, test_size=0.2, random_state=seed)
    trial = NGBRegressor(n_estimators=1000, **options)
    trial.fit(kept, y_kept, held, y_held, early_stopping_rounds=30)
    model = NGBRegressor(n_estimators=trial.best_val_loss_itr + 1, **options).fit(x, y)
    normal = stats.norm(**model.pred_dist(new).params)
    return Forecast(normal.mean(), normal.ppf(LEVELS[:, None]).T, normal.logpdf)


def lightgbm_quantiles(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame, seed: int) -> Forecast:
    """One model for each level, which is then moved by its conformal correction on a fifth."""
    kept, held, y_kept, y_held = train_test_split(x, y, test_size=0.2, random_state=seed)
    columns = []
    for level in LEVELS:
        model = lightgbm(x, False, seed).set_params(objective="quantile", alpha=level)
        model.fit(kept, y_kept)
        columns.append(model.predict(new) + np.quantile(y_held - model.predict(held), level))
    quantiles = np.sort(np.column_stack(columns), 1)
    return Forecast(quantiles.mean(1), quantiles)


def our_quantiles(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame, seed: int) -> Forecast:
    predictive = ours(x, False, seed).fit(x, y).predict_dist(new)
    return Forecast(predictive.mean(), predictive.ppf(LEVELS[:, None]).T, predictive.logpdf)


FORECASTERS = {
    "fastsb": our_quantiles,
    "NGBoost": ngboost_quantiles,
    "LightGBM quantiles": lightgbm_quantiles,
}
METHODS = {
    "fastsb": ours,
    "CatBoost": catboost,
    "8 CatBoosts": bagged_catboost,
    "LightGBM": lightgbm,
    "linear": linear,
    "RealMLP": realmlp,
    "TabM": tabm,
}
