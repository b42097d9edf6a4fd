"""The network without layers, to which a fit goes back if its layers only learn the noise."""

import math
from collections.abc import Callable, Mapping

from torch import Tensor

from fastsb._types import Json
from fastsb.nn import standard_error
from fastsb.training._scoring import Score

# This is a share of the error that predictions have when they are shuffled among the rows.
_NEGLIGIBLE_ERROR = 0.01
_ALLOWED_STANDARD_ERRORS = 1.0  # The layers may be behind by this many standard errors.
# The layers must be ahead by this many standard errors if there is almost nothing to gain.
_CLEAR_GAIN = 3.0


class Fallback:
    """Keeps the weights of the last moment when the network without layers had clearly improved.

    Args:
        live_weights: A function that returns the tensors of the networks that train, by name.

    Attributes:
        step: The step of that moment.
        lr_scale: The factor on the learning rate once the run has gone back, and None until then.
    """

    def __init__(self, live_weights: Callable[[], dict[str, Tensor]]) -> None:
        self._live_weights, self._weights = live_weights, dict[str, Tensor]()
        self.step, self._errors = 0, list[float]()
        self.lr_scale: float | None = None

    @property
    def is_open(self) -> bool:
        """Return whether the run can still go back."""
        return bool(self._errors)

    def weights(self) -> dict[str, Tensor]:
        """Return the copy, if there is one. Read it to save, and copy into it to resume."""
        if not self.is_open:
            self._weights = {}
        elif not self._weights:
            self._weights = {name: t.clone() for name, t in self._live_weights().items()}
        return self._weights

    def observe(self, errors: Tensor, step: int) -> None:
        """Take the held-out errors of the network without layers."""
        # A resumed run may hold out other rows, if no seed fixes the order of its loader.
        if len(self._errors) == len(errors):
            gains = errors.new_tensor(self._errors) - errors
            if gains.mean() <= standard_error(gains):
                return
        self.step, self._errors, self._weights = step, errors.tolist(), {}
        self.weights()

    def is_better_than(self, trial: Score, *, has_units: bool) -> bool:
        """Return whether the network without layers is better than the trial with them.

        A few rows may be all that a rare class has among the held-out ones. So the layers get the
        benefit of the doubt, unless a classifier without them is all but always right.

        Args:
            has_units: Whether the targets have any, so that even a small error can be improved on.
        """
        errors = trial.errors.new_tensor(self._errors)
        if len(errors) != len(trial.errors):
            return False
        gains, by_chance = errors - trial.errors, math.exp(min(trial.log_chance_error, 700))
        if not has_units and 0 <= errors.mean() < _NEGLIGIBLE_ERROR * by_chance:
            return bool(gains.mean() <= _CLEAR_GAIN * standard_error(gains))
        return bool(gains.mean() < -_ALLOWED_STANDARD_ERRORS * standard_error(gains))

    def go_back(self, steps_left: int) -> None:
        """Restore the kept weights, and lower the learning rate, since further steps of the same
        size would mostly fit the noise.
        """
        for name, value in self._live_weights().items():
            value.copy_(self.weights()[name])
        self.lr_scale = min(2 * self.step / max(steps_left, 1), 1.0)
        self.close()

    def close(self) -> None:
        self._errors, self._weights = [], {}

    def state_dict(self) -> dict[str, object]:
        return {"step": self.step, "errors": self._errors, "lr_scale": self.lr_scale}

    def load_state_dict(self, state_dict: Mapping[str, Json]) -> None:
        self.step, self._errors = state_dict["step"], state_dict["errors"]
        self.lr_scale = state_dict["lr_scale"]
