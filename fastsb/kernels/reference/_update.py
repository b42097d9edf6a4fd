"""AdamW and SGD on the first `layers` slices of a parameter, with a step count for each slice."""

import torch
from torch import Tensor

from fastsb.kernels._host_update import HostUpdate
from fastsb.kernels.arguments import ParamState


class Update(HostUpdate):
    def reached(self, grad: Tensor) -> int:
        touched = grad.flatten(1).ne(0).any(1).nonzero()
        return int(touched[-1]) + 1 if len(touched) else 0

    @torch.no_grad()
    def apply(self, state: ParamState, grad: Tensor, layers: int, lr: float) -> None:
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
