"""Launchers of the optimiser steps. They write through addresses, so parameters are contiguous."""

import torch
from torch import Tensor

from fastsb.kernels import reference
from fastsb.kernels.arguments import ParamState, UpdateRule
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import address, recycle_gradient


def _own_arrays(state: ParamState) -> tuple[int, int, list[int]]:
    """Sizes, and the addresses of the moments and counts. They never move, so one check does."""
    size, slices = state.param.numel(), state.steps.numel()
    moments = address(state.moments[0], size), address(state.moments[-1], size)
    return size, slices, [*moments, address(state.steps, slices, torch.int64)]


class Update(reference.Update):
    def __init__(self, groups: list[list[ParamState]], rule: UpdateRule) -> None:
        super().__init__(groups, rule)
        self._kernel = native.adamw if rule.adam else native.sgd
        self._own = {id(s): _own_arrays(s) for group in groups for s in group}

    def reached(self, grad: Tensor) -> int:
        grad, size, layers = grad.contiguous(), grad.numel(), grad.shape[0]
        return native.reached(address(grad, size), layers, size // max(layers, 1))

    def apply(self, state: ParamState, grad: Tensor, layers: int, lr: float) -> None:
        param, grad, (size, slices, own) = state.param, grad.contiguous(), self._own[id(state)]
        self._kernel(
            (address(param, size), address(grad, size), own[0], own[1]),
            own[2],
            (min(layers, slices), size // max(slices, 1)),
            (lr, state.weight_decay, self.rule.beta1, self.rule.beta2, self.rule.eps),
            torch.get_num_threads(),
        )
        if slices > 1 and param.dim() > 2:
            recycle_gradient(param, grad, layers)
