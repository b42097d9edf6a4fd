"""The layer of the compression baselines, which prune whole units and filters."""

from collections.abc import Iterator
from types import MappingProxyType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastsb.functional as SF
from fastsb import _checks
from fastsb._types import Option
from fastsb.models.baselines._scales import SCALES, Scales, noise
from fastsb.nn import (
    POSTERIOR_LR,
    START_LOG_STD,
    BatchNormalised,
    GatedLayer,
    Prunable,
    VariationalModule,
    scaled_layers,
    uses_expectations,
)

# This keeps the square root's gradient finite where the inputs are all zero.
_LEAST_VARIANCE = 1e-12


class ScaledLayer(VariationalModule, BatchNormalised, Prunable):
    """A dense or convolutional layer whose weights have `shape`, with ReLU if `relu`.

    Each row of a batch draws a scale for each input of a dense layer, or for each output map of a
    convolution, after its batch norm if there is one. The two BC methods have Gaussian weights with
    prior N(0, 1), under the local reparameterisation; VIBNet's weights are point estimates.
    """

    log_std: Tensor | None
    gain: Tensor
    running_mean: Tensor
    running_var: Tensor
    stride = dilation = 1
    # Each method has a weight on its KL term that suits it, so SB-LWTA's is not taken over.
    _fit_defaults = MappingProxyType(
        {name: GatedLayer._fit_defaults[name] for name in ("num_samples", "lr")}
    )

    def __init__(
        self,
        method: str,
        shape: tuple[int, ...],
        relu: bool,
        *,
        padding: int = 0,
        norm: bool = False,
        **factory_options: Option,
    ) -> None:
        super().__init__()
        _checks.floating_dtype(factory_options.get("dtype"))
        self.method, self.padding = method, padding
        self.relu, self.norm = _checks.boolean("relu", relu), _checks.boolean("norm", norm)

        def parameter(*size: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(size, **factory_options))

        self.weight, self.bias = parameter(*shape), parameter(shape[0])
        self.register_parameter("log_std", None if method == "vibnet" else parameter(*shape))
        self.register_parameter("gain", parameter(shape[0]) if norm else None)
        for name in ("running_mean", "running_var"):
            self.register_buffer(name, torch.empty(shape[0], **factory_options) if norm else None)
        self.scales: Scales = SCALES[method](shape[1 if len(shape) == 2 else 0], **factory_options)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.normal_(0, self.weight[0].numel() ** -0.5)
        starts = {"log_std": START_LOG_STD, "gain": 1, "running_var": 1}
        for name in ("bias", "log_std", "gain", "running_mean", "running_var"):
            if (value := getattr(self, name)) is not None:
                value.fill_(starts.get(name, 0))
        self.scales.reset_parameters()

    def lr_multipliers(self) -> dict[Tensor, float]:
        return {} if self.log_std is None else {self.weight: 1.0, self.log_std: POSTERIOR_LR}

    def kl(self, weight: float) -> Tensor:
        """Return the weights' KL. The scales are a module that adds its own term."""
        if self.log_std is None:
            return self.weight.new_zeros(())
        return weight * SF.gated_weights_kl(self.weight, self.log_std)

    def expected_scales(self, threshold: float | None = None) -> Tensor:
        scales: Scales = self.scales
        least = scales.threshold if threshold is None else threshold
        return torch.where(scales.scores() < least, 0, scales.moments()[0])

    def weight_variance(self) -> Tensor | None:
        """Return the variance of z w, which is Var z E[w²] + Var w E[z]². Under a batch norm the
        scale ends in the norm's gain, so it is divided out here.
        """
        if self.log_std is None:
            return None
        mean, variance = self.scales.moments()
        if self.weight.dim() == 4:
            mean, variance = mean[:, None, None, None], variance[:, None, None, None]
        weight_variance = (2 * self.log_std).exp()
        product = (
            variance * (weight_variance + self.weight.square()) + weight_variance * mean.square()
        )
        return product / mean.square().clamp(min=_LEAST_VARIANCE) if self.norm else product

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if weight.dim() == 2:
            return F.linear(x, weight, bias)
        return F.conv2d(x, weight, bias, padding=self.padding)

    def forward(self, x: Tensor) -> Tensor:
        _checks.alike("x", x, "the layer", self.weight)
        exact, dense = uses_expectations(self, None), self.weight.dim() == 2
        z = self.expected_scales() if exact else self.scales.draw(len(x))
        x = x * z if dense else x
        h = self._product(x, self.weight, None if self.norm else self.bias)
        if self.log_std is not None and not exact:
            variance = self._product(x.square(), (2 * self.log_std).exp(), None)
            # Images are channels-last, and torch vectorises its draws only for contiguous tensors.
            epsilon = noise(h, *h.movedim(1, -1).shape).movedim(-1, 1)
            h = torch.addcmul(h, (variance + _LEAST_VARIANCE).sqrt(), epsilon)
        if self.norm:
            stats = self.running_mean, self.running_var
            h = F.batch_norm(h, *stats, self.gain, self.bias, self._takes_batch_statistics)
        h = h if dense else h * z[..., None, None]
        return h.relu() if self.relu else h

    def _unit_scores(self) -> Tensor:
        return F.pad(self.scales.scores(), (1, 0))  # A threshold of zero drops no unit.

    def _plain_layers(self, threshold: float | None) -> Iterator[nn.Module]:
        return scaled_layers(
            self, self.expected_scales(threshold), self.bias, self.weight_variance(), 1
        )

    def extra_repr(self) -> str:
        shape = " x ".join(map(str, self.weight.shape))
        return f"{self.method}, {shape}, relu={self.relu}, norm={self.norm}"
