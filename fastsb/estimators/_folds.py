"""Cross-fitting: which members learn from a row, which are scored on it, and their loss."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb.estimators._network import MEMBERS
from fastsb.training import GaussianLikelihood, Likelihood

# Each row is held out from one pair of members. Two held-out predictions show how much of the error
# averaging removes, which one alone cannot.
PAIRS = torch.tensor(list(itertools.combinations(range(MEMBERS), 2)), device="cpu")
# A variance that is linear in 1 / members goes on by this much of its change from one to two.
TO_ALL_MEMBERS = 1 - 2 / MEMBERS
_LEAST_LOG_SCALE = -10.0  # a constant target would drive a learned scale to zero


@dataclass(frozen=True)
class Folds:
    """For each distinct row: its target, its weight (1 on average), and the index in `PAIRS` of
    the members that it is held out from. Only they are ever scored on it."""

    y: np.ndarray
    weights: np.ndarray
    held_out_pair: np.ndarray

    def first(self, rows: int) -> "Folds":
        weights = self.weights[:rows] / self.weights[:rows].mean()
        return Folds(self.y[:rows], weights, self.held_out_pair[:rows])

    @property
    def effective_rows(self) -> float:
        return float(self.weights.sum() ** 2 / np.square(self.weights).sum())

    def packed(self, targets: np.ndarray) -> Tensor:
        """What an `OutOfFoldLikelihood` takes as y."""
        columns = np.column_stack([targets, self.weights, self.held_out_pair])
        return torch.from_numpy(columns).float()


def make_folds(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, generator: np.random.Generator
) -> tuple[np.ndarray, Folds]:
    """The indices of the distinct rows, shuffled, and their folds.

    Copies of a row become one row with their summed weight, so that upsampled rows cannot leak into
    the held-out scores. The result does not depend on the order of the rows.
    """
    order = np.lexsort((y, *x.T))
    same = np.ones(len(y) - 1, bool)
    for column in (y, *x.T):
        values = column[order]
        same &= (values[1:] == values[:-1]) | (np.isnan(values[1:]) & np.isnan(values[:-1]))
    starts = np.flatnonzero(np.r_[True, ~same])
    shuffle = generator.permutation(len(starts))
    rows, weights = order[starts][shuffle], np.add.reduceat(weights[order], starts)[shuffle]

    held_out_pair = np.empty(len(rows), np.int64)  # dealt out in the order of the target
    held_out_pair[np.argsort(y[rows], kind="stable")] = np.resize(
        generator.permutation(len(PAIRS)), len(rows)
    )
    return rows, Folds(y[rows], weights / weights.mean(), held_out_pair)


class OutOfFoldLikelihood(Likelihood):
    """Draws are (S, B, members, outputs), and y is `Folds.packed`. Each pair of a row and a member
    is one row of `base`, with no weight if the row is held out from the member."""

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base.float()
        self._shares = torch.ones(len(PAIRS), MEMBERS).float().scatter_(1, PAIRS, 0) / (MEMBERS - 2)

    def _targets(self, name: str, y: Any, draws: Tensor) -> Tensor:
        return y

    def forward(self, draws: Tensor, y: Tensor) -> Tensor:
        if isinstance(self.base, GaussianLikelihood):
            self.base.log_scale.data.clamp_(min=_LEAST_LOG_SCALE)
        target, weight, pair = y.unbind(1)
        weights = (self._shares[pair.long()] * (weight / len(y))[:, None]).flatten()
        targets = target.repeat_interleave(MEMBERS)
        return self.base._weighted_sum(draws.flatten(1, 2), targets, weights)

    def predictive(self, draws: Tensor, log_weights: Tensor | None = None) -> Any:
        raise TypeError("an ensemble is scored on its own held-out rows; pass no validation")


class ResidualScaleLoss(nn.Module):
    """The output is the log scale of a residual, as a Student t with 4 degrees of freedom."""

    def _weighted_sum(self, draws: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        log_scale = draws.squeeze(2)
        terms = log_scale + 2.5 * F.softplus(2 * ((y.abs() / 2 + 1e-4).log() - log_scale))
        return (terms * weights).sum() / len(draws)
