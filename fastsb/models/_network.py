"""The residual network of every method: an input layer, a stack of residual layers and a head."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb import _checks, _compat
from fastsb.functional import has_network_kernel
from fastsb.kernels import network as ops
from fastsb.kernels.arguments import StackOptions
from fastsb.kernels.network import Network
from fastsb.nn import (
    AdaptiveDepthConv2d,
    AdaptiveDepthMLP,
    Fusable,
    MaskedResidualLinear,
    Sticks,
    is_unmodified,
    keeps_method,
)


def _factory_options(stack: Any) -> dict[str, Any]:
    return {"device": stack.weight.device, "dtype": stack.weight.dtype}


class ResidualNetwork(nn.Module):
    """head(stack(LeakyReLU(input(x)))), from rows (B, features) to (B, outputs).

    The methods differ in `stack`, which keeps the shape (B, M), or gives (S, B, M) for
    `num_samples`. `input_norm` follows the activation. An ensemble's three parts pass a leading
    axis of members between them.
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
        self.input: Any = input
        self.input_norm = input_norm
        self.stack: Any = stack
        self.head: Any = head

    def reset_parameters(self) -> None:
        for module in self.children():
            module.reset_parameters()  # type: ignore[operator]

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
        """What `forward` does, as modules that run one after another."""
        norm = [] if self.input_norm is None else [self.input_norm]
        return [self.input, nn.LeakyReLU(self.stack.negative_slope), *norm, self.stack, self.head]

    def forward(self, x: Tensor, num_samples: int | None = None) -> Tensor:
        return self._read_out(self.stack(self._stem(x), num_samples))


def dense_parts(
    in_features: int, out_features: int, stack: Any, *, input_norm: bool
) -> dict[str, Any]:
    """The arguments of a `ResidualNetwork` with linear layers around `stack`."""
    width, options = stack.weight.shape[1], _factory_options(stack)
    return {
        "input": nn.Linear(_checks.integer("in_features", in_features), width, **options),
        "input_norm": nn.BatchNorm1d(width, **options) if input_norm and stack.norm else None,
        "stack": stack,
        "head": nn.Linear(width, _checks.integer("out_features", out_features), **options),
    }


class ConvResidualNetwork(ResidualNetwork):
    """For images: the input layer is pooled, and the pixels' mean goes through a `dense` layer."""

    _traced_through = False

    def __init__(self, in_channels: int, out_features: int, stack: Any) -> None:
        nn.Module.__init__(self)  # checkpoints and optimisers have the parameters in this order
        in_channels = _checks.integer("in_channels", in_channels)
        out_features = _checks.integer("out_features", out_features)
        width, options = stack.weight.shape[1], _factory_options(stack)
        self.input = nn.Conv2d(in_channels, width, 5, padding=2, **options)
        self.stack = stack
        self.dense = MaskedResidualLinear(
            width, norm=stack.norm, negative_slope=stack.negative_slope, **options
        )
        self.head = nn.Linear(width, out_features, **options)

    def _stem(self, x: Tensor) -> Tensor:
        layer, slope = self.input, self.stack.negative_slope
        _checks.alike("x", x, "the model", layer.weight)
        if x.dim() != 4 or x.shape[1] != layer.in_channels or min(x.shape[2:]) < 2:
            raise ValueError(
                f"x must have shape (images, {layer.in_channels}, H, W) with H and W at least 2, "
                f"got {tuple(x.shape)}; the channels come before the pixels, even if there is one"
            )
        # torch pools channels-last images several times faster. Pooling commutes with a LeakyReLU
        # that is increasing, and leaves it a quarter of the values.
        h = layer(x.to(memory_format=torch.channels_last))
        if slope >= 0:
            return F.leaky_relu(F.max_pool2d(h, 2), slope)
        return F.max_pool2d(F.leaky_relu(h, slope), 2)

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
        slope = self.stack.negative_slope
        middle = [nn.MaxPool2d(2), nn.LeakyReLU(slope)][:: 1 if slope >= 0 else -1]
        mean = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return [self.input, *middle, self.stack, *mean, self.dense, self.head]


