"""Estimates the spread that suits a finished network, from rows that it had not yet trained on.

A spread is a noise scale or a temperature, and all the values here are its logarithms. See
docs/how-it-works/depth.md.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

Logs = float | list[float]  # There is one for each output, if the likelihood has that many.


def _tensor(logs: Logs) -> Tensor:
    return torch.tensor(logs, dtype=torch.float64, device="cpu")


@dataclass
class SpreadEstimate:
    """The state of the estimate of the spread.

    It holds plain numbers, so that a checkpoint can store them.

    Attributes:
        earlier: The spread that an earlier fit had left, if any.
        optimism: By this much the held-out rows understated that spread at the start of this fit.
            The earlier fit ended on all its rows, and so may have overfitted them.
        held_out, trained_on: The spreads of the two kinds of rows when the held-out ones joined.
    """

    earlier: Logs | None = None
    optimism: Logs = 0.0
    held_out: Logs | None = None
    trained_on: Logs | None = None

    @classmethod
    def after_earlier_fit(cls, earlier: Tensor, held_out: Tensor) -> Self:
        return cls(earlier.tolist(), (earlier - held_out).clamp(min=0).tolist())

    def of_new_rows(self, held_out: Tensor) -> Tensor:
        """Return the spread of new rows, given that of the held-out ones.

        Further training can only wear the optimism down. Nor is it charged beyond the earlier
        spread, which was honest, and which a worse network would show in the held-out rows.
        """
        if self.earlier is None:
            return held_out
        return held_out.maximum(_tensor(self.earlier).minimum(held_out + _tensor(self.optimism)))

    def observe(self, held_out: Tensor, trained_on: Tensor | None) -> None:
        self.held_out = self.of_new_rows(held_out).tolist()
        self.trained_on = None if trained_on is None else trained_on.tolist()

    def at_end(self, trained_on: Tensor | None) -> Tensor:
        """Return the spread of the finished network, given that of the same training rows now.

        The last steps change the error on the training rows. New rows share in that change as far
        as the two errors had agreed before, which is not at all for a network that overfits.
        """
        assert self.held_out is not None
        held_out = _tensor(self.held_out)
        if trained_on is None or self.trained_on is None:
            return held_out
        before = _tensor(self.trained_on)
        agreement = (4 * (before - held_out)).exp().clamp(max=1)
        return held_out + agreement * (trained_on - before)
