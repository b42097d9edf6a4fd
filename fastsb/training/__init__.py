"""The training loop, likelihoods and predictive distributions."""

from fastsb.training._likelihoods import CategoricalLikelihood, GaussianLikelihood
from fastsb.training._loop import fit, predict
from fastsb.training._mixture import GaussianMixture
from fastsb.training._run import History

__all__ = [
    "CategoricalLikelihood",
    "GaussianLikelihood",
    "GaussianMixture",
    "History",
    "fit",
    "predict",
]
