"""Lets held-out rows choose between some dropout and none. See docs/how-it-works/depth.md."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from fastsb.nn import standard_error
from fastsb.training._scoring import Score

# If the errors on new and on known rows are closer than this, no dropout is tried.
_LEAST_ERROR_RATIO = 1.5
_DROPOUT_PER_GAP, _LEAST_DROPOUT, _MOST_DROPOUT = 2.0, 0.2, 0.5
# Dropout may be behind by this many standard errors, as it also makes the samples more diverse.
_ALLOWED_STANDARD_ERRORS = 0.5
_CLEAR_GAIN, _CLEAR_MAJORITY = 1.5, 2.5  # These thresholds are in standard errors too.


def candidate_keep_rate(held_out: Score, trained_on: Score, log_optimism: float) -> float:
    """Return the rate worth trying. It falls as the error on new rows exceeds that on known ones.

    Dropout adds an error in proportion to the signal, so the gap is measured against the signal.
    """
    log_errors = held_out.log_error + log_optimism, trained_on.log_error
    if log_errors[0] - log_errors[1] < math.log(_LEAST_ERROR_RATIO):
        return 1.0
    new, known = (math.exp(min(log - held_out.log_chance_error, 0.0)) for log in log_errors)
    return round(1 - min(_LEAST_DROPOUT + _DROPOUT_PER_GAP * (new - known), _MOST_DROPOUT), 2)


def _favour_dropout(gains: Tensor) -> bool:
    """Return whether the rows' gains speak for dropout.

    A few large errors can make the mean a tie although dropout harms most of the rows.
    """
    if gains.mean() > _CLEAR_GAIN * standard_error(gains):
        return True
    is_mostly_worse = gains.sign().sum() < -_CLEAR_MAJORITY * math.sqrt(len(gains))
    return bool(
        gains.mean() > -_ALLOWED_STANDARD_ERRORS * standard_error(gains) and not is_mostly_worse
    )


@dataclass
class DropoutProbe:
    """The network trains for a while with a keep rate, and then for as long without dropout.

    Attributes:
        keep_rate: That rate. With 1 there is no probe.
        ends: The numbers of the run's steps after which each half is done.
        errors: The held-out errors after the first half, until the second is done.
    """

    keep_rate: float = 1.0
    ends: list[int] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)

    def observe(self, errors: Tensor, steps: int) -> float:
        """Take the held-out errors at one of the `ends`, and return the rate to go on with."""
        if steps == self.ends[0]:
            self.errors = errors.tolist()
            return 1.0
        with_dropout, self.errors = errors.new_tensor(self.errors), []
        # A resumed run may hold out other rows, if no seed fixes the order of its loader.
        if len(with_dropout) != len(errors):
            return 1.0
        return self.keep_rate if _favour_dropout(errors - with_dropout) else 1.0
