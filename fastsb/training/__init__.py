"""The training loop, likelihoods and predictive distributions."""

from fastsb import _pickles
from fastsb.training._data import as_inputs, as_tensor, count_batches
from fastsb.training._depth_search import CrossFitLikelihood
from fastsb.training._likelihoods import (
    CategoricalLikelihood,
    FusedLikelihood,
    GaussianLikelihood,
    Likelihood,
)
from fastsb.training._loop import fit, predict
from fastsb.training._mixture import GaussianMixture
from fastsb.training._run import History, Run
from fastsb.training._settings import Settings
from fastsb.training._stages import fit_in_two_stages

__all__ = [
    "CategoricalLikelihood",
    "GaussianLikelihood",
    "GaussianMixture",
    "History",
    "fit",
    "fit_in_two_stages",
    "predict",
]

_pickles.use_public_paths(__name__)
