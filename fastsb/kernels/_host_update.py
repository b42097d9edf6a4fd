"""The optimiser's step, for the backends that take the parameters one at a time."""

import math
from abc import ABC, abstractmethod

from torch import Tensor

from fastsb.kernels.arguments import ParamState, UpdateRule


class HostUpdate(ABC):
    """Every backend has an `Update` with this constructor and call.

    A group is updated as far as the last slice in which a parameter that `shows_depth` has a
    gradient, or wholly if it has none such. Nothing changes if the loss is not finite.
    """

    def __init__(self, groups: list[list[ParamState]], rule: UpdateRule) -> None:
        self.rule = rule
        self._groups = [(group, [s.param for s in group if s.shows_depth]) for group in groups]

    @abstractmethod
    def reached(self, grad: Tensor) -> int:
        """The number of leading slices that hold every non-zero gradient."""

    @abstractmethod
    def apply(self, state: ParamState, grad: Tensor, layers: int, lr: float) -> None:
        """Updates the first `layers` slices."""

    def __call__(self, lr: float | Tensor, loss: Tensor) -> None:
        if not math.isfinite(loss.item()):
            return
        for group, sources in self._groups:
            layers = 1
            if sources:
                layers = max([0, *(self.reached(p.grad) for p in sources if p.grad is not None)])
            for state in group:
                if (grad := state.param.grad) is not None:
                    grad = grad.to_dense() if grad.is_sparse else grad
                    self.apply(state, grad, layers, float(lr) * state.lr_multiplier)
