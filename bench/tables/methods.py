"""The contenders, each with its package's defaults and one thread."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fastsb
from fastsb._metrics import LEVEL

_CATEGORIES = make_column_selector(dtype_include="category")


def ours(x: pd.DataFrame, classify: bool, seed: int) -> Any:
    return (fastsb.SBClassifier if classify else fastsb.SBRegressor)(random_state=seed, n_jobs=1)


def catboost(x: pd.DataFrame, classify: bool, seed: int) -> Any:
    from catboost import CatBoostClassifier, CatBoostRegressor

    quiet = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
    kind = CatBoostClassifier if classify else CatBoostRegressor
    return kind(cat_features=tuple(_CATEGORIES(x)), random_seed=seed, **quiet)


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


def conformal_reach(model: Any, x: pd.DataFrame, y: np.ndarray) -> np.ndarray:
    """What to add to a prediction for its interval's ends: the conformal quantiles of the signed
    residuals on five folds."""
    residuals = y - cross_val_predict(model, x, y, cv=5)
    tail = (1 - LEVEL) / 2 * (1 - 1 / len(y))
    return np.quantile(residuals, [tail, 1 - tail])


METHODS = {
    "fastsb": ours,
    "CatBoost": catboost,
    "LightGBM": lightgbm,
    "linear": linear,
    "RealMLP": realmlp,
    "TabM": tabm,
}
