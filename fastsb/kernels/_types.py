"""Arguments that every backend takes."""

from typing import NamedTuple

from torch import Tensor

RunningStats = tuple[Tensor, Tensor, Tensor]  # mean, variance, count


class StackOptions(NamedTuple):
    norm: bool
    fixed_stats: bool  # normalise by the running statistics, and leave them as they are
    cutoff: float  # negative keeps every mask
    slope: float


class UpdateRule(NamedTuple):
    lr: float
    weight_decay: float
    beta1: float  # SGD's momentum
    beta2: float
    eps: float
