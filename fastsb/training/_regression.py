"""Gaussian likelihoods: with one scale, one for each output, or one that the model predicts."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb import _checks
from fastsb.functional import at_least_float32, gaussian_nll
from fastsb.nn import Inputs, SampledRows, collect, keeps_method, row_outputs, row_tensors
from fastsb.training._data import as_tensor, check_finite
from fastsb.training._gaussian_mixture import GaussianMixture, normal_log_prob
from fastsb.training._likelihood import FusedLikelihood, TensorLikelihood, float32_in_autocast
from fastsb.training._positions import as_rows, row_means, shaped_like_outputs

_LEAST_VARIANCE, _LEAST_SCALE = 1e-24, 1e-6
_COVERAGE, _NORMAL_QUANTILE = 0.9, 1.645
# A default fit goes this far from the likeliest scale to the covering one.
_SHARE_OF_COVERAGE = 0.8
_MOST_SCALE_STEPS, _VARIANCE_TOLERANCE = 100, 1e-5


def _as_columns(y: Tensor) -> Tensor:
    return y[:, None] if y.dim() == 1 else y


def _real_targets(name: str, y: Inputs, means: Tensor) -> Tensor:
    y = check_finite(name, as_tensor(name, y).to(float32_in_autocast(means)))
    return shaped_like_outputs(name, y, means.shape[2:])


def _without_lone_output(values: Tensor) -> Tensor:
    return values.squeeze(2) if values.dim() == 3 else values


def _best_log_scale(squares: Tensor, log_shares: Tensor, *, per_output: bool) -> Tensor:
    """Return the most likely log scale, given the squared errors (S, B, T) of a mixture.

    The component that explains a row is latent, so the variance is a fixed point of EM. Newton's
    method finds its logarithm in a few steps, each at most twice as long as EM's own.
    """
    axes = (0,) if per_output else (0, 1)
    variance = squares.mean(0).mean(axes).clamp(min=_LEAST_VARIANCE)
    for _ in range(_MOST_SCALE_STEPS):
        weighted = (squares * (-0.5 / variance)).add_(log_shares).softmax(0).mul_(squares)
        expected = weighted.sum(0)
        spread = (weighted.mul_(squares).sum(0) - expected.square()).mean(axes)
        after_em = expected.mean(axes).clamp(min=_LEAST_VARIANCE)
        slope = (spread / (2 * variance * after_em)).clamp(0, 0.5)
        factor = (after_em / variance) ** (1 / (1 - slope))
        variance = (variance * factor).clamp(min=_LEAST_VARIANCE)
        if not (factor - 1).abs().max() > _VARIANCE_TOLERANCE:
            break
    return 0.5 * variance.log()


def _covering_log_scale(errors: Tensor, scales: Tensor, *, per_output: bool) -> Tensor:
    """Return the log factor on `scales` with which 90% intervals cover 90% of errors (S, B, T)."""
    needed = (errors.mean(0) / _NORMAL_QUANTILE).square() - errors.var(0, correction=0)
    factors = (needed / scales.square().mean(0)).cpu().numpy()
    variance = np.quantile(factors, _COVERAGE, axis=0 if per_output else None, method="weibull")
    return 0.5 * torch.as_tensor(variance).clamp(min=_LEAST_VARIANCE).log()


class _Gaussian(TensorLikelihood):
    """A likelihood whose predictions are a `GaussianMixture`."""

    _error_name = "RMSE"

    def _prediction_errors(self, draws: Tensor, y: Tensor) -> tuple[Tensor, None]:
        means = self._components(self._checked(draws))[0][0]
        _checks.shape("y", y, "the outputs' shape", (*means.shape, *[1] * (means.dim() == 1)))
        return (means.view(y.shape) - y).double().square(), None

    def _components(self, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Return the means and the scale of checked draws, as `GaussianMixture` takes them."""
        raise NotImplementedError

    def predictive(self, draws: Tensor, log_weights: Tensor | None = None) -> GaussianMixture:
        """Return the mixture over the samples.

        They weigh equally unless they have normalised `log_weights` (S,).
        """
        return GaussianMixture(*self._components(self._checked(draws, log_weights)), log_weights)

    def _log_margin(self, rows: int) -> float:
        """Return the margin for a spread that comes from few rows.

        The first term widens a 90% interval about as Student's t does. The second is for a handful
        of rows, which flatter the network that was chosen on them.
        """
        return min(0.75 / rows + 20 / rows**2, 0.7)

    @torch.no_grad()
    def calibrate(self, draws: Tensor, y: Inputs) -> None:
        """Set the noise that best explains held-out `y`, given `fastsb.sample` of those rows."""
        self._set_log_spread(self._likeliest(*self._errors_and_scales(*self._held_out(draws, y))))

    def _errors_and_scales(self, draws: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the errors (S, B, T) in float64, and the scales that the spread multiplies."""
        raise NotImplementedError

    def _likeliest(self, errors: Tensor, scales: Tensor) -> Tensor:
        per_output = self._has_scale_per_output()
        return _best_log_scale((errors / scales) ** 2, -scales.log(), per_output=per_output).cpu()

    def _best_log_spread(self, draws: Tensor, y: Tensor) -> Tensor:
        """Return a spread between the likeliest and the one whose 90% intervals are right.

        The two agree for Gaussian errors. With heavy tails the first makes intervals too wide, and
        the second makes the largest errors far too unlikely.
        """
        parts = self._errors_and_scales(draws, y)
        likeliest = self._likeliest(*parts)
        covering = _covering_log_scale(*parts, per_output=self._has_scale_per_output())
        return likeliest + _SHARE_OF_COVERAGE * (covering - likeliest).clamp(min=-1)

    def _reduce(self, sampled: SampledRows, log_weights: Tensor | None) -> Callable[[], object]:
        if log_weights is not None or not keeps_method(self, _Gaussian, "predictive"):
            return super()._reduce(sampled, log_weights)
        draws = collect(sampled, merged=True)
        means, scale = self._components(self._checked(draws.components))
        return lambda: GaussianMixture._of_distinct(draws._replace(components=means), scale)


class GaussianLikelihood(_Gaussian):
    """Gaussian noise with a learned scale.

    A scale learned on the training rows gives poor intervals. So a default `fit` ends with the
    scale of its held-out rows, and `calibrate` refits it on yours.

    The model's outputs are (B, outputs), or have further axes for tokens or pixels. The targets
    have the same shape.

    Args:
        scale: Its value at the start.
        outputs: The number of the model's outputs, on their last axis, to give each a scale of
            its own.

    Examples:
        >>> likelihood, x = fastsb.training.GaussianLikelihood(outputs=2), torch.randn(200, 8)
        >>> net = fastsb.models.MLP(8, 2)
        >>> history = fastsb.training.fit(net, likelihood, x, x[:, :2], epochs=2)
    """

    _stored_arguments = "outputs"

    def __init__(self, scale: float = 1.0, *, outputs: int | None = None) -> None:
        super().__init__()
        shape = () if outputs is None else (_checks.integer("outputs", outputs),)
        self._initial_log_spread = math.log(_checks.positive("scale", scale))
        self.log_scale = nn.Parameter(torch.full(shape, self._initial_log_spread))

    @property
    def outputs(self) -> int | None:
        return len(self.log_scale) if self.log_scale.dim() else None

    def _checked(self, draws: Inputs, log_weights: Tensor | None = None) -> Tensor:
        draws = super()._checked(draws, log_weights)
        if self.outputs not in (None, draws.shape[-1]):
            raise ValueError(
                f"the model must have the likelihood's {self.outputs} outputs, got "
                f"{draws.shape[-1]}; pass outputs={draws.shape[-1]}"
            )
        return draws

    def _targets(self, name: str, y: Inputs, draws: Tensor) -> Tensor:
        return _real_targets(name, y, self._checked(draws))

    def log_prob(self, outputs: Tensor, y: Tensor) -> Tensor:
        return normal_log_prob((_as_columns(y) - outputs) / self.log_scale.exp(), self.log_scale)

    def forward(self, draws: Tensor, y: Tensor) -> Tensor:
        draws, log_scale = self._checked(draws), self.log_scale
        _checks.floating("y", y)
        y = _as_columns(y)
        _checks.shape("y", y, "(rows, outputs)", tuple(draws.shape[1:]))
        _checks.same_device("y", y, "draws", draws)
        _checks.same_device("the likelihood", log_scale, "draws", draws)
        if log_scale.dim() or y.dim() > 2 or not keeps_method(self, GaussianLikelihood, "log_prob"):
            return super().forward(draws, y)
        return gaussian_nll(draws, y, log_scale)

    def _row_errors(self, draws: Tensor, y: Tensor) -> Tensor:
        errors = (at_least_float32(draws).mean(0) - y).square()
        return errors if y.dim() == 2 else errors.flatten(1, -2).mean(1)

    def _plausible_outputs(self, targets: Sequence[Tensor]) -> tuple[Tensor, Tensor] | None:
        if targets[0].dim() > 2:
            return None
        least, most = torch.cat([*targets]).aminmax(dim=0)
        margin = torch.where(most > least, (most - least) / 2, math.inf)
        return least - margin, most + margin

    def _has_scale_per_output(self) -> bool:
        return self.outputs is not None

    def _log_spread(self) -> Tensor | None:
        is_ours = self.log_scale.requires_grad and keeps_method(
            self, GaussianLikelihood, "log_prob"
        )
        return self.log_scale.detach().cpu().double() if is_ours else None

    def _log_unit(self) -> Tensor | None:
        is_ours = all(keeps_method(self, GaussianLikelihood, n) for n in ("log_prob", "forward"))
        return self.log_scale if is_ours else None

    def _errors_and_scales(self, draws: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        errors = (at_least_float32(draws) - y).double().flatten(1, -2)
        return errors, errors.new_ones(1, 1, 1)

    def _set_log_spread(self, value: Tensor) -> None:
        self.log_scale.detach().copy_(value)

    def _as_fused(self) -> FusedLikelihood:
        return FusedLikelihood("gaussian", self.log_scale)

    def _components(self, draws: Tensor) -> tuple[Tensor, Tensor]:
        draws = float32_in_autocast(draws)
        return _without_lone_output(draws), self.log_scale.detach().exp().to(draws)


class HeteroscedasticLikelihood(_Gaussian):
    """Gaussian noise whose scale depends on the input.

    For T targets the model returns (B, 2 T): the means, and then values whose softplus is the
    scale. Or it returns those two as a pair of tensors (B, T). Scales learned on the training rows
    are too small, so a default `fit` multiplies them by the factor that suits its held-out rows.
    `calibrate` refits that on yours.

    Examples:
        >>> likelihood, x = fastsb.training.HeteroscedasticLikelihood(), torch.randn(200, 8)
        >>> history = fastsb.training.fit(fastsb.models.MLP(8, 2), likelihood, x, x[:, 0], epochs=2)
    """

    log_factor: Tensor
    _stored_arguments = ""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("log_factor", torch.zeros(()))

    def _select(self, output: Inputs) -> Tensor:
        parts = row_tensors(row_outputs(output))
        if len(parts) == 2 and parts[0].shape == parts[1].shape:
            return torch.cat(parts, -1)
        return super()._select(output)

    def _as_fused(self) -> FusedLikelihood:
        return FusedLikelihood("heteroscedastic")

    def _means_and_scales(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        if outputs.shape[-1] % 2:
            raise ValueError(
                f"the model must have two outputs for each target, got {outputs.shape[-1]}; give "
                "it the means, and then as many for the scales"
            )
        means, raw = float32_in_autocast(outputs).chunk(2, -1)
        return means, F.softplus(raw) + _LEAST_SCALE

    def _targets(self, name: str, y: Inputs, draws: Tensor) -> Tensor:
        means, _ = self._means_and_scales(self._checked(draws))
        return _real_targets(name, y, means)

    def log_prob(self, outputs: Tensor, y: Tensor) -> Tensor:
        means, scales = self._means_and_scales(outputs)
        _checks.shape("y", y := _as_columns(y), "(rows, targets)", tuple(means.shape))
        return normal_log_prob((y - means) / scales, scales.log())

    def _row_errors(self, draws: Tensor, y: Tensor) -> Tensor:
        """Return each row's CRPS. With the log loss, one row with too small a scale would outweigh
        all the others.
        """
        means, scales = self._means_and_scales(at_least_float32(draws))
        scales = (scales.square().mean(0) + means.var(0, correction=0)).sqrt()
        z = (y - means.mean(0)) / scales
        density = normal_log_prob(z, 0.0).exp()
        errors = scales * (z * torch.erf(z / math.sqrt(2)) + 2 * density - 1 / math.sqrt(math.pi))
        return errors if y.dim() == 2 else row_means(errors)

    def _components(self, draws: Tensor) -> tuple[Tensor, Tensor]:
        means, scales = self._means_and_scales(draws)
        scales = scales * self.log_factor.exp().to(scales)
        return _without_lone_output(means), _without_lone_output(scales)

    def _log_mean_error(self, errors: Tensor) -> float:
        return 2 * super()._log_mean_error(errors)

    def _log_spread(self) -> Tensor | None:
        is_ours = keeps_method(self, HeteroscedasticLikelihood, "log_prob")
        return self.log_factor.cpu().double() if is_ours else None

    def _log_unit(self) -> Tensor | None:
        return None if self._log_spread() is None else self.log_factor

    def _errors_and_scales(self, draws: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        draws, y = as_rows(draws, y)
        means, scales = self._means_and_scales(draws.double())
        return means - y, scales

    def _set_log_spread(self, value: Tensor) -> None:
        self.log_factor.copy_(value)
