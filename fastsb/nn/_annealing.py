"""The schedule of the KL's weight, of SB-LWTA's temperatures and of a converted model's gates."""

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb.nn._variational import AnnealedModule, ScheduledModule, find_variational


class Annealing:
    """Sets a model's schedules from `progress`, the share of a run's steps that are done.

    Both `fit` and `DepthScheduler` use it. A compiled or captured step sees each new value.

    Args:
        model: Any module.
        rows: The number of training rows.
        kl_weight, kl_warmup, temperature: As in `fit`.
        samples: The number of forward passes whose losses a step averages.

    Attributes:
        layers: The model's layers that have a temperature.
        competing: Those of the layers whose units compete.
        scheduled: Its modules whose structure changes during the run.
        progress: The last value that `set` was given.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        rows: int,
        kl_weight: float,
        kl_warmup: float,
        temperature: tuple[float, float] | None,
        samples: int = 1,
    ) -> None:
        self._kl_weight = _checks.number("kl_weight", kl_weight, 0.0)
        self._warmup = _checks.share_of_run("kl_warmup", kl_warmup)
        if temperature is not None:
            temperature = _checks.positive_pair("temperature", temperature)
        self._temperatures, self._rows, self._samples = temperature, rows, samples
        self.layers = find_variational(model, AnnealedModule)
        self.scheduled = find_variational(model, ScheduledModule)
        self.competing = [layer for layer in self.layers if layer._competes]
        self._initial_winner_weights = [layer.winner_kl_weight for layer in self.competing]
        self.progress = 0.0

    def kl_weight(self, progress: float) -> float:
        """Return the factor on the KL. Its warm-up starts above zero, so that every step has the
        same graph."""
        if not self._warmup:
            return self._kl_weight
        return min(max(progress / self._warmup, 1e-9), 1.0) * self._kl_weight

    def temperature(self, progress: float) -> float | None:
        """Return the layers' temperature, or None if each keeps its own."""
        if self._temperatures is None:
            return None
        start, end = self._temperatures
        return start * (end / start) ** progress

    def set(self, progress: float) -> None:
        self.progress = progress
        for module in self.scheduled:
            module.set_progress(progress)
        if self.layers and (temperature := self.temperature(progress)):
            for layer in self.layers:
                layer.temperature = temperature
        # Each sample's backward pass adds the winners' term, and the loss is a mean over samples.
        for layer in self.competing:
            layer.winner_kl_weight = self.kl_weight(progress) / (self._rows * self._samples)

    def winner_kl(self) -> Tensor | None:
        """Return the winners' KL per row in the last step, or None if no layer competes."""
        if not self.competing:
            return None
        return torch.stack([layer.winner_kl for layer in self.competing]).sum(dtype=torch.float64)

    def finish(self) -> None:
        """Leave the layers at the last temperature, with the winners' weights that they had."""
        self.set(1.0)
        for layer, weight in zip(self.competing, self._initial_winner_weights, strict=True):
            layer.winner_kl_weight = weight
