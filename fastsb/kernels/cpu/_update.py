"""Launchers of the optimiser steps. They write through addresses, so parameters are contiguous."""

import torch
from torch import Tensor

from fastsb.kernels._host_update import HostUpdate
from fastsb.kernels._types import ParamState
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import address, recycle_gradient


class Update(HostUpdate):
    def reached(self, grad: Tensor) -> int:
        grad, size, layers = grad.contiguous(), grad.numel(), grad.shape[0]
        return native.reached(address(grad, size), layers, size // max(layers, 1))

    def apply(self, state: ParamState, grad: Tensor, layers: int, lr: float) -> None:
        param, steps, moments = state.param, state.steps, state.moments
        grad, size, slices = grad.contiguous(), param.numel(), steps.numel()
        arrays = [address(t, size) for t in (param, grad, moments[0], moments[-1])]
        (native.adamw if self.rule.adam else native.sgd)(
            arrays,
            address(steps, slices, torch.int64),
            (min(layers, slices), size // max(slices, 1)),
            (lr, state.weight_decay, self.rule.beta1, self.rule.beta2, self.rule.eps),
            torch.get_num_threads(),
        )
        if slices > 1 and param.dim() > 2:
            recycle_gradient(param, grad, layers)
