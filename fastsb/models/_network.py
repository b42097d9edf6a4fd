"""The residual network of every method: an input layer, a stack of residual layers and a head."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb import _checks
from fastsb._graph import is_symbol
from fastsb._types import AnyModule, Option, Options
from fastsb.kernels import network as ops
from fastsb.nn import (
    AdaptiveDepthConv2d,
    AdaptiveDepthMLP,
    Describable,
    HasSlowWeights,
    LayerChain,
    MaskedResidualLinear,
    expected_outputs,
    is_unmodified,
    keeps_method,
)

_INPUTS_AT_FULL_RATE = 100


def _factory_options(stack: AnyModule) -> Options:
    return {"device": stack.weight.device, "dtype": stack.weight.dtype}


class ResidualNetwork(Describable, LayerChain):
    """Computes head(stack(LeakyReLU(input(x)))), from rows (B, features) to (B, outputs).

    The methods differ in `stack`, which keeps the shape (B, M), or gives (S, B, M) for
    `num_samples`. `input_norm` follows the activation.
    """

    _traced_through = True

    def __init__(
        self,
        *,
        input: nn.Module,
        stack: nn.Module,
        head: nn.Module,
        input_norm: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.input: AnyModule = input
        self.input_norm = input_norm
        self.stack: AnyModule = stack
        self.head: AnyModule = head

    def reset_parameters(self) -> None:
        for module in self.children():
            module.reset_parameters()  # type: ignore[operator]
        self._initialise_like_stack()

    def _initialise_like_stack(self) -> None:
        """If the user chose He's initialisation for the stack, give it to the other layers too."""
        if self.stack.initialisation == "he":
            for layer in (self.input, self.head):
                nn.init.kaiming_normal_(layer.weight, self.stack.negative_slope)

    def _stem(self, x: Tensor) -> Tensor:
        layer = self.input
        _checks.alike("x", x, "the model", layer.weight)
        if x.dim() != 2 or x.shape[1] != layer.in_features:
            raise ValueError(
                f"x must have shape (rows, {layer.in_features}), got {tuple(x.shape)}; "
                "a single row or feature needs its own axis"
            )
        h = F.leaky_relu(layer(x), self.stack.negative_slope)
        return h if self.input_norm is None else self.input_norm(h)

    def _read_out(self, h: Tensor) -> Tensor:
        return self.head(h)

    def _as_layers(self) -> list[nn.Module]:
        norm = [] if self.input_norm is None else [self.input_norm]
        return [self.input, nn.LeakyReLU(self.stack.negative_slope), *norm, self.stack, self.head]

    def _expected_network(self) -> ops.Network | None:
        first, norm, head = self.input, self.input_norm, self.head
        if not (type(first) is type(head) is nn.Linear and hasattr(self.stack, "_expected_masks")):
            return None
        operations: list[ops.Operation] = [
            ops.Linear(0, first.weight, first.bias),
            ops.Activate(1, "leaky_relu", self.stack.negative_slope),
        ]
        if norm is not None:
            if type(norm) is not nn.BatchNorm1d or norm.running_mean is None:
                return None
            stats = (
                norm.running_mean,
                norm.get_buffer("running_var"),
                norm.get_buffer("num_batches_tracked"),
            )
            operations.append(ops.BatchNorm(2, norm.weight, norm.bias, stats, norm.eps, None, True))
        width, inputs = first.weight.shape
        stack = self.stack._as_operation(len(operations), width)
        if stack is None or (first.in_features, head.weight.shape[1]) != (inputs, width):
            return None
        return ops.Network(
            inputs, [*operations, stack, ops.Linear(len(operations) + 1, head.weight, head.bias)]
        )

    def _expected_masks(self) -> Tensor:
        return self.stack._expected_masks()

    def forward(self, x: Tensor, num_samples: int | None = None) -> Tensor:
        is_plain = num_samples is None and not (self.training or is_symbol(x))
        if is_plain and (outputs := expected_outputs(self, x)) is not None:
            return outputs
        return self._read_out(self.stack(self._stem(x), num_samples))


