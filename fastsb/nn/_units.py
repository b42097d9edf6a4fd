"""The parameters and running statistics of masked residual layers."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastsb import _checks

# New layers start close to the identity. At full strength they are noise, and the sticks close on
# them before they have learned anything.
_INITIAL_GAIN = 0.1


class Units(nn.Module):
    """`units` is (M,) for one layer or (L, M) for a stack; each unit has `fan_in` weights."""

    bias: Tensor | None
    gain: Tensor | None
    shift: Tensor | None

    def __init__(
        self,
        units: tuple[int, ...],
        fan_in: tuple[int, ...],
        bias: bool,
        norm: bool,
        cutoff: float | None,
        negative_slope: float,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        _checks.floating_dtype(dtype)
        bias, norm = _checks.boolean("bias", bias), _checks.boolean("norm", norm)
        self.norm, self.packed, self._fan_in = norm, len(units) == 2, math.prod(fan_in)
        self.cutoff = None if cutoff is None else _checks.number("cutoff", cutoff, 0.0)
        self.negative_slope = _checks.number("negative_slope", negative_slope)

        def empty(*shape: int, dtype: torch.dtype | None = dtype) -> Tensor:
            return torch.empty(shape, device=device, dtype=dtype)

        self.weight = nn.Parameter(empty(*units, *fan_in))
        for name, wanted in (("bias", bias), ("gain", norm), ("shift", norm)):
            self.register_parameter(name, nn.Parameter(empty(*units)) if wanted else None)
        self.register_buffer("running_mean", empty(*units) if norm else None)
        self.register_buffer("running_var", empty(*units) if norm else None)
        self.register_buffer("running_count", empty(*units, dtype=torch.int64) if norm else None)
        Units.reset_parameters(self)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """He initialisation. Without batch norm there is no gain, and the weights start small."""
        std = math.sqrt(2 / (1 + self.negative_slope**2) / self._fan_in)
        self.weight.normal_(0, std if self.norm else std * _INITIAL_GAIN)
        starts = {"gain": _INITIAL_GAIN, "running_var": 1}
        for name in ("bias", "gain", "shift", "running_mean", "running_var", "running_count"):
            if (value := getattr(self, name)) is not None:
                value.fill_(starts.get(name, 0))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # model.to(memory_format=torch.channels_last) refuses a parameter with five axes.
        return super()._apply(
            lambda t: fn(t.flatten(2)).view(t.shape) if t.dim() == 5 else fn(t), recurse
        )

    def _mask_input(self, h: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        """For a stack: `h` under the first layer's masks, and the masks that are left."""
        first = masks[:, :1] if masks.dim() == 3 else masks[:, 0]
        first = first if self.cutoff is None else torch.where(first <= self.cutoff, 0, first)
        return h * (first if self.weight.dim() == 3 else first[..., None, None]), masks[:, 1:]

    def _apply_units(self, function: Any, h: Tensor, masks: Tensor) -> Tensor:
        stats = (self.running_mean, self.running_var, self.running_count) if self.norm else None
        return function(
            *(h, masks, self.weight, self.bias, self.gain, self.shift),
            norm=self.norm,
            running_stats=stats,
            training=self.training,
            cutoff=self.cutoff,
            negative_slope=self.negative_slope,
        )

    def extra_repr(self) -> str:
        return f"bias={self.bias is not None}, norm={self.norm}"
