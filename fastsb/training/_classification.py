"""Likelihoods of logits: one class for each row, token or pixel, or any number of labels."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb import _checks
from fastsb._types import Option, Predictive
from fastsb.functional import at_least_float32
from fastsb.nn import Inputs, SampledRows, keeps_method
from fastsb.training._class_mixture import (
    BernoulliMixture,
    CategoricalMixture,
    MixedClasses,
    mix_parts,
)
from fastsb.training._data import as_tensor
from fastsb.training._likelihood import FusedLikelihood, TensorLikelihood, float32_in_autocast
from fastsb.training._positions import IGNORED, as_rows, class_axis, row_means, shaped_like_outputs
from fastsb.training._probabilities import are_class_probabilities, returns_probabilities

_LOG_TEMPERATURES = math.log(0.05), math.log(20)
# Without a prior, a few held-out rows that are all right would ask for certainty.
_PRIOR_PRECISION = 4.0
_LOG_TEMPERATURE_TOLERANCE = 3e-4  # A loss in float32 cannot tell nearer values apart.


class _Tempered(TensorLikelihood):
    """A likelihood with a temperature.

    At 1, the buffer `log_temperature` is None, and so is left out of the state_dict.
    """

    _optional_state = ("log_temperature",)
    _error_name = "error"
    _mixture_type: ClassVar[type[CategoricalMixture | BernoulliMixture]]

    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__()
        self.temperature = temperature

    @property
    def temperature(self) -> float:
        """Return the temperature, which divides the logits in `predictive` but not in training."""
        log = getattr(self, "log_temperature", None)
        return 1.0 if log is None else math.exp(float(log))

    @temperature.setter
    def temperature(self, value: float) -> None:
        log = math.log(_checks.positive("temperature", value))
        self.register_buffer("log_temperature", torch.tensor(log, device="cpu") if log else None)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *others: Option
    ) -> None:
        log = state_dict.get(f"{prefix}log_temperature")
        self.register_buffer("log_temperature", None if log is None else log.new_zeros(()))
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _takes_logits(self) -> bool:
        """Return whether the model's outputs must be logits.

        A `log_prob` of the user's may be written for probabilities.
        """
        return self.log_prob.__module__ == __name__

    def _logits(self, outputs: Tensor) -> Tensor:
        """Return draws (S, B, ...) with the classes or the labels on their last axis."""
        return outputs

    def _refuse_probabilities(self) -> NoReturn:
        raise ValueError(
            f"{type(self).__name__} needs logits, and the model returns probabilities; remove its "
            "final softmax or sigmoid. Its other layers keep their weights and their meaning"
        )

    def _check_model(self, model: nn.Module, x: Inputs, draws: Tensor) -> None:
        if self._takes_logits() and returns_probabilities(model, x, self._checked(draws)[0]):
            self._refuse_probabilities()

    def _check_logits(self, draws: Tensor) -> None:
        if self._takes_logits() and are_class_probabilities(draws[0]):
            self._refuse_probabilities()

    def predictive(self, draws: Tensor, log_weights: Tensor | None = None) -> Predictive:
        """Return the mixture of the samples.

        It averages their probabilities, and never their logits.
        """
        return self._mixture_type._of_mixed(self._mix(draws, log_weights))

    def _mix(self, draws: Tensor, log_weights: Tensor | None) -> MixedClasses:
        self._check_logits(logits := self._logits(self._checked(draws, log_weights)))
        logits, temperature = float32_in_autocast(logits), self.temperature
        logits = logits if temperature == 1 else logits / temperature
        return self._mixture_type._mix(logits, log_weights)

    def _reduce(self, sampled: SampledRows, log_weights: Tensor | None) -> Callable[[], object]:
        if not keeps_method(self, _Tempered, "predictive"):
            return super()._reduce(sampled, log_weights)
        mixed = mix_parts(sampled, self._mix, log_weights)
        return lambda: self._mixture_type._of_mixed(mixed)

    @torch.no_grad()
    def calibrate(self, draws: Tensor, y: Inputs) -> None:
        """Temperature scaling: sets the `temperature`, from 0.05 to 20, that best explains
        held-out `y`, given `fastsb.sample` of those rows.

        Examples:
            >>> likelihood, net = fastsb.training.CategoricalLikelihood(), fastsb.models.MLP(8, 3)
            >>> x_val, y_val = torch.randn(50, 8), torch.randint(3, (50,))
            >>> likelihood.calibrate(fastsb.sample(net, x_val, 32), y_val)
        """
        self._check_logits(self._checked(draws))
        self.temperature = math.exp(self._best_log_temperature(*self._held_out(draws, y), 0.0))

    def _best_log_temperature(self, draws: Tensor, y: Tensor, precision: float) -> float:
        """Return the best log temperature, under a normal prior around 0 with this precision."""
        from scipy.optimize import minimize_scalar

        score = self._mixture_type._scorer(*as_rows(self._logits(draws), y))
        best = minimize_scalar(
            lambda log: 0.5 * precision * log**2 - float(score(math.exp(log))),
            bounds=_LOG_TEMPERATURES,
            options={"xatol": _LOG_TEMPERATURE_TOLERANCE},
        )
        return float(best.x)

    def _log_spread(self) -> Tensor | None:
        log = math.log(self.temperature)
        return (
            torch.tensor(log, dtype=torch.float64, device="cpu") if self._takes_logits() else None
        )

    def _joined(self, draws: Sequence[Tensor], y: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return super()._joined([*map(self._logits, draws)], y)

    def _best_log_spread(self, draws: Tensor, y: Tensor) -> Tensor:
        log = self._best_log_temperature(at_least_float32(draws), y, _PRIOR_PRECISION)
        return torch.tensor(log, dtype=torch.float64, device="cpu")

    def _set_log_spread(self, value: Tensor) -> None:
        self.temperature = math.exp(float(value))


class CategoricalLikelihood(_Tempered):
    """Classes numbered from 0, with the model's outputs (B, classes) as their logits.

    The outputs may also be (B, tokens, classes) with labels (B, tokens), or (B, classes, H, W) with
    labels (B, H, W). A row's log-likelihood is then the sum over its positions, without those
    whose label is -100. Each label belongs to the output at its own position, so shift a language
    model's labels yourself. Predictions have the classes on their last axis.

    Args:
        temperature: Divides the logits of predictions. `calibrate` fits it.
        class_dim: The axis of the classes in the model's outputs, if it is not as above. `fit` sets
            it if the labels fit no other.

    Examples:
        >>> likelihood, net = fastsb.training.CategoricalLikelihood(), fastsb.models.MLP(8, 3)
        >>> fastsb.training.predict(net, likelihood, torch.randn(10, 8)).entropy().shape
        torch.Size([10])
    """

    _mixture_type = CategoricalMixture
    _stored_arguments = "temperature class_dim"
    class_dim: int | None = None

    def __init__(self, temperature: float = 1.0, *, class_dim: int | None = None) -> None:
        super().__init__(temperature)
        if class_dim is not None:
            if class_dim not in (1, -1):
                raise ValueError(f"class_dim must be 1, -1 or None, got {class_dim!r}")
            self.class_dim = class_dim

    def _logits(self, outputs: Tensor) -> Tensor:
        if outputs.dim() == 3:
            return outputs
        return outputs.movedim(class_axis(outputs.dim() - 1, self.class_dim), -1)

    def _adapt(self, draws: Tensor, y: Inputs) -> None:
        shape, positions = self._checked(draws).shape[2:], tuple(np.shape(y))[1:]
        if self.class_dim is None and self._logits(draws).shape[2:-1] != positions:
            for class_dim, others in ((1, shape[1:]), (-1, shape[:-1])):
                if len(shape) > 1 and others == positions:
                    self.class_dim = class_dim

    def _targets(self, name: str, y: Inputs, draws: Tensor) -> Tensor:
        logits = self._logits(self._checked(draws))
        y, classes = as_tensor(name, y).to(draws.device), logits.shape[-1]
        y = y.squeeze(1) if y.dim() == logits.dim() - 1 and y.shape[1] == 1 else y
        if y.dim() != logits.dim() - 2:  # The lengths may differ from batch to batch.
            meaning = "(rows,)" if logits.dim() == 3 else "(rows, the outputs' positions)"
            _checks.shape(name, y, meaning, (len(y), *logits.shape[2:-1]))
        labels = y.long()
        wrong = (labels != y) | (labels < 0) | (labels >= classes)
        if bool((wrong := wrong & (labels != IGNORED) if y.dim() > 1 else wrong).any()):
            where = tuple(wrong.nonzero()[0].tolist())
            raise ValueError(
                f"{name} must hold class numbers from 0 to {classes - 1}, got {y[where].item()} in "
                f"row {where[0]}; give the model one output for each class"
            )
        return labels

    def log_prob(self, outputs: Tensor, y: Tensor) -> Tensor:
        logits = self._logits(outputs[None])[0]
        if logits.dim() == 2:
            return -F.cross_entropy(logits, y, reduction="none")
        return -F.cross_entropy(logits.flatten(0, -2), y.flatten(), reduction="none").view(y.shape)

    def forward(self, draws: Tensor, y: Tensor) -> Tensor:
        logits = self._logits(draws := self._checked(draws))
        _checks.tensor("y", y)
        meaning = "(rows,)" if logits.dim() == 3 else "(rows, the outputs' positions)"
        _checks.shape("y", y, meaning, tuple(logits.shape[1:-1]))
        if not keeps_method(self, CategoricalLikelihood, "log_prob"):
            return super().forward(draws, y)
        labels = y.expand(len(logits), *y.shape).flatten()
        if logits.dim() == 3:
            return F.cross_entropy(logits.flatten(0, 1), labels)
        total = F.cross_entropy(logits.flatten(0, -2), labels, reduction="sum")
        return total / (len(logits) * len(y))

    def _row_errors(self, draws: Tensor, y: Tensor) -> Tensor:
        """Return each row's Brier score.

        With the log loss, one confident mistake would outweigh all the other rows.
        """
        probabilities = at_least_float32(self._logits(draws)).softmax(-1).mean(0)
        if y.dim() == 1:
            return (probabilities - F.one_hot(y, probabilities.shape[-1])).square()
        true_probability = probabilities.gather(-1, y.clamp(min=0)[..., None])[..., 0]
        return row_means(probabilities.square().sum(-1) - 2 * true_probability + 1, y != IGNORED)

    def _prediction_errors(self, draws: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        logits, counts = at_least_float32(self._logits(self._checked(draws))[0]), y != IGNORED
        _checks.shape("y", y, "(rows, the outputs' positions)", tuple(logits.shape[:-1]))
        best, guess = logits.log_softmax(-1).max(-1)
        return (guess != y)[counts].float(), best[counts].exp()

    def _as_fused(self) -> FusedLikelihood:
        return FusedLikelihood("categorical")


class BernoulliLikelihood(_Tempered):
    """Multi-label targets (B, labels) from 0 to 1, with the model's outputs as their logits. One
    label may be (B,).

    The outputs may have any further axes, for tokens or pixels, and the targets then have the same
    shape. Among those, a target of -100 does not count.

    Args:
        temperature: Divides the logits of predictions. `calibrate` fits it.

    Examples:
        >>> likelihood, net = fastsb.training.BernoulliLikelihood(), fastsb.models.MLP(8, 3)
        >>> fastsb.training.predict(net, likelihood, torch.randn(10, 8)).probs.shape
        torch.Size([10, 3])
    """

    _mixture_type = BernoulliMixture
    _stored_arguments = "temperature"

    def _targets(self, name: str, y: Inputs, draws: Tensor) -> Tensor:
        y = as_tensor(name, y).to(float32_in_autocast(draws := self._checked(draws)))
        y = shaped_like_outputs(name, y, draws.shape[2:])
        wrong = ~((y >= 0) & (y <= 1))
        if bool((wrong := wrong & (y != IGNORED) if y.dim() > 2 else wrong).any()):
            where = tuple(wrong.nonzero()[0].tolist())
            raise ValueError(
                f"{name} must hold values from 0 to 1, got {y[where].item()} in row {where[0]}; "
                "give each label a column, or use CategoricalLikelihood for class numbers"
            )
        return y

    def log_prob(self, outputs: Tensor, y: Tensor) -> Tensor:
        y = shaped_like_outputs("y", y, outputs.shape[1:], exactly=True).to(outputs.dtype)
        if y.dim() == 2:
            return -F.binary_cross_entropy_with_logits(outputs, y, reduction="none")
        losses = F.binary_cross_entropy_with_logits(outputs, y.clamp(min=0), reduction="none")
        return torch.where(y == IGNORED, 0, -losses)

    def _row_errors(self, draws: Tensor, y: Tensor) -> Tensor:
        errors = (at_least_float32(draws).sigmoid().mean(0) - y).square()
        return errors if y.dim() == 2 else row_means(errors, y != IGNORED)

    def _prediction_errors(self, draws: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        logits = at_least_float32(self._checked(draws)[0])
        counts = shaped_like_outputs("y", y, logits.shape[1:], exactly=True) != IGNORED
        return torch.where(logits > 0, 1 - y, y)[counts], logits[counts].abs().sigmoid()

    def _as_fused(self) -> FusedLikelihood:
        return FusedLikelihood("bernoulli")
