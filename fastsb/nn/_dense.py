"""The dense masked residual layer, and the stack of them that infers its depth."""

import torch
from torch import Tensor

from fastsb import _checks
from fastsb.kernels.network import Stack
from fastsb.nn._adaptive import STICK_ARGUMENTS, PackedStack
from fastsb.nn._residual import UNIT_ARGUMENTS, ResidualLayers
from fastsb.nn._stick_breaking import PriorLike, Sticks, SticksLike, make_sticks


class MaskedResidualLinear(ResidualLayers):
    """layer(h, mask) = BatchNorm(LeakyReLU(W h + b)) * mask + h, computing only the live units.

    `h` is (B, M) or (S, B, M), and `mask` is (M,), (S, 1, M) or (S, B, M). In eval(), a unit that
    was never live in training adds nothing.

    Args:
        features: M, of the input and the output.
        bias: Whether to learn one.
        norm, cutoff, negative_slope, activation, layer_norm: As in
            `fastsb.functional.masked_residual_stack`.

    Examples:
        >>> masks = torch.rand(5, 1, 16).round()  # for five samples
        >>> fastsb.nn.MaskedResidualLinear(16)(torch.randn(8, 16), masks).shape
        torch.Size([5, 8, 16])
    """

    _stored_arguments = f"features {UNIT_ARGUMENTS}"

    def __init__(
        self,
        features: int,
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
        features = _checks.integer("features", features)
        super().__init__(
            features,
            bias=bias,
            norm=norm,
            cutoff=cutoff,
            negative_slope=negative_slope,
            activation=activation,
            layer_norm=layer_norm,
            device=device,
            dtype=dtype,
        )
        self.features = features

    def forward(self, h: Tensor, mask: Tensor) -> Tensor:
        return self._run_layers(h, mask)

    def extra_repr(self) -> str:
        return f"features={self.features}, {super().extra_repr()}"


class AdaptiveDepthMLP(PackedStack):
    """A stack of masked residual layers that infers its depth and dropout (K C et al. 2021).

    In a loop of your own, add `fastsb.kl_loss` to the loss and step a `fastsb.DepthScheduler`. The
    cost follows the inferred depth, not `max_depth`.

    Args:
        features: The width M of the input, every layer and the output.
        max_depth: The truncation K.
        prior: (α, β) of the sticks' Beta prior. A larger α / β favours deeper networks. Each may
            be a number, or a sequence or a tensor (K,) with a value for each stick.
        temperature: Of the Concrete masks in training.
        start: (a, b) at which the first `start_depth` sticks start; the rest start at the prior.
        start_depth: See `start`. Neither matters to `fit` or a `DepthScheduler`, which search.
        max_keep_rate: Multiplies every keep rate, so that sampled networks differ even where the
            sticks are sure of a layer. 0.5 with `mask_input=True` gives an ensemble's uncertainty.
        sticks: `Sticks`, `SoftplusSticks` or a subclass of your own. It is built with the arguments
            above. An instance is used as it is, with its own prior and temperature.
        initialisation: "near_identity" has He's weights and a batch-norm gain of 0.1, so that new
            layers change little. "he" and "torch" have a gain of 1, with He's or torch's weights.
        mask_input: The authors' form: the first stick masks the input, which counts as a layer, so
            there are `max_depth - 1` residual layers.
        bias, norm, cutoff, negative_slope, activation, layer_norm: As in
            `fastsb.functional.masked_residual_stack`. A transformer's kind of block is
            `activation="gelu", layer_norm=True, norm=False`.

    Examples:
        >>> stack, x = fastsb.nn.AdaptiveDepthMLP(32), torch.randn(10, 32)
        >>> stack(x).shape  # one structure in training, the expected masks in eval()
        torch.Size([10, 32])
        >>> h = stack(x, num_samples=5)  # five structures, hard ones in eval()
        >>> stack(h, sample_dim=0).shape  # a structure for each sample of h
        torch.Size([5, 10, 32])
    """

    _stored_arguments = f"features mask_input {STICK_ARGUMENTS} {UNIT_ARGUMENTS}"

    def __init__(
        self,
        features: int,
        max_depth: int = 16,
        *,
        prior: PriorLike = (1.1, 2.0),
        temperature: float = 0.1,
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
        features = _checks.integer("features", features)
        sticks = make_sticks(
            sticks,
            features,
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
            bias=bias,
            norm=norm,
            cutoff=cutoff,
            negative_slope=negative_slope,
            activation=activation,
            layer_norm=layer_norm,
        )
        self.features = features

    def _as_operation(self, source: int, width: int) -> Stack | None:
        return self._as_stack(source, width, self.sticks._as_masks())

    def extra_repr(self) -> str:
        return f"features={self.features}, max_depth={self.max_depth}, {super().extra_repr()}"
