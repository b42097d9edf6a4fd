"""This module models the shape of a regression's target, beyond its mean and its noise."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastsb.estimators._bins import Bins
from fastsb.estimators._shapes import Histogram, RemoteValues


def constants(*values: float) -> Tensor:
    """Return a float64 vector. ONNX would round the same numbers to float32 as scalars."""
    return torch.from_numpy(np.array(values, np.float64))


@dataclass(frozen=True)
class TargetModel:
    """A target model holds what a regressor has learned of its target's distribution.

    If every field has its default, a row's distribution is the noise model's skewed t.

    Attributes:
        ends: The body of the distribution stays within these, in the target's units.
        familiar: The least and the greatest standardised prediction of a held-out row, and a
            margin. Beyond that margin, the inputs call for a value that training never had, and
            so neither that end nor the bins apply.
        gain, offset: Two numbers that correct the standardised prediction, so that the totals add
            up.
        atoms: The values that have a probability of their own.
        histogram: If there is one, it is the shape of the errors in place of the t.
        remote_share: The probability of a `remote` value, unless networks predict it.
    """

    ends: tuple[float, float] = (-math.inf, math.inf)
    familiar: tuple[float, float, float] = (-math.inf, math.inf, 1.0)
    gain: float = 1.0
    offset: float = 0.0
    atoms: tuple[float, ...] = ()
    histogram: Histogram | None = None
    bins: Bins | None = None
    remote: RemoteValues | None = None
    remote_share: float = 0.0

    def familiarity(self, mean: Tensor) -> Tensor:
        """Return the weights (2, rows) of the sides, which fall from 1 to 0 across the margin."""
        least, most, margin = self.familiar
        limits, slopes = (
            constants(least - margin, most + margin),
            constants(1 / margin, -1 / margin),
        )
        return ((mean - limits[:, None]) * slopes[:, None]).clamp(0, 1)
