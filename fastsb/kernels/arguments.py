"""What every backend takes: a named tuple for each operation, with its tensors first."""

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


class MaskResidual(NamedTuple):
    y: Tensor
    mask: Tensor
    h: Tensor
    axis: int  # of the units, counted from the front
    cutoff: float


class Relaxed(NamedTuple):
    logits: Tensor
    seed: Tensor
    samples: int
    temperature: float
    hard: bool


class Structure(NamedTuple):
    a: Tensor
    b: Tensor
    seed: Tensor
    logs: bool  # the sticks are given as ln a and ln b
    width: int
    samples: int
    temperature: float
    hard: bool


class BetaKL(NamedTuple):
    a: Tensor
    b: Tensor
    logs: bool
    alpha: float
    beta: float
    weight: float | None  # of the sum over the sticks; None gives each stick's own


class GaussianNLL(NamedTuple):
    draws: Tensor
    log_scale: Tensor
    y: Tensor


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


class GatedWeights(NamedTuple):
    mean: Tensor
    log_std: Tensor
    logits: Tensor
    temperature: Tensor
    seed: Tensor
    hard: bool


class GatedKL(NamedTuple):
    mean: Tensor
    log_std: Tensor
    logits: Tensor
    prior: Tensor  # (2, K): ln π and ln(1 - π)
    weighted: bool  # each weight's KL counts by the probability of its gate
    weight: float  # of the whole sum


class Kumaraswamy(NamedTuple):
    log_a: Tensor
    log_b: Tensor
    seed: Tensor
    alpha: float


class LayerKL(NamedTuple):
    mean: Tensor
    log_std: Tensor
    logits: Tensor
    log_a: Tensor
    log_b: Tensor
    seed: Tensor
    weighted: bool
    alpha: float
    weight: float

    def sticks(self) -> Kumaraswamy:
        return Kumaraswamy(self.log_a, self.log_b, self.seed, self.alpha)

    def given(self, prior: Tensor) -> GatedKL:
        return GatedKL(self.mean, self.log_std, self.logits, prior, self.weighted, self.weight)


class Compete(NamedTuple):
    h: Tensor
    temperature: Tensor
    kl_weight: Tensor
    seed: Tensor
    scaled: bool  # return ξ h, not ξ
    rows: int  # divides the KL


class Winners(NamedTuple):
    h: Tensor
