"""The training loop, likelihoods and predictive distributions."""

from fastsb import _pickles
from fastsb.training._calibration import Prediction, expected_calibration_error, reliability
from fastsb.training._class_mixture import BernoulliMixture, CategoricalMixture
from fastsb.training._classification import BernoulliLikelihood, CategoricalLikelihood
from fastsb.training._cross_fit import CrossFitRows, joined_network, select_members
from fastsb.training._data import as_inputs, as_tensor, count_batches
from fastsb.training._evaluation import (
    Forward,
    LabelledRows,
    Score,
    UnknownTaskError,
    checked_outputs,
    first_batch,
)
from fastsb.training._fit import fit, predict
from fastsb.training._gaussian_mixture import GaussianMixture
from fastsb.training._likelihood import FusedLikelihood, Likelihood
from fastsb.training._optimizer import parameter_groups
from fastsb.training._positions import IGNORED
from fastsb.training._predictive import Mixture
from fastsb.training._probabilities import returns_probabilities
from fastsb.training._reader import is_dataset
from fastsb.training._regression import GaussianLikelihood, HeteroscedasticLikelihood
from fastsb.training._run import History, Run
from fastsb.training._settings import Settings
from fastsb.training._stages import fit_in_two_stages
from fastsb.training._trained_with import (
    LIKELIHOODS,
    likelihood_name,
    note_likelihood,
    noted_likelihood,
)

__all__ = [
    "BernoulliLikelihood",
    "BernoulliMixture",
    "CategoricalLikelihood",
    "CategoricalMixture",
    "GaussianLikelihood",
    "GaussianMixture",
    "HeteroscedasticLikelihood",
    "History",
    "Likelihood",
    "Mixture",
    "expected_calibration_error",
    "fit",
    "fit_in_two_stages",
    "predict",
]

_pickles.use_public_paths(__name__)
