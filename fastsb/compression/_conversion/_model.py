"""A user's model with gates, which hooks apply: on what a layer reads, and around a block."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn

from fastsb import _compat
from fastsb.compression._conversion._gates import Gates
from fastsb.compression._conversion._groups import removal
from fastsb.nn import copy_of, row_tensors


@dataclass(frozen=True)
class ConversionReport:
    """What `convert` did; print it.

    Attributes:
        gated: The number of units in each group, by a label such as "the channels of conv1".
        left_alone: The reason for each group that has no gates.
    """

    gated: dict[str, int]
    left_alone: dict[str, str]

    def __str__(self) -> str:
        parts: dict[str, Any] = {"gated": self.gated, "left alone": self.left_alone}
        tables = (
            tabulate(rows.items(), [name, ""], "plain") for name, rows in parts.items() if rows
        )
        return "\n\n".join(tables)


def _for_rows(z: Tensor, x: Tensor, dim: int) -> Tensor:
    """Gates (rows or 1, channels or 1), to multiply axis `dim` of x, counted from the end."""
    if x.dim() <= -dim or (z.shape[0] != 1 and z.shape[0] != x.shape[0]):
        z = z[:1]  # x does not have the model's rows on its first axis
    lead = [z.shape[0], *[1] * (x.dim() + dim - 1)] if x.dim() > -dim else []
    return z.to(x.dtype).view(*lead, z.shape[1], *[1] * (-dim - 1))


def _by_row(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """In eval(), nn.TransformerEncoder packs padded rows in nested tensors."""
    if not tensors[0].is_nested:
        return function(*tensors)
    return torch.nested.as_nested_tensor([*map(function, *(t.unbind() for t in tensors))])


@dataclass(eq=False)
class _InputGate:
    gates: Gates
    units: Tensor  # of each channel
    first: int | None = None  # It is the first unit, if they are known to be consecutive.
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

    def __call__(self, layer: Any, args: Any, kwargs: Any) -> Any:
        z, dim = self.gates.values(), 1 - layer.weight.dim()
        if self.first is None:
            z = z.index_select(1, self._units_on(z.device))
        else:
            z = z.narrow(1, self.first, len(self.units))
        x = _by_row(lambda x: x * _for_rows(z, x, dim), args[0] if args else kwargs["input"])
        return ((x, *args[1:]), kwargs) if args else (args, kwargs | {"input": x})


@dataclass(eq=False)
class _BlockGate:
    gates: Gates
    unit: int

    def __call__(self, block: nn.Module, args: Any, output: Any) -> Any:
        z = self.gates.values()[:, self.unit, None]

        def mix(y: Tensor, h: Tensor) -> Tensor:
            return _for_rows(z, y, -1) * y + _for_rows(1 - z, y, -1) * h

        if isinstance(output, tuple):
            return _by_row(mix, output[0], args[0]), *output[1:]
        return _by_row(mix, output, args[0])


def _add_hooks(model: nn.Module, gates: Gates) -> None:
    first, always_open, read = 0, len(gates.scores), dict[str, Tensor]()
    for group in gates.groups:
        for (path, side), units in group.axes.items():
            if side == "in":
                read[path] = torch.where(units < 0, read.get(path, always_open), first + units)
        for unit, path in enumerate(group.blocks, first):
            model.get_submodule(path).register_forward_hook(_BlockGate(gates, unit))
        first += group.size
    for path, units in read.items():
        hook = _InputGate(gates, units, int(units[0]) if (units.diff() == 1).all() else None)
        model.get_submodule(path).register_forward_pre_hook(hook, with_kwargs=True)


class GatedModel(nn.Module):
    """What `fastsb.convert` returns. Call it as you did the model, whose attributes it passes on.

    Attributes:
        model: The copy of your model.
        report: What has gates, and what was left alone and why.
    """

    def __init__(
        self, model: nn.Module, gates: Gates, report: ConversionReport, original: nn.Module
    ) -> None:
        super().__init__()
        self.model, self.gates, self.report = model, gates, report
        self.training = gates.training = model.training
        self._reference = (original,)  # for `compress`; a tuple keeps it out of the state_dict
        _add_hooks(model, gates)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "model" or name.startswith("_"):
                raise
            return getattr(self.model, name)

    @property
    def flops_kept(self) -> float:
        """The share of the example's FLOPs that the open gates use."""
        return self.gates.flops_kept()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.gates.training:
            tensors = row_tensors((args, kwargs))
            self.gates.draw(max(len(tensors[0]), 1) if tensors else 1)
        return self.model(*args, **kwargs)

    def _pruned(self, threshold: float | None) -> nn.Module:
        """The user's own class, without hooks or the units that score below the threshold."""
        model = copy_of(self.model, shared=[self.gates])
        for module in model.modules():
            _compat.remove_forward_hooks(module, (_InputGate, _BlockGate))
        return removal(self.gates.groups, self.gates.by_group(self.gates.kept(threshold))).apply(
            model
        )
