"""Fits the size and the shape of a regression's errors to held-out residuals."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from torch import Tensor

from fastsb._metrics import LEVEL, moments
from fastsb.estimators._folds import FEW_ROWS, effective_rows
from fastsb.estimators._network import MEMBERS
from fastsb.estimators._shapes import Shape, SkewedStudentT, central_interval

_TINY, _FITTED_ROWS = 1e-7, 20_000
_LEAST_REACH = 0.01  # A very skewed shape may have its mean outside its interval.
_MIN_GAIN_NATS = 2.0  # A noise that varies between rows must gain this much log-likelihood.


@dataclass(frozen=True)
class NoiseModel:
    """In units of the target's standard deviation, a row's predictive variance is the sum of

    model = model_scale² x the variance between the networks, and
    noise = (noise_scale exp(slope g))², where g is the noise networks' output, held within
    `lowest` and `highest`. The noise is raised until the sum is at least `floor`².
    """

    model_scale: float
    noise_scale: float
    slope: float
    lowest: float
    highest: float
    floor: float
    df: float
    skew: float

    @property
    def shape(self) -> SkewedStudentT:
        return SkewedStudentT(self.df, self.skew)

    def stds(self, spread: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        """Return the standard deviations of the model and of the noise.

        `spread` is the variance between the networks.
        """
        model = self.model_scale * spread.sqrt()
        noise = self.noise_scale * (self.slope * g.clamp(self.lowest, self.highest)).exp()
        return model, torch.maximum(noise, (self.floor**2 - model**2).clamp(min=0).sqrt())

    def std(self, spread: Tensor, g: Tensor) -> np.ndarray:
        return torch.hypot(*self.stds(spread, g)).numpy()

    def scaled(self, factor: float) -> "NoiseModel":
        model, noise = factor * self.model_scale, factor * self.noise_scale
        return replace(self, model_scale=model, noise_scale=noise)


def grid_step(y: np.ndarray) -> float:
    """Return the usual gap between the target's values if they repeat, as counts and grades do, and
    otherwise 0.
    """
    values = np.unique(y)
    return float(np.median(np.diff(values))) if 1 < len(values) <= len(y) / 2 else 0.0


def weighted_quantile(values: np.ndarray, weights: np.ndarray, level: ArrayLike) -> np.ndarray:
    """Return the least value with at least that share of the weight at or below it.

    `np.quantile` takes weights only from NumPy 2.0 on.
    """
    order = np.argsort(values)
    order = order[weights[order] > 0]
    cumulative = np.cumsum(weights[order], dtype=np.float64)
    return values[order][np.searchsorted(cumulative / cumulative[-1], np.minimum(level, 1))]


def reach(residuals: np.ndarray, shape: Shape) -> np.ndarray:
    """Return the standard deviation with which the central interval would just hold each
    residual.
    """
    lower, upper = central_interval(shape, LEVEL)
    return np.maximum(residuals / min(lower, -_LEAST_REACH), residuals / max(upper, _LEAST_REACH))


def conformal_level(weights: np.ndarray, groups: np.ndarray | None = None) -> float:
    """Return the share of these rows that an interval must hold.

    It is limited, since a few groups would call for all of them.
    """
    rows = effective_rows(weights)
    return LEVEL * (1 + 1 / min(rows, max(effective_rows(weights, groups), FEW_ROWS)))


def _maximum_likelihood(
    residuals: np.ndarray, spread: Tensor, g: Tensor, weights: np.ndarray, step: float
) -> NoiseModel:
    """Fit the noise by maximum likelihood under weak priors.

    It varies between rows only if that fits clearly better.
    """
    size = max(math.sqrt(np.average(residuals**2, weights=weights)), _TINY)
    lowest, highest = np.quantile(g.numpy(), [0.005, 0.995]).tolist()

    def build(p: np.ndarray) -> NoiseModel:
        shape = SkewedStudentT(1 / float(p[2]), math.exp(p[3]))
        # No density may exceed that of a certain guess spread over one step of the target's grid,
        # unless the errors are so far below a step that this would only widen every interval.
        floor = max(shape.peak * min(step, 2 * size), _TINY)
        return NoiseModel(
            model_scale=math.exp(p[0]),
            noise_scale=size * math.exp(p[1]),
            slope=float(p[4]),
            lowest=lowest,
            highest=highest,
            floor=floor,
            df=shape.df,
            skew=shape.skew,
        )

    def cost(p: np.ndarray) -> float:
        noise = build(p)
        std = noise.std(spread, g)
        prior = (p[0] + 0.3) ** 2 * 2 + p[1] ** 2 / 2 + p[3] ** 2 * 10
        return (prior - weights @ (noise.shape.logpdf(residuals / std) - np.log(std))) / len(std)

    bounds = [(-0.5 * math.log(MEMBERS), 0.7), (-6, 2), (0.005, 1 / 3), (-1, 1)]
    flat = minimize(cost, [-0.3, -0.2, 0.1, 0, 0], method="L-BFGS-B", bounds=[*bounds, (0, 0)])
    sloped = minimize(cost, flat.x, method="L-BFGS-B", bounds=[*bounds, (0, 3)])
    return build(sloped.x if (flat.fun - sloped.fun) * len(residuals) > _MIN_GAIN_NATS else flat.x)


def fit_noise(
    residuals: np.ndarray,
    spread: Tensor,
    g: Tensor,
    weights: np.ndarray,
    step: float,
    *,
    members: int = MEMBERS,
    groups: np.ndarray | None = None,
) -> tuple[NoiseModel, NoiseModel]:
    """Return the noise model for the mean of a pair of members, and that for all the members.

    `residuals` is (2, rows).
    """
    mean, few = residuals.mean(0), slice(_FITTED_ROWS)
    noise = _maximum_likelihood(mean[few], spread[few], g[few], weights[few], step)
    needed, level = reach(mean, noise.shape), conformal_level(weights, groups)
    for _ in range(4):  # Only the floor makes more than one iteration necessary.
        factor = weighted_quantile(needed / noise.std(spread, g), weights, level)
        noise = noise.scaled(max(float(factor), 0.3))
    # The variance of the error is a + b / members. Absolute values measure it with less scatter.
    std = noise.std(spread, g)
    one, two = (np.abs(residuals) / std).mean(0) @ weights, np.abs(mean) / std @ weights
    ratio = 1 - (1 - 2 / members) * ((one / two) ** 2 - 1) if two else 1.0
    return noise, noise.scaled(math.sqrt(max(ratio, 2 / members)))


def target_moments(y: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    if y.min() == y.max():
        return float(y[0]), 1e-9 * (abs(float(y[0])) or 1.0)
    return moments(y, weights)
