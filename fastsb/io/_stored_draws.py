"""A model that repeats the draws of one call, so that an exported graph has them as constants."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fastsb.models.baselines import FiniteMixture, FixedStack, ScaledLayer
from fastsb.nn import AdaptiveDepth, GatedLayer, PackedStack, Sticks, find_variational

# The methods whose results decide what a call computes.
_DECIDING = {Sticks: ["forward"], AdaptiveDepth: ["_plan"], GatedLayer: ["_seed", "_draw"]}


class _Tape:
    """Stands for a method: it records the results, and once `position` is set returns those."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method, self.results, self.position = method, list[Any](), -1

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self.position < 0:
            self.results.append(self._method(*arguments, **keywords))
            return self.results[-1]
        self.position += 1
        return self.results[self.position - 1]


def check_storable_draws(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FiniteMixture | FixedStack | ScaledLayer):
            raise TypeError(
                f"num_samples stores the draws of adaptive stacks and SB-LWTA layers, got a "
                f"{type(module).__name__}, one of the baselines; leave it out"
            )


class StoredDraws:
    """Changes `model`, a copy. Call it once, then `freeze`, and then `rewind` before each call."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._tapes = model, list[_Tape]()
        for kind, names in _DECIDING.items():
            for module in find_variational(model, kind):
                for name in names:
                    self._tapes.append(tape := _Tape(getattr(module, name)))
                    setattr(module, name, tape)

    @torch.no_grad()
    def freeze(self) -> None:
        """Drops the packed layers that no stored draw reaches."""
        stacks = find_variational(self._model, PackedStack)
        for stack in stacks:
            draws = stack.sticks.forward.results
            shared = sum(other.sticks is stack.sticks for other in stacks) > 1
            if not draws or shared:
                continue
            live = torch.cat(draws).gt(stack.cutoff or 0).any(2).any(0).tolist()
            depth = max([1 + stack.mask_input, *(k + 1 for k, used in enumerate(live) if used)])
            draws[:] = [masks[:, :depth].contiguous() for masks in draws]
            for tensor in (*stack.parameters(recurse=False), *stack.buffers(recurse=False)):
                tensor.data = tensor[: depth - stack.mask_input].clone()

    def rewind(self) -> None:
        for tape in self._tapes:
            tape.position = 0