def dense_parts(
    in_features: int, out_features: int, stack: AnyModule, *, input_norm: bool
) -> Options:
    """Return the arguments of a `ResidualNetwork` with linear layers around `stack`."""
    width, options = stack.weight.shape[1], _factory_options(stack)
    return {
        "input": nn.Linear(_checks.integer("in_features", in_features), width, **options),
        "input_norm": nn.BatchNorm1d(width, **options) if input_norm and stack.norm else None,
        "stack": stack,
        "head": nn.Linear(width, _checks.integer("out_features", out_features), **options),
    }


class ConvResidualNetwork(ResidualNetwork):
    """The network for images.

    Its input layer is pooled, and the mean over the pixels goes through a `dense` layer.
    """

    _traced_through = False

    pooling = "max"

    def __init__(
        self, in_channels: int, out_features: int, stack: AnyModule, *, input_norm: bool = False
    ) -> None:
        nn.Module.__init__(self)  # Checkpoints and optimisers rely on the parameters' order below.
        in_channels = _checks.integer("in_channels", in_channels)
        out_features = _checks.integer("out_features", out_features)
        width, options = stack.weight.shape[1], _factory_options(stack)
        self.input = nn.Conv2d(in_channels, width, 5, padding=2, **options)
        if input_norm:
            self.input_norm = nn.BatchNorm2d(width, **options)
        self.stack = stack
        self.dense = MaskedResidualLinear(
            width, norm=stack.norm, negative_slope=stack.negative_slope, **options
        )
        if stack.initialisation != self.dense.initialisation:
            self.dense.initialisation = stack.initialisation
            self.dense.reset_parameters()
        self.head = nn.Linear(width, out_features, **options)

    def _stem(self, x: Tensor) -> Tensor:
        layer, slope = self.input, self.stack.negative_slope
        _checks.alike("x", x, "the model", layer.weight)
        if x.dim() != 4 or x.shape[1] != layer.in_channels or min(x.shape[2:]) < 2:
            raise ValueError(
                f"x must have shape (images, {layer.in_channels}, H, W) with H and W at least 2, "
                f"got {tuple(x.shape)}; the channels come before the pixels, even if there is one"
            )
        # torch pools channels-last images several times faster.
        h = layer(x.to(memory_format=torch.channels_last))
        if self._pools_first():
            return F.leaky_relu(F.max_pool2d(h, 2), slope)
        h = F.leaky_relu(h, slope)
        for norm in self._input_norms():
            h = norm(h)
        return F.max_pool2d(h, 2) if self.pooling == "max" else F.avg_pool2d(h, 2)

    def _input_norms(self) -> list[nn.Module]:
        return [norm for name, norm in self.named_children() if name == "input_norm"]

    def _pools_first(self) -> bool:
        """Return whether the input layer can pool before its activation.

        Max pooling commutes with an increasing activation, which then has fewer values.
        """
        return self.pooling == "max" and self.stack.negative_slope >= 0 and not self._input_norms()

    def _read_out(self, h: Tensor) -> Tensor:
        return self._classify(h.mean((-2, -1)))

    def _classify(self, h: Tensor) -> Tensor:
        return self.head(self.dense(h, h.new_ones(h.shape[-1])))

    def forward(self, x: Tensor, num_samples: int | None = None) -> Tensor:
        if (
            torch.compiler.is_compiling()
            or not is_unmodified(self.stack, AdaptiveDepthConv2d)
            or not keeps_method(self, ConvResidualNetwork, "_read_out")
        ):
            return super().forward(x, num_samples)
        # The stack takes the mean itself, so the samples' images are never written out.
        h = self.stack._run(self._stem(x), num_samples, pooled=True)
        return self._classify(h[0] if num_samples is None else h)

    def _as_layers(self) -> list[nn.Module]:
        pool = nn.MaxPool2d(2) if self.pooling == "max" else nn.AvgPool2d(2)
        middle = [nn.LeakyReLU(self.stack.negative_slope), *self._input_norms(), pool]
        middle = middle[::-1] if self._pools_first() else middle
        mean = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return [self.input, *middle, self.stack, *mean, self.dense, self.head]


