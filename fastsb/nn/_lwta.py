"""The dense and convolutional SB-LWTA layers (Panousis, Chatzis and Theodoridis 2019)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb import _checks, _compat
from fastsb._graph import keeps_method
from fastsb._types import Options
from fastsb.functional import (
    convolution,
    draw_seed,
    has_convolution_kernel,
    linear,
    suits_convolution_kernel,
)
from fastsb.kernels import convolves_channels_last
from fastsb.kernels.arguments import Convolution, ConvOptions, Sweep
from fastsb.nn._batch_normalised import BatchNormalised
from fastsb.nn._gated import GATED_ARGUMENTS, GatedLayer
from fastsb.nn._generators import current_generator, winner_generator
from fastsb.nn._unit_gates import UnitGates


def _pair(name: str, value: object, minimum: int = 1) -> tuple[int, int]:
    both = value if isinstance(value, tuple | list) and len(value) == 2 else (value, value)
    return _checks.integer(name, both[0], minimum), _checks.integer(name, both[1], minimum)


def _sweeps(*settings: object) -> tuple[Sweep, Sweep] | None:
    """Return the sweeps down and across, or None unless each setting is one integer or two."""
    pairs = [value if isinstance(value, tuple | list) else (value, value) for value in settings]
    if any([*map(type, pair)] != [int, int] for pair in pairs):
        return None
    down, across = map(Sweep, *pairs)
    return down, across


def _pooling_sweeps(pool: nn.MaxPool2d | None) -> tuple[Sweep, Sweep] | None:
    """Return the pooling's sweeps, or None if it has options that the kernel does not have."""
    if pool is None:
        return Sweep(), Sweep()
    if pool.ceil_mode or pool.return_indices:
        return None
    return _sweeps(pool.kernel_size, pool.stride, pool.padding, pool.dilation)


class LWTALinear(GatedLayer):
    """A linear layer with Gaussian weights, whose outputs compete in blocks of `competitors`.

    Each input has a gate for each block, under a stick-breaking prior. Training samples weights,
    gates and winners; eval() uses the expected weights and keeps each block's largest unit. Add
    `fastsb.kl_loss` to the loss.

    Args:
        in_features: The length of the input's last axis.
        out_features: That of the output: the number of blocks times `competitors`.
        competitors: Units in a block. With 1 there is no competition, as an output layer needs.
        bias: Whether to learn one.
        relu: With `competitors=1`, the SB-ReLU variant.
        gates: False trains without gates until `layer.gates = True`.
        unit_gates: Also gate each whole input and block, at a cost for each multiply-add, so that
            `compress` leaves smaller matrices and not only sparser ones.
        alpha: Of the sticks' Beta(alpha, 1) prior. A larger value favours more blocks.
        temperature: Of the relaxed gates and winners.
        threshold: In eval(), gates with a lower probability are closed.
        weighted_kl: Multiply each weight's KL by the probability of its gate, which is what makes
            gates close. False gives the paper's objective.

    Examples:
        >>> out = fastsb.nn.LWTALinear(20, 64).eval()(torch.randn(8, 20))
        >>> out.shape, int(out[0].count_nonzero())  # one winner in each of 32 blocks
        (torch.Size([8, 64]), 32)
    """

    _stored_arguments = f"in_features out_features unit_gates {GATED_ARGUMENTS}"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        competitors: int = 2,
        *,
        bias: bool = True,
        relu: bool = False,
        gates: bool = True,
        unit_gates: bool = False,
        alpha: float = 1.0,
        temperature: float = 0.67,
        threshold: float = 1e-3,
        weighted_kl: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        inputs = _checks.integer("in_features", in_features)
        shape = _checks.integer("out_features", out_features), inputs
        super().__init__(
            shape,
            axis=-1,
            competitors=competitors,
            relu=relu,
            bias=bias,
            gates=gates,
            alpha=alpha,
            temperature=temperature,
            threshold=threshold,
            weighted_kl=weighted_kl,
            device=device,
            dtype=dtype,
        )
        self.out_features, self.in_features = shape
        if _checks.boolean("unit_gates", unit_gates):
            self.units = UnitGates(self.weight, self.competitors, hidden=relu or self._competes)
            self.gates = gates
        self.reset_parameters()

    @property
    def unit_gates(self) -> bool:
        return "units" in _compat.children(self)

    @property
    def _gates_units(self) -> bool:
        return self._gates and self.unit_gates

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.unit_gates:
            self.units.reset_parameters()

    def _gate_parameters(self) -> list[Tensor]:
        return super()._gate_parameters() + ([self.units.logits] if self.unit_gates else [])

    def _kl(self, weight: float) -> Tensor:
        kl = super()._kl(weight)
        return kl + weight * self.units.kl() if self._gates_units else kl

    def keep_probabilities(self) -> Tensor:
        """Return the probability that all of a weight's gates are open, with shape (outputs,
        inputs).
        """
        if not self._gates_units:
            return super().keep_probabilities()
        inputs, outputs = self.units.expected()
        return super().keep_probabilities() * inputs * outputs[:, None]

    def _expected_bias(self) -> Tensor | None:
        gated = self._gates_units and self.bias is not None
        return self.bias * self.units.expected()[1] if gated else self.bias  # type: ignore[operator]

    def forward(self, x: Tensor) -> Tensor:
        _checks.alike("x", x, "the layer", self.weight)
        if x.dim() == 0 or x.shape[-1] != self.in_features:
            raise ValueError(
                f"x must have {self.in_features} features on its last axis, got shape "
                f"{tuple(x.shape)}; images need an nn.Flatten in front"
            )
        weight = self._gated(self.weight, self.log_std, seed := self._seed())
        if seed is None or not self._gates_units:
            return self._activate(linear(x, weight, self._expected_bias()))
        inputs, outputs = self.units.draw(x.shape[:-1])
        return self._activate(linear(x * inputs, weight, self.bias)) * outputs

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {super().extra_repr()}"


