"""Synthetic data."""

import numpy as np

from fastsb import _checks


def periodic_function(x: np.ndarray) -> np.ndarray:
    """The noiseless test function of K C et al. (2021), whose frequency rises with x.

    Args:
        x: Any shape, which the result has too.

    Examples:
        >>> x, y = fastsb.datasets.periodic(100)
        >>> noise = y - fastsb.datasets.periodic_function(x[:, 0])
    """
    return np.sin(6 * x) + 0.4 * x**2 - 0.1 * x**3 - x * np.cos(9 * np.sqrt(np.exp(x)))


def periodic(rows: int, *, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """x (rows, 1), uniform on [-2, 2], and y (rows,) with Gaussian noise of scale 0.1.

    Args:
        rows: The number of points.
        seed: Of x and the noise.

    Examples:
        >>> x, y = fastsb.datasets.periodic(100)
        >>> x.shape, y.shape
        ((100, 1), (100,))
    """
    rng = np.random.default_rng(_checks.seed(seed))
    x = rng.uniform(-2, 2, _checks.integer("rows", rows))
    return x[:, None], periodic_function(x) + rng.normal(0, 0.1, len(x))


def spirals(rows: int, degrees: float = 360, *, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """x (rows, 2) on two interleaved arms, and the arm y (rows,), 0 or 1.

    A point at angle t = degrees √u lies t radians from the centre, plus uniform noise on [0, 0.15).

    Args:
        rows: The number of points.
        degrees: How far each arm turns.
        seed: Of the points.

    Examples:
        >>> x, y = fastsb.datasets.spirals(100, degrees=720)
    """
    rng = np.random.default_rng(_checks.seed(seed))
    arm = np.arange(_checks.integer("rows", rows)) % 2
    t = np.radians(_checks.positive("degrees", degrees)) * np.sqrt(rng.uniform(size=len(arm)))
    angle = t + np.pi * arm
    x = t[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    return x + rng.uniform(0, 0.15, x.shape), arm
