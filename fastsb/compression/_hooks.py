"""Applies gates to a user's model: on what a layer reads, and around a block."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from fastsb import _compat
from fastsb._structure import close_attention, open_attention
from fastsb.compression._groups import Group, removal
from fastsb.nn import copy_of

Arguments = tuple[tuple[Tensor, ...], dict[str, Tensor]]


class GateValues(Protocol):
    def values(self) -> Tensor:
        """Return this pass's gates, and a last one that is always 1: (rows or 1, units + 1)."""


def _for_rows(z: Tensor, x: Tensor, dim: int) -> Tensor:
    """Shape gates (rows or 1, channels or 1) to multiply axis `dim` of x, counted from the end."""
    if x.dim() <= -dim or (z.shape[0] != 1 and z.shape[0] != x.shape[0]):
        z = z[:1]  # x does not have the model's rows on its first axis.
    lead = [z.shape[0], *[1] * (x.dim() + dim - 1)] if x.dim() > -dim else []
    return z.to(x.dtype).view(*lead, z.shape[1], *[1] * (-dim - 1))


def _by_row(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Apply the function, row by row if the tensors are nested, as nn.TransformerEncoder makes them
    in eval().
    """
    if not tensors[0].is_nested:
        return function(*tensors)
    return torch.nested.as_nested_tensor([*map(function, *(t.unbind() for t in tensors))])


def channel_dim(layer: nn.Module) -> int:
    """Return the axis of the channels in a layer's input and output, counted from the end."""
    return 1 - cast(Tensor, layer.weight).dim()


@dataclass(eq=False)
class InputGate:
    gates: GateValues
    units: Tensor  # This holds the unit of each channel.
    first: int | None = None  # This is the first unit, if the units are known to be consecutive.
    _device_units: Tensor | None = None

    def __getstate__(self) -> dict[str, object]:
        """Leave out the device's copy, so that the pickle of a CPU model opens without a GPU."""
        return {"gates": self.gates, "units": self.units, "first": self.first}

    def _units_on(self, device: torch.device) -> Tensor:
        """Return the units there. A copy to a GPU blocks the host, so the last one is kept."""
        for units in (self.units, self._device_units):
            if units is not None and units.device == device:
                return units
        with torch.inference_mode(False):  # A later training pass saves the copy for its gradient.
            units = self.units.to(device)
        if not _compat.in_export():  # An export traces with tensors that have no values.
            self._device_units = units
        return units

    def __call__(
        self, layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]
    ) -> Arguments:
        z, dim = self.gates.values(), channel_dim(layer)
        if self.first is None:
            z = z.index_select(1, self._units_on(z.device))
        else:
            z = z.narrow(1, self.first, len(self.units))
        name = None if args else next(iter(kwargs))
        x = _by_row(lambda x: x * _for_rows(z, x, dim), args[0] if name is None else kwargs[name])
        return ((x, *args[1:]), kwargs) if name is None else (args, kwargs | {name: x})


@dataclass(eq=False)
class BlockGate:
    gates: GateValues
    unit: int

    def __call__(
        self, block: nn.Module, args: tuple[Tensor, ...], output: Tensor | tuple[Tensor, ...]
    ) -> Tensor | tuple[Tensor, ...]:
        z = self.gates.values()[:, self.unit, None]

        def mix(y: Tensor, h: Tensor) -> Tensor:
            return _for_rows(z, y, -1) * y + _for_rows(1 - z, y, -1) * h

        if isinstance(output, tuple):
            return _by_row(mix, output[0], args[0]), *output[1:]
        return _by_row(mix, output, args[0])


def units_read(groups: Sequence[Group]) -> dict[str, Tensor]:
    """Return the unit of each input channel by the layer's path. The last one is always open."""
    first, always_open, read = 0, sum(group.size for group in groups), dict[str, Tensor]()
    for group in groups:
        for path, units in group.reads.items():
            read[path] = torch.where(units < 0, read.get(path, always_open), first + units)
        first += group.size
    return read


def add_gates(model: nn.Module, groups: Sequence[Group], gates: GateValues) -> None:
    first = 0
    for group in groups:
        for unit, path in enumerate(group.blocks, first):
            model.get_submodule(path).register_forward_hook(BlockGate(gates, unit))
        first += group.size
    for path, units in units_read(groups).items():
        open_attention(model.get_submodule(path.rpartition(".")[0]))
        hook = InputGate(gates, units, int(units[0]) if (units.diff() == 1).all() else None)
        model.get_submodule(path).register_forward_pre_hook(hook, with_kwargs=True)


def remove_gates(model: nn.Module) -> None:
    for module in model.modules():
        _compat.remove_forward_hooks(module, (InputGate, BlockGate))
        close_attention(module)


def light_copy(model: nn.Module) -> nn.Module:
    """Return a copy that shares the tensors. Hooks and removals then leave the original alone."""
    return copy_of(model, [*model.parameters(), *model.buffers()])


def without_units(model: nn.Module, groups: Sequence[Group], kept: Iterable[Tensor]) -> nn.Module:
    """Remove the gates and the units that are not `kept`, in place."""
    remove_gates(model)
    return removal(model, groups, kept).apply(model)
