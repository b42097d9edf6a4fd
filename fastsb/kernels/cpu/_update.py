"""Launchers of the optimiser steps. They write through addresses, so parameters are contiguous."""

from typing import Any

import torch
from torch import Tensor

from fastsb.kernels._types import UpdateRule
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import address


def reached(grad: Tensor) -> int:
    grad, size, layers = grad.contiguous(), grad.numel(), grad.shape[0]
    return native.reached(address(grad, size), layers, size // max(layers, 1))


def _step(
    kernel: Any,
    param: Tensor,
    grad: Tensor,
    state: tuple[Tensor, ...],
    layers: int,
    rule: UpdateRule,
) -> None:
    grad, size, slices = grad.contiguous(), param.numel(), state[0].numel()
    kernel(
        address(param, size),
        address(grad, size),
        address(state[1], size),
        address(state[-1], size),
        address(state[0], slices, torch.int64),
        min(layers, slices),
        size // max(slices, 1),
        *rule,
        torch.get_num_threads(),
    )


def adamw(
    param: Tensor, grad: Tensor, state: tuple[Tensor, ...], layers: int, rule: UpdateRule
) -> None:
    _step(native.adamw, param, grad, state, layers, rule)


def sgd(
    param: Tensor, grad: Tensor, state: tuple[Tensor, ...], layers: int, rule: UpdateRule
) -> None:
    _step(native.sgd, param, grad, state, layers, rule)
