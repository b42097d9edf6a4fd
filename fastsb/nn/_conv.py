"""The convolutional masked residual layer, and the stack of them that infers its depth."""

import torch
from torch import Tensor

from fastsb import _checks
from fastsb.nn._adaptive import STICK_ARGUMENTS, PackedStack
from fastsb.nn._residual import UNIT_ARGUMENTS, ResidualLayers
from fastsb.nn._stick_breaking import PriorLike, Sticks, SticksLike, make_sticks


def _odd_size(size: int | tuple[int, int]) -> int:
    if isinstance(size, tuple | list) and len(size) == 2 and size[0] == size[1]:
        size = size[0]
    size = _checks.integer("kernel_size", size)
    if size % 2 == 0:
        raise ValueError(f"kernel_size must be odd, so that images keep their size; got {size}")
    return size


class _MaskedResidualConv(ResidualLayers):
    """The base class of the layers whose filters slide along `_dims` axes."""

    _stored_arguments = f"channels kernel_size {UNIT_ARGUMENTS}"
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
    """The base class of the layers whose filters slide along `_dims` axes."""

    _stored_arguments = f"channels kernel_size mask_input {STICK_ARGUMENTS} {UNIT_ARGUMENTS}"
    _dims: int

    def __init__(
        self,
        channels: int,
        max_depth: int = 10,
        *,
        kernel_size: int = 3,
        prior: PriorLike = (1.1, 2.0),
        temperature: float = 0.5,
        start: tuple[float, float] = (8.0, 1.0),
        start_depth: int = 2,
        max_keep_rate: float = 1.0,
        sticks: SticksLike = Sticks,
        initialisation: str = "near_identity",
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
        sticks = make_sticks(
            sticks,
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
            initialisation=initialisation,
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
    """`MaskedResidualConv2d` for signals (B, M, T), with the same arguments.

    Examples:
        >>> fastsb.nn.MaskedResidualConv1d(16)(torch.randn(8, 16, 100), torch.ones(16)).shape
        torch.Size([8, 16, 100])
    """

    _dims = 1


class MaskedResidualConv2d(_MaskedResidualConv):
    """layer(h, mask) = BatchNorm(LeakyReLU(Conv2d(h))) * mask + h, with only the live filters.

    `h` is (B, M, H, W) or (S, B, M, H, W), and `mask` is as in `MaskedResidualLinear`.

    Args:
        channels: M, of the input and the output.
        kernel_size: Odd. The stride is 1, and images are padded to keep their size.
        bias, norm, cutoff, negative_slope, activation, layer_norm: As in `MaskedResidualLinear`.

    Examples:
        >>> fastsb.nn.MaskedResidualConv2d(16)(torch.randn(8, 16, 7, 7), torch.ones(16)).shape
        torch.Size([8, 16, 7, 7])
    """

    _dims = 2


class AdaptiveDepthConv1d(_AdaptiveDepthConv):
    """`AdaptiveDepthConv2d` for signals (..., M, T), with the same arguments.

    Examples:
        >>> stack = fastsb.nn.AdaptiveDepthConv1d(16, kernel_size=5)
        >>> stack(torch.randn(8, 16, 100), num_samples=4).shape
        torch.Size([4, 8, 16, 100])
    """

    _dims = 1


class AdaptiveDepthConv2d(_AdaptiveDepthConv):
    """`AdaptiveDepthMLP` for images (..., M, H, W), contiguous or channels-last.

    Each layer is a convolution, and a mask drops a whole channel. Arguments that are not listed
    here are those of `AdaptiveDepthMLP`.

    Args:
        channels: M, of the input, every layer and the output.
        kernel_size: Odd. The stride is 1, and images are padded to keep their size.
        temperature: By default the authors' for images. A lower one leaves fewer channels live,
            and so runs faster.

    Examples:
        >>> fastsb.nn.AdaptiveDepthConv2d(16)(torch.randn(8, 16, 7, 7), num_samples=4).shape
        torch.Size([4, 8, 16, 7, 7])
    """

    _dims = 2
