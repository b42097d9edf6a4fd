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
    adam: bool  # AdamW, or else SGD
    beta1: float  # SGD's momentum
    beta2: float
    eps: float


class ParamState(NamedTuple):
    """A parameter as an `Update` sees it. Its slices are a stack's layers, or else the whole."""

    param: Tensor
    steps: Tensor  # int64, a count for each slice
    moments: tuple[Tensor, ...]
    lr_multiplier: float
    weight_decay: float
    shows_depth: bool  # its gradient tells how many slices of its group a step reached


class GateOptions(NamedTuple):
    hard: bool


class GatedKLOptions(NamedTuple):
    weighted: bool  # each weight's KL counts by the probability of its gate


class CompeteOptions(NamedTuple):
    scaled: bool  # return ξ h, not ξ
    rows: int = 1  # divides the KL


class KumaraswamyOptions(NamedTuple):
    alpha: float


class LayerKLOptions(NamedTuple):
    weighted: bool  # as in `GatedKLOptions`
    alpha: float
    weight: float  # of the whole sum
