"""The parameters and running statistics of masked residual layers."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

import fastsb.functional as SF
from fastsb import _checks
from fastsb.kernels.arguments import Layers
from fastsb.kernels.network import Masks, Stack
from fastsb.nn._batch_normalised import BatchNormalised
from fastsb.nn._old_data import OldResidualLayers

# New layers start close to the identity. At full strength they are noise, and the sticks close on
# them before they have learned anything.
_INITIAL_GAIN = 0.1
_FUNCTIONS: dict[bool, Any] = {  # of one layer or a stack, by the axes that a filter slides along
    False: (SF.masked_residual_linear, SF.masked_residual_conv1d, SF.masked_residual_conv2d),
    True: (
        SF.masked_residual_stack,
        SF.masked_residual_conv1d_stack,
        SF.masked_residual_conv_stack,
    ),
}


class ResidualLayers(OldResidualLayers, BatchNormalised):
    """A stack of `layers`, whose tensors have that axis first; or for None, one layer.

    They are convolutions if there is a `kernel` shape, and otherwise dense.
    """

    bias: Tensor | None
    gain: Tensor | None
    shift: Tensor | None
    mask_input: bool  # A stack has this attribute.
    _may_draw = False  # A stack's masks come from a child, or from a subclass that says so.

    def __init__(
        self,
        width: int,
        *,
        layers: int | None = None,
        kernel: tuple[int, ...] = (),
        bias: bool = True,
        norm: bool = True,
        cutoff: float | None = 1e-4,
        negative_slope: float = 0.01,
        activation: str = "leaky_relu",
        layer_norm: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        units = (width,) if layers is None else (layers, width)
        fan_in = width, *kernel
        super().__init__()
        _checks.floating_dtype(dtype)
        bias, norm = _checks.boolean("bias", bias), _checks.boolean("norm", norm)
        self.norm, self.packed, self._fan_in = norm, len(units) == 2, math.prod(fan_in)
        self.cutoff = None if cutoff is None else _checks.number("cutoff", cutoff, 0.0)
        self.negative_slope = _checks.number("negative_slope", negative_slope)
        self.activation = SF.check_activation(activation)
        self.layer_norm = _checks.boolean("layer_norm", layer_norm)

        def empty(*shape: int, dtype: torch.dtype | None = dtype) -> Tensor:
            return torch.empty(shape, device=device, dtype=dtype)

        self.weight = nn.Parameter(empty(*units, *fan_in))
        for name, wanted in (("bias", bias), ("gain", norm), ("shift", norm)):
            self.register_parameter(name, nn.Parameter(empty(*units)) if wanted else None)
        self.register_buffer("running_mean", empty(*units) if norm else None)
        self.register_buffer("running_var", empty(*units) if norm else None)
        self.register_buffer("running_count", empty(*units, dtype=torch.int64) if norm else None)
        self._initialise(generator)

    def reset_parameters(self) -> None:
        self._initialise(None)
        for child in self.children():
            child.reset_parameters()  # type: ignore[operator]

    @torch.no_grad()
    def _initialise(self, generator: torch.Generator | None) -> None:
        """He initialisation. Without batch norm there is no gain, and the weights start small."""
        std = math.sqrt(2 / (1 + self.negative_slope**2) / self._fan_in)
        self.weight.normal_(0, std if self.norm else std * _INITIAL_GAIN, generator=generator)
        starts = {"gain": _INITIAL_GAIN, "running_var": 1}
        for name in ("bias", "gain", "shift", "running_mean", "running_var", "running_count"):
            if (value := getattr(self, name)) is not None:
                value.fill_(starts.get(name, 0))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # model.to(memory_format=torch.channels_last) is not for packed filters.
        def converted(t: Tensor) -> Tensor:
            return fn(t.flatten(2)).view(t.shape) if self.packed and t.dim() > 3 else fn(t)

        return super()._apply(converted, recurse)

    @property
    def _filter_dims(self) -> int:
        return self.weight.dim() - 2 - self.packed

    def _mask_input(self, h: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        """For a stack: `h` under the first layer's masks, and the masks that are left."""
        first = masks[:, :1] if masks.dim() == 3 else masks[:, 0]
        first = first if self.cutoff is None else torch.where(first <= self.cutoff, 0, first)
        return h * first.view(*first.shape, *[1] * self._filter_dims), masks[:, 1:]

    def _layers(self) -> Layers:
        return Layers(self.weight, self.bias, self.gain, self.shift)

    def _running_stats(self) -> Any:
        return (self.running_mean, self.running_var, self.running_count) if self.norm else None

    def _accept_initial_statistics(self) -> None:
        """A unit whose count is zero would add nothing under the running statistics."""
        if self.norm:
            self.get_buffer("running_count").clamp_(min=1)

    def _options(self) -> dict[str, Any]:
        return {
            "norm": self.norm,
            "training": self._takes_batch_statistics,
            "cutoff": self.cutoff,
            "negative_slope": self.negative_slope,
            "activation": self.activation,
            "layer_norm": self.layer_norm,
        }

    def _as_stack(self, source: int, width: int, masks: Masks | None) -> Stack | None:
        """Describe a stack to the network's kernel, if it is dense and has that width."""
        if self._filter_dims or self.weight.shape[-1] != width:
            return None
        stats = self._running_stats()
        options = SF.check_options(stats, **self._options())
        return Stack(source, [self._layers()], [stats], options, masks, self.mask_input)

    def _run_layers(self, h: Tensor, masks: Tensor) -> Tensor:
        function, stats = _FUNCTIONS[self.packed][self._filter_dims], self._running_stats()
        return function(h, masks, *self._layers(), running_stats=stats, **self._options())

    def extra_repr(self) -> str:
        more = f", activation={self.activation!r}" * (self.activation != "leaky_relu")
        more += ", layer_norm=True" * self.layer_norm
        return f"bias={self.bias is not None}, norm={self.norm}{more}"