class LWTAConv2d(GatedLayer, BatchNormalised):
    """`LWTALinear` for images (B, C, H, W).

    A block of `competitors` feature maps has one gate, which also multiplies its bias, so that a
    closed block gives zeros. Arguments that are not listed here are those of `LWTALinear`.

    Args:
        in_channels, out_channels, kernel_size, stride, padding, dilation: As in `nn.Conv2d`.
        pooled: Whole maps compete, by their sums, as in the paper. By default they compete at
            each pixel, as in the authors' code.
        norm: Batch-normalise between the convolution and the gate. A batch norm after the layer
            would undo the gate.

    Examples:
        >>> fastsb.nn.LWTAConv2d(3, 16, 5)(torch.randn(8, 3, 32, 32)).shape
        torch.Size([8, 16, 28, 28])
    """

    _stored_arguments = (
        "in_channels out_channels kernel_size stride padding dilation pooled norm "
        + GATED_ARGUMENTS
    )

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        competitors: int = 2,
        *,
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] | str = 0,
        dilation: int | tuple[int, int] = 1,
        pooled: bool = False,
        norm: bool = False,
        bias: bool = True,
        relu: bool = False,
        gates: bool = True,
        alpha: float = 1.0,
        temperature: float = 0.67,
        threshold: float = 1e-3,
        weighted_kl: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        inputs = _checks.integer("in_channels", in_channels)
        outputs = _checks.integer("out_channels", out_channels)
        kernel = _pair("kernel_size", kernel_size)
        super().__init__(
            (outputs, inputs, *kernel),
            axis=-3,
            competitors=competitors,
            relu=relu,
            bias=bias,
            gates=gates,
            alpha=alpha,
            temperature=temperature,
            threshold=threshold,
            weighted_kl=weighted_kl,
            device=device,
            dtype=dtype,
        )
        self.in_channels, self.out_channels, self.kernel_size = inputs, outputs, kernel
        self.stride, self.dilation = _pair("stride", stride), _pair("dilation", dilation)
        self.padding = (
            _checks.choice("padding", padding, ("same", "valid"))
            if isinstance(padding, str)
            else _pair("padding", padding, 0)
        )
        if padding == "same" and self.stride != (1, 1):
            raise ValueError(f"padding='same' needs stride=1, got {stride}; pad by a number")
        self.pooled, self.norm = _checks.boolean("pooled", pooled), _checks.boolean("norm", norm)
        self.register_parameter(
            "gain", nn.Parameter(self.weight.new_empty(outputs)) if norm else None
        )
        for name in ("running_mean", "running_var"):
            self.register_buffer(name, self.weight.new_empty(outputs) if norm else None)
        self.reset_parameters()

    gain: Tensor
    running_mean: Tensor
    running_var: Tensor

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.norm:
            self.gain.fill_(1)
            self.running_mean.zero_()
            self.running_var.fill_(1)

    def _behind_gates(self, values: Tensor | None, seed: Tensor | None) -> Tensor | None:
        """Multiply a value for each feature map by that map's gate, as if it were a weight without
        variance.
        """
        if values is None or not self.gates:
            return values
        column = values[:, None]
        return self._gated(column, torch.full_like(column, -math.inf), seed)[:, 0]

    def _filter_sweeps(self) -> tuple[Sweep, Sweep] | None:
        """Return the filter's sweeps, or None if the two sides of an axis are padded
        differently.
        """
        padding = self.padding if not isinstance(self.padding, str) else 0
        sweeps = _sweeps(self.weight.shape[2:], self.stride, padding, self.dilation)
        if sweeps is None or self.padding != "same":
            return sweeps
        spans = [(sweep.size - 1) * sweep.dilation for sweep in sweeps]
        if any(span % 2 for span in spans):
            return None
        return sweeps[0]._replace(padding=spans[0] // 2), sweeps[1]._replace(padding=spans[1] // 2)

    def _kernel_options(
        self, shape: Sequence[int], pool: nn.MaxPool2d | None, *, in_chain: bool = False
    ) -> ConvOptions | None:
        """Describe the layer and the pooling after it to the kernel, if that suits this input."""
        if len(shape) != 4 or shape[1] != self.in_channels:
            return None
        windows, pooling = self._filter_sweeps(), _pooling_sweeps(pool)
        if self.norm or (self.pooled and self._competes) or windows is None or pooling is None:
            return None
        options = ConvOptions(
            filter=windows,
            pool=pooling,
            competitors=self.competitors,
            relu=self.relu,
            hard=not self.training,
            channels_last=False,
        )
        suits = suits_convolution_kernel(shape, self.out_channels, options, in_chain)
        return options if suits else None

    def _on_kernel(self, x: Tensor, pool: nn.MaxPool2d | None) -> Tensor | None:
        """Return pool(self(x)) from the CPU's kernel, or None if that does not suit this call."""
        if not (isinstance(x, Tensor) and has_convolution_kernel(x, self.weight)):
            return None
        if winner_generator() is not None:
            return None
        options = self._kernel_options(x.shape, pool)
        if options is None or not keeps_method(self, GatedLayer, "_activate"):
            return None
        options = options._replace(channels_last=convolves_channels_last(x))
        seed = self._seed()
        # An ONNX export records these draws, and repeats them in the order of `forward`.
        bias = self._behind_gates(self.bias, seed)
        weight = self._gated(self.weight, self.log_std, seed)
        temperature, kl_weight, report = self._scalars
        draws = self._competes and self.training
        seed = draw_seed(x, current_generator()) if draws else x.new_zeros((), dtype=torch.int64)
        out, kl = convolution(Convolution(x, weight, bias, temperature, kl_weight, seed, options))
        if draws:
            report.copy_(kl.detach())
        return out

    def forward(self, x: Tensor) -> Tensor:
        _checks.alike("x", x, "the layer", self.weight)
        if x.dim() not in (3, 4) or x.shape[-3] != self.in_channels:
            raise ValueError(
                f"x must have shape (images, {self.in_channels}, H, W), got {tuple(x.shape)}; "
                "the channels come before the pixels, even if there is one"
            )
        if (out := self._on_kernel(x, None)) is not None:
            return out
        geometry: Options = {
            "stride": self.stride,
            "padding": self.padding,
            "dilation": self.dilation,
        }
        seed = self._seed()
        bias = self._behind_gates(self.bias, seed)
        if not self.norm:
            weight = self._gated(self.weight, self.log_std, seed)
            return self._activate(F.conv2d(x, weight, bias, **geometry))
        weight = self.weight
        if seed is not None:
            weight = self._draw(weight, self.log_std, None, seed)
        h = F.conv2d(x if x.dim() == 4 else x[None], weight, None, **geometry)
        gain = self._behind_gates(self.gain, seed)
        stats = self.running_mean, self.running_var
        h = F.batch_norm(h, *stats, gain, bias, self._takes_batch_statistics)
        return self._activate(h if x.dim() == 4 else h[0])

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}, pooled={self.pooled}, "
            f"norm={self.norm}, {super().extra_repr()}"
        )
