"""Orders a group's units under the Gaussian posterior of the weights that read them.

That posterior's precision is the Hessian of the distance (K C et al. 2021, Theorem 1), here as the
product of the inputs' and the gradients' second moments. Conditioning it on some weights being zero
moves the others to make up for them. So a unit that others can predict is cheap, however large.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastsb.compression._calibrated._products import times_transposed
from fastsb.compression._calibrated._readers import Regression
from fastsb.compression._calibrated._statistics import Moments
from fastsb.compression._groups import Group

# The prior's precision is this share of the inputs' mean square, and more if positions are few.
_PRIOR, _PRIOR_OF_FEW = 0.01, 0.02
_EVEN_SHARE = 0.05  # This share of the gradients' moments is spread evenly over the outputs.
_REMOVED_PER_ROUND = 0.1


class Posterior:
    """The posterior over one reader's weights, for the inputs that belong to one group.

    Args:
        units: The unit of each input channel, or -1.
    """

    def __init__(self, regression: Regression, moments: Moments, units: Tensor) -> None:
        squares, weights = moments.inputs, regression.matrices()
        units = units[: len(units) // regression.groups].repeat_interleave(regression.taps)
        units = torch.cat([units, units.new_full([int(regression.has_constant)], -1)]).to(
            squares.device
        )
        is_used = squares.diagonal(0, 1, 2).any(0)  # A tap may only ever see zero padding.
        squares, weights, units = (
            squares[:, is_used][:, :, is_used],
            weights[..., is_used],
            units[is_used],
        )
        positions = moments.weight**2 / max(moments.squared_weight, 1e-30)
        share = _PRIOR + _PRIOR_OF_FEW * len(units) / max(positions, 1)
        factor = cholesky(squares, share * mean_square(squares, regression.has_constant))
        prunable_columns = (units >= 0).nonzero()[:, 0]
        self._covariance, self._units = torch.cholesky_inverse(factor), units[prunable_columns]
        self._covariance = self._covariance[:, prunable_columns][:, :, prunable_columns]
        effects = moments.gradients
        even = effects.diagonal(0, 1, 2).mean(1)
        root = cholesky((1 - _EVEN_SHARE) * effects, _EVEN_SHARE * even)
        self._weights = times_transposed(
            weights[..., prunable_columns].mT, root.mT
        )  # (groups, inputs, outputs)

    def losses(self, size: int) -> Tensor:
        """Return the distance that removing each unit alone would cause."""
        counts, result = self._units.bincount(minlength=size), self._weights.new_zeros(size)
        order = self._units.argsort(stable=True)
        for count in counts[counts > 0].unique().tolist():
            index = order[counts[self._units[order]] == count].view(-1, count)
            blocks, weights = (
                self._covariance[:, index[:, :, None], index[:, None]],
                self._weights[:, index],
            )
            if count == 1:
                unit_losses = weights.square().sum((2, 3)) / blocks[..., 0, 0].clamp(min=1e-30)
            else:
                unit_losses = _whitened(blocks, weights)[0].square().sum((2, 3))
            result[self._units[index[:, 0]]] = unit_losses.sum(0)
        return result

    def remove(self, is_removed: Tensor) -> float:
        """Condition on those units' weights being zero, and return the distance that this adds."""
        gone, rest = (
            mask.nonzero()[:, 0] for mask in (is_removed[self._units], ~is_removed[self._units])
        )
        if not len(gone):
            return 0.0
        rows = self._covariance[:, gone]
        change, shared = _whitened(rows[:, :, gone], self._weights[:, gone], rows[:, :, rest])
        self._weights = self._weights[:, rest].sub_(times_transposed(shared.mT, change.mT))
        self._covariance = self._covariance.index_select(1, rest).gather(
            2, rest.expand(len(rows), len(rest), -1)
        )
        self._covariance -= times_transposed(shared.mT, shared.mT)
        self._units = self._units[rest]
        return float(change.square().sum())


def mean_square(squares: Tensor, has_constant: bool) -> Tensor:
    """Return the mean square of each group's inputs, without the constant input."""
    diagonal = squares.diagonal(0, 1, 2)
    return diagonal[:, : max(diagonal.shape[1] - has_constant, 1)].mean(1)


def cholesky(matrices: Tensor, added: Tensor) -> Tensor:
    """Factor the matrices with a number added to each diagonal, or more if rounding needs it."""
    added = added.clamp(min=1e-20)
    for _ in range(12):
        shifted = matrices.clone()
        shifted.diagonal(0, -2, -1).add_(added[..., None])
        factor, failed = torch.linalg.cholesky_ex(shifted)
        if not failed.any():
            return factor
        added = (10 * added).maximum(1e-6 * matrices.diagonal(0, -2, -1).abs().amax(-1))
    raise ValueError(
        "the layers' inputs must be finite on the calibration rows, and are not; check the model's "
        "weights, and drop the rows that it cannot take"
    )


def _whitened(covariance: Tensor, *values: Tensor) -> list[Tensor]:
    factor = cholesky(covariance, covariance.new_zeros(covariance.shape[:-2]))
    return [torch.linalg.solve_triangular(factor, value, upper=False) for value in values]


def eliminate(group: Group, posteriors: Sequence[Posterior]) -> tuple[Tensor, Tensor]:
    """Return the units in the order of their removal, and the distance that each one adds."""
    left, order, added = torch.ones(group.size, dtype=torch.bool, device="cpu"), [], []
    while count := int(left.sum()):
        losses = torch.stack([posterior.losses(group.size).cpu() for posterior in posteriors]).sum(
            0
        )
        removed = min(max(math.floor(_REMOVED_PER_ROUND * count), group.step // 2, 1), count)
        units = losses.masked_fill(~left, math.inf).argsort(stable=True)[:removed]
        left[units] = False
        is_removed = torch.zeros_like(left).index_fill(0, units, True)
        total = sum(
            posterior.remove(is_removed.to(posterior._units.device)) for posterior in posteriors
        )
        positive_losses = losses[units].double() + 1e-30
        order.append(units)
        added.append(positive_losses * total / positive_losses.sum())
    return torch.cat(order), torch.cat(added)
