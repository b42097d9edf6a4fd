"""The base class of the likelihoods, which score a model's draws against targets."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb._types import Predictive
from fastsb.functional import at_least_float32
from fastsb.nn import (
    Inputs,
    SampledRows,
    collect,
    copy_inputs,
    count_rows,
    main_output,
    map_rows,
    row_outputs,
    row_tensors,
)
from fastsb.training._data import as_tensor, as_tree, check_finite
from fastsb.training._positions import as_rows
from fastsb.training._predictive import Mixture


def float32_in_autocast(draws: Tensor) -> Tensor:
    """Undo autocast's half precision, which suits the model but not targets or probabilities."""
    return at_least_float32(draws) if _checks.autocasting(draws) else draws


def _samples(draws: Tensor) -> Sequence[Tensor]:
    """Split off each sample, in a form that a `log_prob` may change in place.

    One operation splits them all, since each of S indexings would have a gradient of S samples.
    """
    return [*map(torch.clone, draws.unbind())] if draws.requires_grad else draws.unbind()


class FusedLikelihood(NamedTuple):
    """A likelihood as `fastsb.functional.NetworkLoss` takes it."""

    name: str
    log_scale: Tensor | None = None
    least_log_scale: float = -math.inf


class Likelihood(nn.Module):
    """Subclass it and write `log_prob`, to `fit` with a loss of your own. Its parameters are
    trained with the model's.

    Examples:
        >>> class Poisson(fastsb.training.Likelihood):
        ...     def log_prob(self, outputs, y):
        ...         return torch.distributions.Poisson(outputs[:, 0].exp()).log_prob(y)
        >>> x, counts = torch.randn(200, 8), torch.poisson(torch.ones(200))
        >>> history = fastsb.training.fit(fastsb.models.MLP(8), Poisson(), x, counts, epochs=2)
    """

    _initial_log_spread = 0.0
    _error_name = "loss"  # A report gives this name to the mean of `_prediction_errors`.

    def log_prob(self, outputs: Inputs, y: Inputs) -> Tensor:
        """Return the log-likelihood of each row, (B,), or of each of its parts, (B, ...).

        Args:
            outputs: What one sampled network returns for B rows: a tensor, a tuple or a mapping.
            y: Their targets as you gave them, with floating-point ones in the outputs' dtype.
        """
        raise NotImplementedError(f"{type(self).__name__} must define log_prob(outputs, y)")

    def forward(self, draws: Inputs, y: Inputs) -> Tensor:
        """Return the negative log-likelihood of draws (S, B, ...), averaged over samples and
        rows.
        """
        return -self._log_probs(draws, y).mean()

    def predictive(self, draws: Inputs, log_weights: Tensor | None = None) -> Predictive:
        """Return the mixture over the samples.

        They weigh equally unless they have normalised `log_weights` (S,).
        """
        return Mixture(self._select(draws), self, log_weights)

    def _reduce(self, sampled: SampledRows, log_weights: Tensor | None) -> Callable[[], object]:
        """Read the outputs, and return a function that makes their `predictive`.

        A subclass keeps no more of them than that needs. The function is called once the model has
        its mode back.
        """
        draws = collect(sampled, merged=False).components
        weights = () if log_weights is None else (log_weights,)
        return lambda: self.predictive(draws, *weights)

    def _select(self, output: Inputs) -> Inputs:
        """Return the part of a model's output, or of its draws, that this scores."""
        return row_outputs(output)

    def _targets(self, name: str, y: Inputs, draws: Inputs) -> Inputs:
        """Return `y` in the form that `forward` takes, checked against the outputs in some
        `draws`.
        """
        first = y[0] if isinstance(y, tuple | list) and y else None
        nested = isinstance(y, Mapping) or isinstance(first, Tensor | Mapping)
        nested = nested or (isinstance(y, tuple) and hasattr(first, "__len__"))
        like = next((t for t in row_tensors(draws) if t.is_floating_point()), torch.empty(0))
        return as_tree(name, y if nested else as_tensor(name, y), float32_in_autocast(like))

    def _adapt(self, draws: Inputs, y: Inputs) -> None:
        """Take note of the layout of the outputs, given some `draws` and unchecked targets."""

    def _prediction_errors(self, draws: Inputs, y: Inputs) -> tuple[Tensor, Tensor | None]:
        """Return an error for each prediction of one sample, and for classes its confidence."""
        return -self._log_probs(draws, y)[0], None

    def _check_model(self, model: nn.Module, x: Inputs, draws: Inputs) -> None:
        """Refuse a model whose outputs mean something else, given its `draws` on rows of `x`."""

    def _log_probs(self, draws: Inputs, y: Inputs) -> Tensor:
        """Return the log-likelihoods, with shape (S, B)."""
        draws, rows = map_rows(float32_in_autocast, self._select(draws)), count_rows(y)
        samples, by_sample = range(count_rows(draws)), {t: _samples(t) for t in row_tensors(draws)}
        # A `log_prob` of the user's may change the targets in place.
        sample_log_probs = [
            self.log_prob(map_rows(lambda t, s=s: by_sample[t][s], draws), copy_inputs(y))
            for s in samples
        ]
        _checks.floating("the result of log_prob", sample_log_probs[0])
        # Outputs (B, 1) against targets (B,) broadcast to every pair of rows.
        shapes = {t.shape[1:] for t in row_tensors(draws)} | {t.shape for t in row_tensors(y)}
        paired = (
            rows > 1
            and sample_log_probs[0].shape == (rows, rows)
            and {(rows, 1), (rows,)} <= shapes
        )
        if sample_log_probs[0].shape[:1] != (rows,) or (paired and (rows, rows) not in shapes):
            raise ValueError(
                f"log_prob must return a value for each of the {rows} rows, got shape "
                f"{tuple(sample_log_probs[0].shape)}; pass reduction='none' to a loss function, "
                "and give the "
                "outputs the shape of y"
            )
        log_probs = torch.stack(sample_log_probs)
        if log_probs.dim() == 2:
            return log_probs
        return log_probs.flatten(2).sum(2)

    def _as_fused(self) -> FusedLikelihood | None:
        """Name the kernel that computes this class's `forward`, if there is one."""
        return None

    def _row_errors(self, draws: Inputs, y: Inputs) -> Tensor:
        """Return a proper score of the draws' mixture for each row, or for each of its parts.

        It must be comparable between stages of training. The default is the log loss, and the
        scores of the subclasses are distances.
        """
        return -self.predictive(draws).log_prob(y)

    def _log_mean_error(self, errors: Tensor) -> float:
        """Return the logarithm of a number that behaves as a mean squared error does."""
        return 2 * float(errors.mean())

    def _plausible_outputs(self, targets: Sequence[Inputs]) -> tuple[Tensor, Tensor] | None:
        """Return bounds on each output that are well outside the targets, if outputs have any."""
        return None

    def _has_scale_per_output(self) -> bool:
        """Return whether each output has its own scale.

        `_row_errors` are then the squared errors (B, outputs), in the targets' units.
        """
        return False

    def _log_spread(self) -> Tensor | None:
        """Return the logarithm of the noise scale or the temperature, if `fit` may set one.

        All the methods that speak of a spread use float64 tensors on the CPU.
        """
        return None

    def _log_unit(self) -> Tensor | None:
        """Return the tensor to which a change of y's units adds its logarithm, if y has units.

        The model's first outputs must then be in those units too, one for each column of y.
        """
        return None

    def _fitted_log_spread(self) -> Tensor | None:
        """Return `_log_spread` if that is no longer the constructor's."""
        spread = self._log_spread()
        is_fitted = spread is not None and (spread - self._initial_log_spread).abs().max() > 1e-2
        return spread if is_fitted else None

    def _joined(self, draws: Sequence[Tensor], y: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Join batches for `_best_log_spread`. Their numbers of tokens or pixels may differ."""
        draws, y = zip(*map(as_rows, draws, y), strict=True)
        return torch.cat(draws, 1), torch.cat(y)

    def _best_log_spread(self, draws: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    def _set_log_spread(self, value: Tensor) -> None:
        raise NotImplementedError

    def _log_margin(self, rows: int) -> float:
        """Return what to add to a spread that is uncertain, as it comes from only this many
        rows.
        """
        return 0.0


class TensorLikelihood(Likelihood):
    """A likelihood that scores a tensor (B, ..., outputs): the model's "logits", or else its
    first.
    """

    def _select(self, output: Inputs) -> Tensor:
        return main_output(output)

    def _log_mean_error(self, errors: Tensor) -> float:
        return math.log(max(float(errors.mean()), sys.float_info.min))

    def _checked(self, draws: Inputs, log_weights: Tensor | None = None) -> Tensor:
        draws = self._select(draws)
        _checks.floating("draws", draws)
        if draws.dim() < 3:
            raise ValueError(
                f"draws must have shape (samples, rows, outputs), got {tuple(draws.shape)}; the "
                "model must return (rows, outputs) for each sample, or else subclass Likelihood"
            )
        if log_weights is not None:
            _checks.floating("log_weights", log_weights)
            _checks.shape("log_weights", log_weights, "(samples,)", (len(draws),))
        return draws

    def _held_out(self, draws: Tensor, y: Inputs) -> tuple[Tensor, Tensor]:
        """Return the checked arguments of `calibrate`."""
        draws = check_finite("draws", at_least_float32(self._checked(draws)))
        y = self._targets("y", y, draws)
        _checks.shape("y", y, "(rows, ...)", (draws.shape[1], *y.shape[1:]))
        _checks.integer("the number of held-out rows", len(y), 2)
        return draws, y
