"""scikit-learn estimators for tables, and their evaluation."""

from fastsb import _pickles
from fastsb.estimators._classifier import SBClassifier
from fastsb.estimators._evaluation import Evaluation, evaluate
from fastsb.estimators._predictive import PredictiveDistribution
from fastsb.estimators._regressor import SBRegressor

__all__ = ["Evaluation", "PredictiveDistribution", "SBClassifier", "SBRegressor", "evaluate"]

_pickles.use_public_paths(__name__)
