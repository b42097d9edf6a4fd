"""The deterministic modules that a compressed model holds, besides torch's own.

Their public home is `fastsb.compression`.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastsb.functional as SF
from fastsb._graph import is_builtin
from fastsb._types import Option
from fastsb.functional import linear, may_repay_a_kernel, pooled_conv, response_norm, sparse_linear
from fastsb.nn._block_calls import call_block

# Below this many multiplications, torch is done in the time that choosing a kernel takes.
_FEWEST_MULTIPLICATIONS = 1 << 19


def run_in_turn(layers: nn.Sequential, x: Tensor) -> Tensor:
    """Return `layers(x)`. Kernels stand in for layers that have no hooks or replaced methods."""
    if not (may_repay_a_kernel(x) and is_builtin(layers)):
        return layers(x)
    pending = [*layers]
    while pending:
        fused, count = _in_one_pass(x, pending)
        x, pending = (pending[0](x), pending[1:]) if fused is None else (fused, pending[count:])
    return x


def _in_one_pass(x: Tensor, layers: Sequence[nn.Module]) -> tuple[Tensor | None, int]:
    """Return the output of the first few layers, if one kernel computes it, and the number of those
    layers.
    """
    first, (second, third, *_) = layers[0], (*layers[1:3], None, None)
    if type(first) is nn.Linear:
        is_large = x.numel() * first.out_features >= _FEWEST_MULTIPLICATIONS
        if not (is_large and is_builtin(first) and x.shape[-1] == first.weight.shape[1]):
            return None, 1
        out = sparse_linear(x, None, first.weight, first.bias)
        return linear(x, first.weight, first.bias) if out is None else out, 1
    if (
        type(first) is Select
        and first.dim == -1
        and type(second) is nn.Linear
        and is_builtin(first)
        and is_builtin(second)
    ):
        return sparse_linear(x, first.index, second.weight, second.bias), 2
    return _convolve_and_pool(x, first, second, third), 3


def _convolve_and_pool(
    x: Tensor, conv: nn.Module, activation: nn.Module | None, pool: nn.Module | None
) -> Tensor | None:
    if type(conv) is not nn.Conv2d or type(pool) is not nn.MaxPool2d:
        return None
    if activation is None or isinstance(conv.padding, str):
        return None
    pairs = isinstance(activation, Winners) and activation.competitors == 2
    fits = (
        ((pairs and not activation.pooled and activation.dim == -3) or type(activation) is nn.ReLU)
        and (conv.stride, conv.dilation, conv.groups) == ((1, 1), (1, 1), 1)
        and conv.padding_mode == "zeros"
        and (pool.kernel_size in (2, (2, 2)) and pool.stride in (2, (2, 2)))
        and (pool.padding, pool.dilation, pool.ceil_mode) == (0, 1, False)
        and all(map(is_builtin, (conv, activation, pool)))
    )
    return pooled_conv(x, conv.weight, conv.bias, conv.padding, pairs) if fits else None


class Winners(nn.Module):
    """Keeps the largest unit of each block, and zeroes the others."""

    __module__ = "fastsb.compression"
    _stored_arguments = "competitors dim pooled"

    def __init__(self, competitors: int, dim: int, pooled: bool) -> None:
        super().__init__()
        self.competitors, self.dim, self.pooled = competitors, dim, pooled

    def forward(self, h: Tensor) -> Tensor:
        if self.competitors == 2 and not self.pooled and torch.compiler.is_exporting():
            # onnxruntime's ArgMax and Where take several times as long as a convolution.
            pairs = h.unflatten(self.dim, (-1, 2))
            a, b = pairs.split(1, self.dim)
            first = (a >= b).to(h.dtype)
            return torch.cat([a * first, b * (1 - first)], self.dim).flatten(self.dim - 1, self.dim)
        return SF.winners(h, self.competitors, dim=self.dim, pooled=self.pooled)

    def extra_repr(self) -> str:
        return f"competitors={self.competitors}{', pooled=True' * self.pooled}"


def _take(h: Tensor, dim: int, index: Tensor) -> Tensor:
    # On that axis, `gather` is several times as quick as `index_select` in onnxruntime.
    if dim == -1:
        return h.gather(-1, index.expand(*h.shape[:-1], -1))
    return h.index_select(dim, index)


class Select(nn.Module):
    """Keeps `kept` of the features, on axis `dim`."""

    __module__ = "fastsb.compression"
    _stored_arguments = "kept dim"

    index: Tensor

    def __init__(self, kept: int, dim: int) -> None:
        super().__init__()
        self.kept, self.dim = kept, dim
        self.register_buffer("index", torch.zeros(kept, dtype=torch.int64))

    def forward(self, h: Tensor) -> Tensor:
        return _take(h, self.dim, self.index)

    def extra_repr(self) -> str:
        return f"kept={self.kept}"


class ResponseNorm(nn.Module):
    """`nn.LocalResponseNorm` over the channels that are left, each at its original position."""

    __module__ = "fastsb.compression"
    _stored_arguments = "channels size alpha beta k"

    positions: Tensor

    def __init__(self, channels: int, size: int, alpha: float, beta: float, k: float) -> None:
        super().__init__()
        self.channels, self.size, self.alpha, self.beta, self.k = channels, size, alpha, beta, k
        self.register_buffer("positions", torch.arange(channels))

    def forward(self, h: Tensor) -> Tensor:
        return response_norm(h, self.positions, self)


class Scale(nn.Module):
    """Computes h * gain + shift along axis `dim`."""

    __module__ = "fastsb.compression"
    _stored_arguments = "features dim"

    def __init__(self, features: int, dim: int) -> None:
        super().__init__()
        self.features, self.dim = features, dim
        self.gain = nn.Parameter(torch.ones(features))
        self.shift = nn.Parameter(torch.zeros(features))

    def forward(self, h: Tensor) -> Tensor:
        if self.dim == -1:
            return h * self.gain + self.shift
        shape = -1, *[1] * (h.dim() - 1 - self.dim % h.dim())
        return h * self.gain.view(shape) + self.shift.view(shape)


class Spread(nn.Module):
    """Undoes a `Select`: output i is input `source[i]`, or zero where that is past the end."""

    __module__ = "fastsb.compression"
    _stored_arguments = "features dim"

    source: Tensor

    def __init__(self, features: int, dim: int) -> None:
        super().__init__()
        self.features, self.dim = features, dim
        self.register_buffer("source", torch.zeros(features, dtype=torch.int64))

    def forward(self, h: Tensor) -> Tensor:
        return _take(F.pad(h, (0, 0) * (-1 - self.dim) + (0, 1)), self.dim, self.source)


class Residual(nn.Module):
    """Computes h + branch(h)."""

    __module__ = "fastsb.compression"
    _stored_attributes = ""

    def __init__(self, branch: Sequence[nn.Module]) -> None:
        super().__init__()
        self.branch = nn.Sequential(*branch)

    def forward(self, h: Tensor) -> Tensor:
        return h + run_in_turn(self.branch, h)


class Standardise(nn.Module):
    """A layer norm along axis `dim`, without a gain or a shift."""

    __module__ = "fastsb.compression"
    _stored_arguments = "dim"

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, h: Tensor) -> Tensor:
        h = h.movedim(self.dim, -1)
        return F.layer_norm(h, h.shape[-1:]).movedim(-1, self.dim)


def _for_samples(out: Tensor, num_samples: int | None, sample_dim: int | None) -> Tensor:
    repeats = num_samples is not None and sample_dim is None
    return out.expand(num_samples, *out.shape) if repeats else out  # type: ignore[arg-type]


class PlainLayers(nn.Module):
    """Stands for one of fastsb's layers within a user's class, and takes the same call.

    A stack's `row_axes` are its last; it is 0 for any other layer.
    """

    __module__ = "fastsb.compression"
    _stored_attributes = "row_axes"

    def __init__(self, layers: Sequence[nn.Module], row_axes: int) -> None:
        super().__init__()
        self.layers, self.row_axes = nn.Sequential(*layers), row_axes

    def forward(
        self, x: Tensor, num_samples: int | None = None, *, sample_dim: int | None = None
    ) -> Tensor:
        if not self.row_axes:
            return _for_samples(self.layers(x), num_samples, sample_dim)
        out = self.layers(x.reshape(-1, *x.shape[-self.row_axes :])).reshape(x.shape)
        return _for_samples(out, num_samples, sample_dim)


class KeptBlocks(nn.Module):
    """What is left of an `AdaptiveDepth`: its first blocks, each scaled by its keep rate."""

    __module__ = "fastsb.compression"
    _stored_attributes = "rates adds_residual"

    def __init__(
        self, blocks: Sequence[nn.Module], rates: Sequence[float], adds_residual: bool
    ) -> None:
        super().__init__()
        self.blocks, self.rates, self.adds_residual = (
            nn.ModuleList(blocks),
            (*rates,),
            adds_residual,
        )

    def forward(
        self,
        x: Tensor,
        num_samples: int | None = None,
        *,
        sample_dim: int | None = None,
        **block_arguments: Option,
    ) -> Tensor:
        if sample_dim is not None:
            return torch.stack(
                [self(h, **block_arguments) for h in x.unbind(sample_dim)], sample_dim
            )
        for block, rate in zip(self.blocks, self.rates, strict=True):
            y = call_block(block, x.clone() if self.adds_residual else x, block_arguments)
            x = x + rate * (y - x if self.adds_residual else y)
        return _for_samples(x, num_samples, None)
