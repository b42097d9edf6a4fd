"""The convolutional masked residual layer, and the stack of them that infers its depth."""

import torch
from torch import Tensor

from fastsb import _checks
from fastsb.nn._adaptive import PackedStack
from fastsb.nn._residual import ResidualLayers
from fastsb.nn._stick_breaking import Sticks


def _odd_size(size: int | tuple[int, int]) -> int:
    if isinstance(size, tuple | list) and len(size) == 2 and size[0] == size[1]:
        size = size[0]
    size = _checks.integer("kernel_size", size)
    if size % 2 == 0:
        raise ValueError(f"kernel_size must be odd, so that images keep their size; got {size}")
    return size


class _MaskedResidualConv(ResidualLayers):
    """Its filters slide along `_dims` axes."""

    _dims: int

    def __init__(
        self,
        channels: int,
        kernel_size: int = 3,
        *,
        bias: bool = True,
        norm: bool = True,
        cutoff: float | None = 1e-4,
        negative_slope: float = 0.01,
        activation: str = "leaky_relu",
        layer_norm: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        channels, size = _checks.integer("channels", channels), _odd_size(kernel_size)
        super().__init__(
            channels,
            kernel=(size,) * self._dims,
            bias=bias,
            norm=norm,
            cutoff=cutoff,
            negative_slope=negative_slope,
            activation=activation,
            layer_norm=layer_norm,
            device=device,
            dtype=dtype,
        )
        self.channels, self.kernel_size = channels, size

    def forward(self, h: Tensor, mask: Tensor) -> Tensor:
        return self._run_layers(h, mask)

    def extra_repr(self) -> str:
        return f"channels={self.channels}, kernel_size={self.kernel_size}, {super().extra_repr()}"


class _AdaptiveDepthConv(PackedStack):
    """Its filters slide along `_dims` axes."""

    _dims: int

    def __init__(
        self,
        channels: int,
        max_depth: int = 10,
        *,
        kernel_size: int = 3,
        prior: tuple[float, float] = (1.1, 2.0),
        temperature: float = 0.5,
        start: tuple[float, float] = (8.0, 1.0),
        start_depth: int = 2,
        max_keep_rate: float = 1.0,
        mask_input: bool = False,
        bias: bool = True,
        norm: bool = True,
        cutoff: float | None = 1e-4,
        negative_slope: float = 0.01,
        activation: str = "leaky_relu",
        layer_norm: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        channels, size = _checks.integer("channels", channels), _odd_size(kernel_size)
        sticks = Sticks(
            channels,
            max_depth,
            prior=prior,
            temperature=temperature,
            start=start,
            start_depth=start_depth,
            max_keep_rate=max_keep_rate,
            device=device,
            dtype=dtype,
        )
        super().__init__(
            sticks,
            mask_input=mask_input,
            kernel=(size,) * self._dims,
            bias=bias,
            norm=norm,
            cutoff=cutoff,
            negative_slope=negative_slope,
            activation=activation,
            layer_norm=layer_norm,
        )
        self.channels, self.kernel_size = channels, size

    def extra_repr(self) -> str:
        return (
            f"channels={self.channels}, max_depth={self.max_depth}, "
            f"kernel_size={self.kernel_size}, {super().extra_repr()}"
        )


class MaskedResidualConv1d(_MaskedResidualConv):
    """`MaskedResidualConv2d` for signals (B, M, T).

    >>> MaskedResidualConv1d(16)(torch.randn(8, 16, 100), torch.ones(16))  # (8, 16, 100)
    """

    _dims = 1


class MaskedResidualConv2d(_MaskedResidualConv):
    """layer(h, mask) = BatchNorm(LeakyReLU(Conv2d(h))) * mask + h, with only the live filters.

    See `fastsb.functional.masked_residual_conv2d` for the shapes and the options.
    """

    _dims = 2


class AdaptiveDepthConv1d(_AdaptiveDepthConv):
    """`AdaptiveDepthConv2d` for signals (..., M, T), which keep their length.

    >>> AdaptiveDepthConv1d(16, kernel_size=5)(torch.randn(8, 16, 100), 4)  # (4, 8, 16, 100)
    """

    _dims = 1


class AdaptiveDepthConv2d(_AdaptiveDepthConv):
    """`AdaptiveDepthMLP` for images: each layer is a convolution, and a mask drops a whole channel.

    `kernel_size` is odd, and images keep their size. The other arguments are those of
    `AdaptiveDepthMLP`, with the temperature that the authors use on images.
    """

    _dims = 2