class MLP(ResidualNetwork, HasSlowWeights):
    """A linear layer with LeakyReLU, an `AdaptiveDepthMLP` and a linear head.

    Args:
        in_features: The input is (B, in_features).
        out_features: The targets or classes.
        width: Of the stack.
        max_depth: Its truncation K.
        **stack_options: For the stack. With `mask_input=True` the input layer has the authors'
            form: batch-normalised, and masked by the first stick.

    Examples:
        >>> fastsb.models.MLP(8, 3)(torch.randn(10, 8), num_samples=5).shape
        torch.Size([5, 10, 3])
    """

    _stored_attributes = ""

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        *,
        width: int = 100,
        max_depth: int = 16,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **stack_options: Option,
    ) -> None:
        width = _checks.integer("width", width)
        stack = AdaptiveDepthMLP(width, max_depth, device=device, dtype=dtype, **stack_options)
        parts = dense_parts(in_features, out_features, stack, input_norm=stack.mask_input)
        super().__init__(**parts)
        self._initialise_like_stack()
        self._widen_slow_weights()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._widen_slow_weights()

    def _widen_slow_weights(self) -> None:
        """Start the slowly learning weights at He's scale.

        The members of an ensemble then differ more on unfamiliar inputs.
        """
        for weight in self._slow_weights() if self.stack.initialisation == "near_identity" else ():
            weight.detach().mul_(math.sqrt(6))

    def _slow_weights(self) -> dict[Tensor, float]:
        """Return the factor on the input layer's learning rate.

        Adam moves every weight about as far, so a unit changes in proportion to its inputs.

        With hundreds of them and no norm, the input layer would outgrow the stack.
        """
        layer = self.input
        is_wide = isinstance(layer, nn.Linear) and layer.in_features > _INPUTS_AT_FULL_RATE
        if self.input_norm is not None or not is_wide:
            return {}
        return {layer.weight: _INPUTS_AT_FULL_RATE / layer.in_features}


class ConvNet(ConvResidualNetwork):
    """The image network of K C et al.

    A 5 x 5 convolution with LeakyReLU and 2 x 2 max pooling, an `AdaptiveDepthConv2d`, the average
    over the pixels, a dense residual layer and a linear head.

    Args:
        in_channels: The input is (B, in_channels, H, W), of any size.
        out_features: The classes.
        width: The stack's channels.
        max_depth: Its truncation K.
        input_norm: Batch-normalise the input layer, between its activation and its pooling.
        pooling: "max" or "average". The authors' code has "average", with `input_norm=True` and
            `mask_input=True`.
        **stack_options: For the stack.

    Examples:
        >>> fastsb.models.ConvNet(width=16)(torch.randn(8, 1, 28, 28)).shape
        torch.Size([8, 10])
    """

    _stored_attributes = "pooling"

    def __init__(
        self,
        in_channels: int = 1,
        out_features: int = 10,
        *,
        width: int = 64,
        max_depth: int = 10,
        input_norm: bool = False,
        pooling: str = "max",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **stack_options: Option,
    ) -> None:
        width = _checks.integer("width", width)
        stack = AdaptiveDepthConv2d(width, max_depth, device=device, dtype=dtype, **stack_options)
        input_norm = _checks.boolean("input_norm", input_norm)
        super().__init__(in_channels, out_features, stack, input_norm=input_norm)
        self.pooling = _checks.choice("pooling", pooling, ("max", "average"))
        self._initialise_like_stack()
