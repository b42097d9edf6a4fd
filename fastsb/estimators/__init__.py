"""scikit-learn estimators for tables. Their modules load scikit-learn and pandas on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastsb.estimators._classifier import SBClassifier
    from fastsb.estimators._distribution import PredictiveDistribution
    from fastsb.estimators._regressor import SBRegressor

__all__ = ["PredictiveDistribution", "SBClassifier", "SBRegressor"]
_HOMES = dict(zip(__all__, ("_distribution", "_classifier", "_regressor"), strict=True))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