class MLP(ResidualNetwork, Fusable):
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

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        *,
        width: int = 100,
        max_depth: int = 16,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **stack_options: Any,
    ) -> None:
        width = _checks.integer("width", width)
        stack = AdaptiveDepthMLP(width, max_depth, device=device, dtype=dtype, **stack_options)
        parts = dense_parts(in_features, out_features, stack, input_norm=stack.mask_input)
        super().__init__(**parts)

    def _is_as_built(self) -> bool:
        stack, norm = self.stack, cast(Any, self.input_norm)
        parts: list[tuple[Any, type]] = [
            (self, MLP),
            (self.input, nn.Linear),
            (stack, AdaptiveDepthMLP),
            (self.head, nn.Linear),
        ]
        parts += [(getattr(stack, "sticks", None), Sticks)] + [(norm, nn.BatchNorm1d)] * bool(norm)
        if not all(is_unmodified(*part) and part[0].training for part in parts):
            return False
        usual = norm is None or (
            norm.affine and norm.track_running_stats and (norm.eps, norm.momentum) == (1e-5, 0.1)
        )
        usual = usual and stack.activation == "leaky_relu" and not stack.layer_norm
        usual = usual and stack.sticks.max_keep_rate == 1
        alone = len([*self.modules()]) == len(parts) and self.head.bias is not None
        return usual and alone and not any(map(_compat.has_gradient_hooks, self.parameters()))

    def _as_network(self) -> Network | None:
        if not self._is_as_built():
            return None
        stack, sticks, norm = self.stack, self.stack.sticks, cast(Any, self.input_norm)
        operations: list[ops.Operation] = [
            ops.Linear(0, self.input.weight, self.input.bias),
            ops.Activate(1, "leaky_relu", stack.negative_slope),
        ]
        if norm is not None:
            stats = norm.running_mean, norm.running_var, norm.num_batches_tracked
            operations.append(ops.BatchNorm(2, norm.weight, norm.bias, stats, 1e-5, 0.1, False))
        cutoff = -1.0 if stack.cutoff is None else stack.cutoff
        options = StackOptions(stack.norm, False, cutoff, stack.negative_slope)
        masks = ops.StickMasks(
            sticks.log_a, sticks.log_b, sticks.temperature, sticks.prior, sticks.objective()
        )
        layers, stats = [stack._layers()], [stack._running_stats()]
        operations.append(
            ops.Stack(len(operations), layers, stats, options, masks, stack.mask_input)
        )
        operations.append(ops.Linear(len(operations), self.head.weight, self.head.bias))
        network = Network(self.input.in_features, operations)
        # Elsewhere the modules' own calls are the same launches, and need no second route.
        return network if has_network_kernel(network) else None


class ConvNet(ConvResidualNetwork):
    """The image network of K C et al.

    A 5 x 5 convolution with LeakyReLU and 2 x 2 max pooling, an `AdaptiveDepthConv2d`, the average
    over the pixels, a dense residual layer and a linear head.

    Args:
        in_channels: The input is (B, in_channels, H, W), of any size.
        out_features: The classes.
        width: The stack's channels.
        max_depth: Its truncation K.
        **stack_options: For the stack.

    Examples:
        >>> fastsb.models.ConvNet(width=16)(torch.randn(8, 1, 28, 28)).shape
        torch.Size([8, 10])
    """

    def __init__(
        self,
        in_channels: int = 1,
        out_features: int = 10,
        *,
        width: int = 64,
        max_depth: int = 10,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **stack_options: Any,
    ) -> None:
        width = _checks.integer("width", width)
        stack = AdaptiveDepthConv2d(width, max_depth, device=device, dtype=dtype, **stack_options)
        super().__init__(in_channels, out_features, stack)
