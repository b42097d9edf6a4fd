"""The predictive distribution of a regression."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fastsb import _checks
from fastsb.functional import at_least_float32, mixture_interval
from fastsb.nn import Draws, Inputs
from fastsb.training._predictive import log_shares, rows_per_block, targets_like

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_HERMITE_NODES = 24
_GRID_STEP = 0.5  # The trapezoid rule's steps are at most this much of the smallest scale.
# The grid's number of nodes is rounded up to a multiple of this, so that many rows share a grid.
_GRID_MULTIPLE = 8
_MOST_GRID_NODES = 4096
_LEAST_EXPONENT = -60.0  # Lower exponents add nothing to a sum, and subnormal numbers are slow.


def normal_log_prob(standardised: Tensor, log_scale: Tensor | float) -> Tensor:
    return -0.5 * standardised**2 - log_scale - _LOG_SQRT_2PI


class _Columns(NamedTuple):
    """N mixtures of C components, in float32 at least."""

    means: Tensor  # (C, N)
    scales: Tensor  # (C, N), (1, N) or (1, 1)
    log_weights: Tensor  # (C, 1)

    def take(self, columns: slice | Tensor) -> Self:
        scales = self.scales if self.scales.shape[1] == 1 else self.scales[:, columns]
        return self._replace(means=self.means[:, columns], scales=scales)

    def average(self, values: Tensor) -> Tensor:
        """Reduce the components, which are the last axis but one."""
        return (self.log_weights.exp() * values).sum(-2)

    def in_blocks(self, function: Callable[..., Tensor], *more: Tensor, nodes: int = 1) -> Tensor:
        """Return function(columns, *more) for blocks of the columns and of each (N,) in `more`."""
        count, columns = self.means.shape
        size = rows_per_block(count * nodes, self.means)
        blocks = (slice(start, start + size) for start in range(0, max(columns, 1), size))
        return torch.cat([function(self.take(b), *(t[b] for t in more)) for b in blocks])


def _mean(mixtures: _Columns) -> Tensor:
    return mixtures.average(mixtures.means)


def _stddev(mixtures: _Columns) -> Tensor:
    spread = mixtures.average((mixtures.means - _mean(mixtures)).square())
    scales = mixtures.scales
    return (spread + (scales[0] ** 2 if len(scales) == 1 else mixtures.average(scales**2))).sqrt()


def _log_prob(mixtures: _Columns, y: Tensor) -> Tensor:
    standardised = (y - mixtures.means) / mixtures.scales
    log_peaks = mixtures.log_weights - (mixtures.scales.log() + _LOG_SQRT_2PI)
    return torch.addcmul(log_peaks, standardised, standardised, value=-0.5).logsumexp(0)


def _cdf(mixtures: _Columns, y: Tensor) -> Tensor:
    """Return the distribution function at y.

    It uses erfc, which keeps its relative precision in the lower tail.
    """
    return 0.5 * mixtures.average(((mixtures.means - y) / (math.sqrt(2) * mixtures.scales)).erfc())


def _mean_entropy(mixtures: _Columns) -> Tensor:
    log_scales = mixtures.average(mixtures.scales.log()).expand(mixtures.means.shape[1])
    return log_scales + _LOG_SQRT_2PI + 0.5


def _grid_ends(mixtures: _Columns) -> tuple[_Columns, Tensor, Tensor]:
    """Return the mixtures about their first means and in their smallest scales, and their ends."""
    unit = mixtures.scales.amin(0)
    means, scales = (mixtures.means - mixtures.means[0]) / unit, mixtures.scales / unit
    # Further from its mean, a component has less mass than a rounding error.
    reach = scales * (math.sqrt(-2 * math.log(torch.finfo(means.dtype).eps)) + 0.35)
    low, high = (means - reach).amin(0), (means + reach).amax(0)
    return mixtures._replace(means=means, scales=scales), low, high


def _grid_nodes(mixtures: _Columns) -> Tensor:
    _, low, high = _grid_ends(mixtures)
    return ((high - low).detach() / (_GRID_STEP * _GRID_MULTIPLE)).ceil() * _GRID_MULTIPLE


def _information_on_grid(mixtures: _Columns, nodes: int) -> Tensor:
    """Return the mutual information, from the trapezoid rule.

    The trapezoid rule converges geometrically here, and all the components share its nodes.
    """
    mixtures, low, high = _grid_ends(mixtures)
    step = (high - low) / nodes
    y = low + step * (torch.arange(nodes, device=low.device)[:, None, None] + 0.5)
    standardised = (y - mixtures.means) / mixtures.scales
    log_peaks = mixtures.log_weights - (mixtures.scales.log() + _LOG_SQRT_2PI)
    exponents = torch.addcmul(log_peaks, standardised, standardised, value=-0.5)
    density = exponents.clamp(min=_LEAST_EXPONENT).exp().sum(1)
    return -(density * density.log()).sum(0) / density.sum(0) - _mean_entropy(mixtures)


def _information_by_component(mixtures: _Columns) -> Tensor:
    """Return the mutual information, from Gauss-Hermite quadrature.

    Each component gets a Gauss-Hermite rule of its own, which costs C times as much per node.
    """
    means, scales = mixtures.means, mixtures.scales.expand_as(mixtures.means)
    rule = np.polynomial.hermite_e.hermegauss(_HERMITE_NODES)
    nodes, weights = means.new_tensor(rule[0])[:, None, None], means.new_tensor(rule[1])[:, None]
    log_scales, divergences = scales.log(), []
    for mean, scale, log_scale in zip(means, scales, log_scales, strict=True):
        z = (mean - means + nodes * scale) / scales
        log_ratios = mixtures.log_weights + log_scale - log_scales + 0.5 * (nodes**2 - z**2)
        divergences.append(-(weights / weights.sum() * log_ratios.logsumexp(1)).sum(0))
    return mixtures.average(torch.stack(divergences))


def _mutual_information(mixtures: _Columns) -> Tensor:
    """Return each mixture's mutual information.

    The grid is the more exact rule where scales differ, so only the widest mixtures leave it.
    """
    information = 0 * mixtures.means[0]
    if len(mixtures.means) == 1:
        return information
    needed = mixtures.in_blocks(_grid_nodes)
    needed = torch.where(needed <= _MOST_GRID_NODES, needed, 0).long()
    for nodes in needed.unique().tolist():
        columns = (needed == nodes).nonzero()[:, 0]
        on_grid = functools.partial(_information_on_grid, nodes=nodes)
        rule = on_grid if nodes else _information_by_component
        information[columns] = mixtures.take(columns).in_blocks(rule, nodes=nodes or _HERMITE_NODES)
    return information.clamp(min=0)


class GaussianMixture:
    """For each row, a mixture of Normal(means[s], scale) over the sampled structures.

    `means` is (S, B), or (S, B, T) for T targets, and `scale` broadcasts to it. Results have the
    shape of `means[0]`, and describe each target by itself. The mixture is even unless it has
    normalised `log_weights` (S,).

    One that `predict` made holds equal samples once, until `means` is read or set.

    Examples:
        >>> mixture = fastsb.training.GaussianMixture(torch.tensor([[-1.0], [1.0]]), torch.ones(()))
        >>> mixture.interval(0.9)
        (tensor([-2.2845]), tensor([2.2845]))
    """

    _log_weights: Tensor | None = None
    _distinct: tuple[Draws, Tensor] | None = None  # These are the means and the scale.

    def __init__(self, means: Tensor, scale: Tensor, log_weights: Tensor | None = None) -> None:
        self.means, self.scale, self._log_weights = means, scale, log_weights

    @classmethod
    def _of_distinct(cls, means: Draws, scale: Tensor) -> Self:
        """Build the mixture from its distinct components.

        `scale` has the shape of the components, or else has no axis for them.
        """
        if not means.is_merged:
            return cls(means.components, scale)
        mixture = cls.__new__(cls)
        mixture._distinct = means, scale
        if scale.dim() < means.components.dim():
            mixture.scale = scale
        return mixture

    @functools.cached_property
    def means(self) -> Tensor:
        """Return the mean of each sample."""
        assert self._distinct is not None
        return self._distinct[0].expanded()

    @functools.cached_property
    def scale(self) -> Tensor:
        """Return the standard deviation of the noise."""
        assert self._distinct is not None
        return self._distinct[0]._replace(components=self._distinct[1]).expanded()

    def _components(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the means, the scale and the log weights.

        Once the user holds a tensor with a value for each sample, it counts, as it may be changed.
        """
        if self._distinct is not None and "means" not in vars(self):
            draws, scale = self._distinct
            if "scale" not in vars(self):
                return draws.components, scale, draws.log_weights()
            if self.scale.dim() < draws.components.dim():
                return draws.components, self.scale, draws.log_weights()
        return self.means, self.scale, self._log_weights

    def _columns(self) -> tuple[_Columns, Tensor]:
        """Return the mixtures, and a tensor that has the shape and dtype of the results."""
        means, scale, log_weights = self._components()
        flat = at_least_float32(means).reshape(len(means), means[0].numel())
        scales = torch.as_tensor(scale).to(flat)
        if scales.numel() == 1:
            scales = scales.view(1, 1)
        else:
            count = len(means) if scales.dim() == means.dim() and len(scales) > 1 else 1
            scales = scales.expand(count, *means.shape[1:]).reshape(count, flat.shape[1])
        return _Columns(flat, scales, log_shares(log_weights, flat)), means[0]

    def _evaluate(self, function: Callable[..., Tensor], *targets: Inputs) -> Tensor:
        mixtures, like = self._columns()
        values = mixtures.in_blocks(function, *(targets_like(y, like).flatten() for y in targets))
        return values.view(like.shape).to(like.dtype)

    @property
    def mean(self) -> Tensor:
        """Return the prediction, which is the average over the structures."""
        means, _, log_weights = self._components()
        if log_weights is None:
            return means.mean(0)
        return self._evaluate(_mean)

    @property
    def stddev(self) -> Tensor:
        """Return the standard deviation due to the structures and the noise together."""
        return self._evaluate(_stddev)

    def log_prob(self, y: Inputs) -> Tensor:
        """Return the logarithm of the mixture's density at y."""
        return self._evaluate(_log_prob, y)

    def cdf(self, y: Inputs) -> Tensor:
        """Return the probability that the target is at most y."""
        return self._evaluate(_cdf, y)

    def mutual_information(self) -> Tensor:
        """Return the part of the entropy that comes from the structures' disagreement, by
        quadrature.
        """
        mixtures, like = self._columns()
        return _mutual_information(mixtures).view(like.shape).to(like.dtype)

    def entropy(self) -> Tensor:
        """Return the differential entropy."""
        return self._evaluate(_mean_entropy) + self.mutual_information()

    def interval(self, confidence_level: float = 0.9) -> tuple[Tensor, Tensor]:
        """Return the lower and upper ends of the central interval."""
        level = _checks.number("confidence_level", confidence_level, 0.0, 1.0)
        (means, scales, log_weights), like = self._columns()
        ends = mixture_interval(means, scales, log_weights[:, 0].exp(), (1 - level) / 2)
        lower, upper = (end.view(like.shape).to(like.dtype) for end in ends)
        return lower, upper
