"""Likelihoods of logits: one class for each row, or any number of labels."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb import _checks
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
from fastsb.training._probabilities import are_class_probabilities, returns_probabilities

_LOG_TEMPERATURES = math.log(0.05), math.log(20)
# Without a prior, a few held-out rows that are all right would ask for certainty.
_PRIOR_PRECISION = 4.0
_LOG_TEMPERATURE_TOLERANCE = 3e-4  # A loss in float32 cannot tell nearer values apart.


class _Tempered(TensorLikelihood):
    """The buffer `log_temperature` is None at a temperature of 1, and so no part of the state."""

    _optional_state = ("log_temperature",)
    _mixture_type: ClassVar[type[CategoricalMixture | BernoulliMixture]]

    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__()
        self.temperature = temperature

    @property
    def temperature(self) -> float:
        """Divides the logits in `predictive`, and not in training."""
        log = getattr(self, "log_temperature", None)
        return 1.0 if log is None else math.exp(float(log))

    @temperature.setter
    def temperature(self, value: float) -> None:
        log = math.log(_checks.positive("temperature", value))
        self.register_buffer("log_temperature", torch.tensor(log, device="cpu") if log else None)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        log = state_dict.get(f"{prefix}log_temperature")
        self.register_buffer("log_temperature", None if log is None else log.new_zeros(()))
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _takes_logits(self) -> bool:
        """A `log_prob` of the user's may be written for probabilities."""
        return self.log_prob.__module__ == __name__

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

    def predictive(self, draws: Tensor, log_weights: Tensor | None = None) -> Any:
        """Averages the samples' probabilities, never their logits."""
        return self._mixture_type._of_mixed(self._mix(draws, log_weights))

    def _mix(self, draws: Tensor, log_weights: Tensor | None) -> MixedClasses:
        self._check_logits(logits := self._checked(draws, log_weights))
        logits, temperature = float32_in_autocast(logits), self.temperature
        logits = logits if temperature == 1 else logits / temperature
        return self._mixture_type._mix(logits, log_weights)

    def _reduce(self, sampled: SampledRows, log_weights: Tensor | None) -> Callable[[], object]:
        if not keeps_method(self, _Tempered, "predictive"):
            return super()._reduce(sampled, log_weights)
        mixed = mix_parts(sampled, self._mix, log_weights)
        return lambda: self._mixture_type._of_mixed(mixed)

    @torch.no_grad()
    def calibrate(self, draws: Tensor, y: Any) -> None:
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
        """The logarithm has a normal prior around 0, with this precision."""
        from scipy.optimize import minimize_scalar

        score = self._mixture_type._scorer(draws, y)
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

    def _best_log_spread(self, draws: Tensor, y: Tensor) -> Tensor:
        log = self._best_log_temperature(at_least_float32(draws), y, _PRIOR_PRECISION)
        return torch.tensor(log, dtype=torch.float64, device="cpu")

    def _set_log_spread(self, value: Tensor) -> None:
        self.temperature = math.exp(float(value))


class CategoricalLikelihood(_Tempered):
    """Classes numbered from 0, with the model's outputs (B, classes) as their logits.

    Args:
        temperature: Divides the logits of predictions. `calibrate` fits it.

    Examples:
        >>> likelihood, net = fastsb.training.CategoricalLikelihood(), fastsb.models.MLP(8, 3)
        >>> fastsb.training.predict(net, likelihood, torch.randn(10, 8)).entropy().shape
        torch.Size([10])
    """

    _mixture_type = CategoricalMixture

    def _targets(self, name: str, y: Any, draws: Tensor) -> Tensor:
        y, classes = as_tensor(name, y).to(draws.device), self._checked(draws).shape[2]
        y = y[:, 0] if y.shape[1:] == (1,) else y
        _checks.shape(name, y, "(rows,)", (len(y),))
        labels = y.long()
        wrong = (labels != y) | (labels < 0) | (labels >= classes)
        if bool(wrong.any()):
            row = int(wrong.nonzero()[0])
            raise ValueError(
                f"{name} must hold class numbers from 0 to {classes - 1}, got {y[row].item()} in "
                f"row {row}; give the model one output for each class"
            )
        return labels

    def log_prob(self, outputs: Tensor, y: Tensor) -> Tensor:
        return -F.cross_entropy(outputs, y, reduction="none")

    def forward(self, draws: Tensor, y: Tensor) -> Tensor:
        draws = self._checked(draws)
        _checks.tensor("y", y)
        _checks.shape("y", y, "(rows,)", (draws.shape[1],))
        if not keeps_method(self, CategoricalLikelihood, "log_prob"):
            return super().forward(draws, y)
        return F.cross_entropy(draws.flatten(0, 1), y.expand(len(draws), -1).flatten())

    def _row_errors(self, draws: Tensor, y: Tensor) -> Tensor:
        """The Brier score. One confident mistake would outweigh all other rows' log losses."""
        return (at_least_float32(draws).softmax(2).mean(0) - F.one_hot(y, draws.shape[2])).square()

    def _as_fused(self) -> FusedLikelihood:
        return FusedLikelihood("categorical")


class BernoulliLikelihood(_Tempered):
    """Multi-label targets (B, labels) from 0 to 1, with the model's outputs as their logits. One
    label may be (B,).

    Args:
        temperature: Divides the logits of predictions. `calibrate` fits it.

    Examples:
        >>> likelihood, net = fastsb.training.BernoulliLikelihood(), fastsb.models.MLP(8, 3)
        >>> fastsb.training.predict(net, likelihood, torch.randn(10, 8)).probs.shape
        torch.Size([10, 3])
    """

    _mixture_type = BernoulliMixture

    def _targets(self, name: str, y: Any, draws: Tensor) -> Tensor:
        y = as_tensor(name, y).to(float32_in_autocast(self._checked(draws)))
        y = y[:, None] if y.dim() == 1 else y
        _checks.shape(name, y, "(rows, the model's outputs)", (len(y), draws.shape[2]))
        if bool((wrong := ~((y >= 0) & (y <= 1))).any()):
            row, label = wrong.nonzero()[0].tolist()
            raise ValueError(
                f"{name} must hold values from 0 to 1, got {y[row, label].item()} in row {row}; "
                "give each label a column, or use CategoricalLikelihood for class numbers"
            )
        return y

    def log_prob(self, outputs: Tensor, y: Tensor) -> Tensor:
        y = (y[:, None] if y.dim() == 1 else y).to(outputs.dtype)
        return -F.binary_cross_entropy_with_logits(outputs, y, reduction="none")

    def _row_errors(self, draws: Tensor, y: Tensor) -> Tensor:
        return (at_least_float32(draws).sigmoid().mean(0) - y).square()

    def _as_fused(self) -> FusedLikelihood:
        return FusedLikelihood("bernoulli")
