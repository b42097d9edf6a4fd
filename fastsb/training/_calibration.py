"""How well any model's predictions are calibrated."""

from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Bernoulli, Categorical

from fastsb import _checks
from fastsb._metrics import reliability_bins
from fastsb.training._classification import BernoulliLikelihood, CategoricalLikelihood
from fastsb.training._data import as_tensor
from fastsb.training._gaussian_mixture import GaussianMixture

# A prediction is a result of `predict`, or class probabilities.
Prediction = GaussianMixture | Bernoulli | Categorical | ArrayLike | Tensor

_LEVELS = 19  # The intervals' levels are 5%, 10%, ..., 95%.


class Reliability(NamedTuple):
    """The points of a reliability diagram, each with its share of the error."""

    stated: Tensor  # These are confidences, or the levels of intervals.
    observed: Tensor  # These are accuracies, or coverages.
    weights: Tensor

    def error(self) -> float:
        return float((self.observed - self.stated).abs() @ self.weights)


def _probabilities(predicted: ArrayLike | Tensor) -> Tensor:
    p = as_tensor("predicted", predicted).cpu().double()
    if p.dim() != 2 or not bool(((p >= 0).all(1) & ((p.sum(1) - 1).abs() < 0.02)).all()):
        raise ValueError(
            "predicted must be the result of predict, or probabilities (rows, classes) that add up "
            f"to 1 in each row, got other values of shape {tuple(p.shape)}; take the softmax of "
            "logits, or pass torch.distributions.Bernoulli(probs) for separate labels"
        )
    return p


@torch.no_grad()
def reliability(predicted: Prediction, y: ArrayLike | Tensor) -> Reliability:
    if isinstance(predicted, GaussianMixture):
        _checks.integer("the number of rows", predicted.mean.numel())
        levels = torch.arange(1, _LEVELS + 1, dtype=torch.float64, device="cpu") / (_LEVELS + 1)
        within = (2 * predicted.cdf(y).flatten().cpu() - 1).abs() <= levels[:, None]
        return Reliability(levels, within.double().mean(1), torch.full_like(levels, 1 / _LEVELS))
    if isinstance(predicted, Bernoulli):
        p = predicted.probs.cpu().double()
        p = p[:, None] if p.dim() == 1 else p
        y = BernoulliLikelihood()._targets("y", y, p[None])
    else:
        p = _probabilities(predicted.probs if isinstance(predicted, Categorical) else predicted)
        y = CategoricalLikelihood()._targets("y", y, p[None])
    _checks.shape(
        "y", y, "(rows, ...)", (_checks.integer("the number of rows", len(p)), *y.shape[1:])
    )
    if not isinstance(predicted, Bernoulli):
        p, guess = p.max(1)
        y = (guess == y).double()
    return Reliability(*reliability_bins(p.flatten(), y.flatten(), p.new_ones(p.numel())))


def expected_calibration_error(predicted: Prediction, y: ArrayLike | Tensor) -> float:
    """The mean gap between what predictions state and what happens, from 0 to 1.

    For classes that is between the top probability and the accuracy, and for separate labels
    between each probability and the label's frequency, within 15 equal bins. For a regression it is
    between the level and the coverage of 19 central intervals.

    Args:
        predicted: The result of `predict`, or any model's class probabilities (rows, classes).
        y: The targets of those rows.

    Examples:
        >>> probabilities = torch.tensor([[0.9, 0.1], [0.9, 0.1]])
        >>> round(fastsb.training.expected_calibration_error(probabilities, [0, 1]), 2)
        0.4
    """
    return reliability(predicted, y).error()
