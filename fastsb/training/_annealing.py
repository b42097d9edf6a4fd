"""What changes over a run besides the learning rate: the weight of the KL, and the temperature."""

import torch
from torch import Tensor, nn

from fastsb.nn._gated import find_gated
from fastsb.training._settings import Settings


class Annealing:
    """Each value is a tensor that `set` overwrites, so a compiled or captured step sees it."""

    def __init__(self, model: nn.Module, settings: Settings, rows: int) -> None:
        self._settings, self._rows, self._layers = settings, rows, find_gated(model)
        self._contests = [layer for layer in self._layers if layer.competitors > 1]
        self._own_weights = [layer.winner_kl_weight for layer in self._contests]
        self._winner_kl: list[Tensor] = []
        self.warmth: Tensor | None = None  # the share of the KL's weight that is in force
        if settings.kl_warmup:
            self.warmth = torch.ones((), device=next(model.parameters()).device)

    def set(self, progress: float) -> None:
        """`progress` is the share of the steps that are done."""
        settings = self._settings
        warmth = settings.warmth(progress)
        if self.warmth is not None:
            self.warmth.fill_(warmth)
        for layer in self._layers if settings.temperature else ():
            layer.temperature = settings.temperature_at(progress)
        # Each sample's backward pass adds the term, and the loss is a mean over the samples.
        weight = settings.kl_weight * warmth / (self._rows * settings.num_samples)
        for layer in self._contests:
            layer.winner_kl_weight = weight

    def observe(self) -> None:
        """Notes the winners' KL of the step just taken."""
        if self._contests:
            self._winner_kl.append(torch.stack([layer.winner_kl for layer in self._contests]))

    def take_winner_kl(self) -> list[float]:
        """Its mean since the last call, alone in a list; nothing for a model with no contests."""
        seen, self._winner_kl = self._winner_kl, []
        return [float(torch.stack(seen).sum()) / len(seen)] if seen else []

    def finish(self) -> None:
        """Leaves the last temperature, and the layers' own winner weights."""
        self.set(1.0)
        for layer, weight in zip(self._contests, self._own_weights, strict=True):
            layer.winner_kl_weight = weight
