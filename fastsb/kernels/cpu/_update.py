"""The optimiser's step, as one call. It writes through addresses, so parameters are contiguous."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastsb.kernels.arguments import ParamState, UpdateRule
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import address, recycle_gradient
from fastsb.kernels.cpu._threads import get_num_threads


def _describe(state: ParamState, group: int) -> tuple[object, ...]:
    """Return the fields of Optimizer::State in csrc/bindings.cpp."""
    size, slices = state.param.numel(), state.steps.numel()
    return (
        address(state.moments[0], size),
        address(state.moments[-1], size),
        address(state.steps, slices, torch.int64),
        (slices, size // max(slices, 1)),
        state.lr_multiplier,
        state.weight_decay,
        group,
        state.shows_depth,
    )


class Update:
    def __init__(self, groups: list[list[ParamState]], rule: UpdateRule) -> None:
        self._groups = groups  # The kernel has only their addresses, so this keeps them alive.
        states = [(state, i) for i, group in enumerate(groups) for state in group]
        self.parameters = [state.param for state, _ in states]
        self._sizes = [param.numel() for param in self.parameters]
        self._stacks = [
            (i, group)
            for i, (state, group) in enumerate(states)
            if len(state.steps) > 1 and state.param.dim() > 2
        ]
        self._kernel = native.Optimizer([_describe(*state) for state in states], **rule._asdict())

    def _addresses(self, tensors: list) -> list[int]:
        return [*map(address, tensors, self._sizes)]

    def __call__(self, lr: float | Tensor, loss: Tensor) -> None:
        if not math.isfinite(loss.item()):
            return
        grads = [p.grad for p in self.parameters]
        grads = [g if g is None or not g.is_sparse else g.to_dense() for g in grads]
        grads = [g if g is None else g.contiguous() for g in grads]
        arrays = self._addresses(self.parameters), self._addresses(grads)
        reached = self._kernel.step(*arrays, float(lr), get_num_threads())
        for i, group in self._stacks:
            if (grad := grads[i]) is not None:
                recycle_gradient(self.parameters[i], grad, reached[group])

    def operands(self, gradients: dict[Tensor, Tensor]) -> tuple[object, list[int], list[int]]:
        """Return the kernel with the addresses of its parameters and of their gradients."""
        grads = [gradients.get(parameter) for parameter in self.parameters]
        return self._kernel, self._addresses(self.parameters), self._addresses(grads)

    def bind(self, gradients: dict[Tensor, Tensor]) -> Callable[[float], None]:
        """Return step(lr) for gradients that always lie in the same memory.

        They are checked only here.
        """
        held = [p.detach() for p in self.parameters], [gradients.get(p) for p in self.parameters]
        arrays = [self._addresses(tensors) for tensors in held]

        def step(lr: float, _held: object = held) -> None:
            self._kernel.step(*arrays, lr, get_num_threads())

        return step
