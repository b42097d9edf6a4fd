"""Arguments that every backend takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

StackInputs = Sequence[Any]  # h, masks, weight, and bias, gain and shift, which may be None
RunningStats = tuple[Tensor, Tensor, Tensor]  # mean, variance, count


class StackOptions(NamedTuple):
    norm: bool
    fixed_stats: bool  # normalise by the running statistics, and leave them as they are
    cutoff: float  # negative keeps every mask
    slope: float
    half: int = 0  # large products on a GPU may round to float16 (1) or bfloat16 (2)


class NoOptions(NamedTuple):
    pass


class MaskOptions(NamedTuple):
    axis: int  # of the units, counted from the front
    cutoff: float


class RelaxedOptions(NamedTuple):
    samples: int
    temperature: float
    hard: bool


class StructureOptions(NamedTuple):
    logs: bool  # the sticks are given as ln a and ln b
    width: int
    samples: int
    temperature: float
    hard: bool


class KLOptions(NamedTuple):
    logs: bool
    alpha: float
    beta: float
    weight: float | None  # of the sum over the sticks; None gives each stick's own


class UpdateRule(NamedTuple):
    lr: float
    weight_decay: float
    beta1: float  # SGD's momentum
    beta2: float
    eps: float


class GateOptions(NamedTuple):
    hard: bool


class GatedKLOptions(NamedTuple):
    weighted: bool  # each weight's KL counts by the probability of its gate


class CompeteOptions(NamedTuple):
    scaled: bool  # return ξ h, not ξ


class KumaraswamyOptions(NamedTuple):
    alpha: float
