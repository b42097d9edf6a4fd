"""AdamW and SGD that update only the layers that a step reached."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastsb.kernels import _gpu, cpu, reference
from fastsb.kernels._selection import kernels_for
from fastsb.kernels._types import UpdateRule
from fastsb.nn._sticks import find_variational
from fastsb.nn._units import Units

_BETAS, _EPSILON = (0.9, 0.999), 1e-8


class _Slot(NamedTuple):
    name: str
    param: Tensor
    state: tuple[Tensor, ...]  # the step count of each slice, then the moments
    decays: bool
    kernels: Any


def _witnesses(stack: list[_Slot]) -> list[_Slot]:
    """The per-unit gradients tell the depth at a fraction of the cost of reading dW."""
    return [slot for slot in stack if not slot.decays] or stack


class LayerwiseOptimizer:
    """A packed parameter has a step count for each layer; layers past the last one with a gradient
    keep their weights, moments and counts. Reading that depth from the gradients makes it the
    maximum over whatever was added into them: samples, accumulation steps or processes.

    Weight decay applies to matrices and filters, not to biases, gains, sticks or noise scales.
    Parameters that the Triton kernels can take are updated together, with no wait for the GPU.
    """

    def __init__(self, root: nn.Module, kind: str, weight_decay: float, momentum: float) -> None:
        self._kind, self._weight_decay = kind, weight_decay
        self._betas = _BETAS if kind == "adamw" else (momentum, 0.0)
        self._stacks: list[list[_Slot]] = []
        self._plain: list[_Slot] = []
        self._spares: list[Tensor] = []
        self._paces = {p: pace for m in find_variational(root) for p, pace in m.paces().items()}
        names = {p: name for name, p in root.named_parameters() if p.requires_grad}
        for module in root.modules():
            packed = isinstance(module, Units) and module.packed
            own = [p for p in module.parameters(recurse=False) if p in names]
            slots = [self._slot(names.pop(p), p, packed) for p in own]
            if packed and slots:
                self._stacks.append(slots)
            else:
                self._plain += slots
        self._slots = [*self._plain, *(slot for stack in self._stacks for slot in stack)]
        self.parameters = [slot.param for slot in self._slots]
        self._together = self._join()
        self.on_device = self._together is not None and not (self._plain or self._stacks)
        self._drop_gradients()

    def _join(self) -> Any:
        """Takes the slots that Triton can update out of `_plain` and `_stacks`."""

        def fits(*slots: _Slot) -> bool:
            device = self.parameters[0].device
            return all(s.kernels is _gpu.kernels and s.param.device == device for s in slots)

        def describe(slot: _Slot, witness: bool) -> Any:
            pace, decay = self._paces.get(slot.param, 1.0), self._weight_decay * slot.decays
            return _gpu.kernels.Slot(slot.param, slot.state, float(pace), decay, witness)

        def elsewhere(slot: _Slot) -> _Slot:
            return slot if slot.kernels is cpu else slot._replace(kernels=reference)

        groups = [[describe(slot, False)] for slot in self._plain if fits(slot)]
        for stack in (stack for stack in self._stacks if fits(*stack)):
            witnesses = {slot.name for slot in _witnesses(stack)}
            groups.append([describe(slot, slot.name in witnesses) for slot in stack])
        self._plain = [elsewhere(slot) for slot in self._plain if not fits(slot)]
        self._stacks = [[*map(elsewhere, stack)] for stack in self._stacks if not fits(*stack)]
        if not groups:
            return None
        return _gpu.kernels.Update(groups, self._kind == "adamw", *self._betas, _EPSILON)

    def _slot(self, name: str, param: Tensor, packed: bool) -> _Slot:
        steps = param.new_zeros(len(param) if packed else 1, dtype=torch.int64)
        dtype = torch.promote_types(param.dtype, torch.float32)
        moments = [
            param.new_zeros(param.shape, dtype=dtype) for _ in range(1 + (self._kind == "adamw"))
        ]
        kernels = kernels_for(param) if param.is_contiguous() else reference
        decays = param.dim() - packed >= 2 and param not in self._paces
        return _Slot(name, param, (steps, *moments), decays, kernels)

    def _drop_gradients(self) -> None:
        for param in self.parameters:
            param.grad = None

    def _update(self, slots: Iterable[_Slot], layers: int, rules: list[UpdateRule]) -> None:
        for _, param, state, decays, kernels in slots:
            if (grad := param.grad) is not None:
                grad = grad.to_dense() if grad.is_sparse else grad
                rule = rules[decays]
                if self._paces and (pace := self._paces.get(param, 1)) != 1:
                    rule = rule._replace(lr=pace * rule.lr)
                getattr(kernels, self._kind)(param, grad, state, layers, rule)

    def step(self, lr: float) -> None:
        """Applies the gradients, and uses them up."""
        if self._together is not None:
            rate = self.parameters[0].new_full((), lr, dtype=torch.float32)
            self._together(rate, rate)
        rules = [UpdateRule(lr, d, *self._betas, _EPSILON) for d in (0.0, self._weight_decay)]
        self._update(self._plain, 1, rules)
        self._spares = []
        for slots in self._stacks:
            witnesses = _witnesses(slots)
            depths = [s.kernels.reached(g) for s in witnesses if (g := s.param.grad) is not None]
            layers = max(depths, default=0)
            self._update(slots, layers, rules)
            for _, param, _, decays, kernels in slots:
                if decays and kernels is cpu and (grad := param.grad) is not None:
                    grad[:layers].zero_()
                    cpu.recycle(param, grad)
                    self._spares.append(grad)
        self._drop_gradients()
        torch.autograd.graph.increment_version(self.parameters)

    def step_on_device(self, lr: Tensor, loss: Tensor) -> None:
        """`step`, if `on_device`. It never waits, and changes nothing unless `loss` is finite."""
        self._together(lr, loss)
        self._drop_gradients()
        torch.autograd.graph.increment_version(self.parameters)

    def tensors(self) -> dict[str, Tensor]:
        """The state itself, by name: read it to save, and copy into it to resume."""
        return {f"{s.name}.{i}": value for s in self._slots for i, value in enumerate(s.state)}
