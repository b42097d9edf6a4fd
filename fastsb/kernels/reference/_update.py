"""AdamW and SGD, one parameter at a time, with a step count for each of its slices."""

import math

import torch
from torch import Tensor

from fastsb.kernels.arguments import ParamState, UpdateRule


class Update:
    """Applies one optimiser step. Every backend has an `Update` with this constructor and call.

    A group is updated up to the last slice in which a parameter that `shows_depth` has a gradient.
    A group without such a parameter is updated wholly. Nothing changes if the loss is not finite.
    """

    def __init__(self, groups: list[list[ParamState]], rule: UpdateRule) -> None:
        self.rule = rule
        self._groups = [(group, [s.param for s in group if s.shows_depth]) for group in groups]

    def reached(self, grad: Tensor) -> int:
        """Return the number of leading slices that hold every non-zero gradient."""
        touched = grad.flatten(1).ne(0).any(1).nonzero()
        return int(touched[-1]) + 1 if len(touched) else 0

    @torch.no_grad()
    def apply(self, state: ParamState, grad: Tensor, layers: int, lr: float) -> None:
        """Update the first `layers` slices."""
        adam, beta1, beta2, eps = self.rule
        whole = len(state.steps) == 1
        p, g, m, v = (
            (t[None] if whole else t)[:layers]
            for t in (state.param, grad, state.moments[0], state.moments[-1])
        )
        step = state.steps[:layers].add_(1).double().reshape(layers, *[1] * (p.dim() - 1))
        if not adam:
            p.sub_(m.mul_(beta1).add_(g.add(p, alpha=state.weight_decay)), alpha=lr)
            return
        m.lerp_(g.to(m.dtype), 1 - beta1)
        v.mul_(beta2).addcmul_(g, g, value=1 - beta2)
        scale = (v / (1 - beta2**step).to(v.dtype)).sqrt() + eps
        p.mul_(1 - lr * state.weight_decay)
        p.sub_(m * (lr / (1 - beta1**step)).to(m.dtype) / scale)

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
