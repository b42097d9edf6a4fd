"""The parameters and running statistics of masked residual layers."""

import math
from collections.abc import Callable, Iterator
from typing import Self

import torch
from torch import Tensor, nn

import fastsb.functional as SF
from fastsb import _checks
from fastsb._types import Options, Pytree
from fastsb.kernels.arguments import Layers
from fastsb.kernels.network import Masks, Stack
from fastsb.nn._batch_normalised import BatchNormalised
from fastsb.nn._old_data import OldResidualLayers
from fastsb.nn._plain import Residual, Spread, Standardise
from fastsb.nn._prunable import Prunable, affine_layer, is_kept, scale_layer, with_tensors

# New layers start close to the identity. At full strength they are noise, and the sticks close on
# them before they have learned anything.
_INITIAL_GAIN = 0.1
_INITIALISATIONS = "near_identity", "he", "torch"
_EPSILON = 1e-5  # This is the epsilon of the batch norm.
_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU}
UNIT_ARGUMENTS = "bias norm cutoff negative_slope activation layer_norm"
# The key tells a stack from one layer, and the index is the number of axes that a filter slides
# along.
_FUNCTIONS: dict[bool, tuple[Callable[..., Tensor], ...]] = {
    False: (SF.masked_residual_linear, SF.masked_residual_conv1d, SF.masked_residual_conv2d),
    True: (
        SF.masked_residual_stack,
        SF.masked_residual_conv1d_stack,
        SF.masked_residual_conv_stack,
    ),
}


class ResidualLayers(OldResidualLayers, BatchNormalised, Prunable):
    """A stack of `layers` layers, whose tensors have that axis first, or one layer if it is None.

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
        initialisation: str = "near_identity",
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
        self.initialisation = _checks.choice("initialisation", initialisation, _INITIALISATIONS)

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
        """Initialise the parameters.

        Without batch norm there is no gain, so the weights themselves start small.
        """
        gain = _INITIAL_GAIN if self.initialisation == "near_identity" else 1.0
        starts = {"gain": gain, "running_var": 1}
        for name in ("bias", "gain", "shift", "running_mean", "running_var", "running_count"):
            if (value := getattr(self, name)) is not None:
                value.fill_(starts.get(name, 0))
        if self.initialisation != "torch":
            std = math.sqrt(2 / (1 + self.negative_slope**2) / self._fan_in)
            self.weight.normal_(0, std if self.norm else std * gain, generator=generator)
            return
        for value in (self.weight, self.bias):
            if value is not None:
                value.uniform_(-(self._fan_in**-0.5), self._fan_in**-0.5, generator=generator)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # A stack's packed filters must stay contiguous under
        # model.to(memory_format=torch.channels_last).
        def converted(t: Tensor) -> Tensor:
            return fn(t.flatten(2)).view(t.shape) if self.packed and t.dim() > 3 else fn(t)

        return super()._apply(converted, recurse)

    @property
    def _filter_dims(self) -> int:
        return self.weight.dim() - 2 - self.packed

    def _mask_input(self, h: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        """Multiply a stack's input by the first layer of masks, and return it with the remaining
        masks.
        """
        first = masks[:, :1] if masks.dim() == 3 else masks[:, 0]
        first = first if self.cutoff is None else torch.where(first <= self.cutoff, 0, first)
        return h * first.view(*first.shape, *[1] * self._filter_dims), masks[:, 1:]

    def _layers(self) -> Layers:
        return Layers(self.weight, self.bias, self.gain, self.shift)

    def _running_stats(self) -> Pytree:
        return (self.running_mean, self.running_var, self.running_count) if self.norm else None

    def _accept_initial_statistics(self) -> None:
        """Let the running statistics be used although no batch has updated them.

        A unit whose count is zero would add nothing under the running statistics.
        """
        if self.norm:
            self.get_buffer("running_count").clamp_(min=1)

    def _options(self) -> Options:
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

    def _by_layer(self, name: str) -> Tensor:
        """Return one of the tensors with a first axis of layers."""
        return getattr(self, name) if self.packed else getattr(self, name)[None]

    def _keep_rates(self) -> Tensor:
        """Return the expected mask of each layer, after that of the input if there is one."""
        return self.weight.new_ones(len(self._by_layer("weight")))

    def _unit_scores(self) -> Tensor:
        """Return a score (L, M) for each unit: its layer's keep rate, times the relative size of
        its output.
        """
        if self.norm:
            size = torch.hypot(self._by_layer("gain"), self._by_layer("shift"))
            size = size * (self._by_layer("running_count") > 0)
        else:
            size = self._by_layer("weight").flatten(2).norm(dim=2)
            size = size if self.bias is None else torch.hypot(size, self._by_layer("bias"))
        rates = self._keep_rates()[-len(size) :, None]
        return rates * size / size.amax(1, keepdim=True).clamp(min=1e-30)

    def _plain_layers(self, threshold: float | None) -> Iterator[nn.Module]:
        weights, rates = self._by_layer("weight"), self._keep_rates()
        dim, width = 2 - weights.dim(), weights.shape[1]
        if len(rates) > len(weights):
            yield scale_layer(rates[0].expand(width), None, dim)
        for k, scores in enumerate(self._unit_scores()):
            if not (kept := is_kept(scores, threshold)).any():
                continue
            rate = rates[k - len(weights)]
            gain, shift = rate.expand(width), torch.zeros_like(scores)
            if self.norm:
                names = "gain", "shift", "running_mean", "running_var"
                own_gain, own_shift, mean, variance = (self._by_layer(name)[k] for name in names)
                gain = rate * own_gain * (variance + _EPSILON).rsqrt() * (scores > 0)
                shift = rate * own_shift * (scores > 0) - mean * gain
            bias = None if self.bias is None else self._by_layer("bias")[k][kept]
            kind = _ACTIVATIONS.get(self.activation)
            branch: list[nn.Module] = [Standardise(dim)] * self.layer_norm
            branch.append(affine_layer(weights[k][kept], bias, padding=weights.shape[-1] // 2))
            branch.append(kind() if kind else nn.LeakyReLU(self.negative_slope))
            branch.append(scale_layer(gain[kept], shift[kept], dim))
            if not kept.all():
                source = torch.where(kept, kept.cumsum(0) - 1, kept.sum())
                branch.append(with_tensors(Spread(width, dim), source=source))
            yield Residual(branch)

    def _plain_module(self, threshold: float | None) -> nn.Module:
        """Return the plain form.

        A layer that is called with a mask of the user's stays as it is.
        """
        return super()._plain_module(threshold) if hasattr(self, "sticks") else self

    def extra_repr(self) -> str:
        more = f", activation={self.activation!r}" * (self.activation != "leaky_relu")
        more += ", layer_norm=True" * self.layer_norm
        return f"bias={self.bias is not None}, norm={self.norm}{more}"
