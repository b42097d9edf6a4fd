"""The training loop, likelihoods and predictive distributions."""

from fastsb.training._likelihoods import CategoricalLikelihood, GaussianLikelihood
from fastsb.training._loop import fit, predict
from fastsb.training._mixture import GaussianMixture
from fastsb.training._run import History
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
