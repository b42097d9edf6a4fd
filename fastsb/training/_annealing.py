"""What changes over a run besides the learning rate: the weight of the KL, and the temperature."""

import torch
from torch import Tensor, nn

from fastsb.nn import AnnealedModule, find_variational
from fastsb.training._settings import Settings


class Annealing:
    """A compiled or captured step sees each value that `set` gives."""

    def __init__(self, model: nn.Module, settings: Settings, rows: int) -> None:
        self._settings, self._rows = settings, rows
        self._layers = find_variational(model, AnnealedModule)
        self._competing = [layer for layer in self._layers if layer._competes]
        self._own_weights = [layer.winner_kl_weight for layer in self._competing]
        self._winner_kl: list[Tensor] = []
        # The share of the KL's weight that is in force. Only a CUDA graph needs it as a tensor.
        device = next(model.parameters()).device
        on_gpu = settings.kl_warmup and device.type == "cuda"
        self.kl_scale: Tensor | float = torch.ones((), device=device) if on_gpu else 1.0

    def set(self, progress: float) -> None:
        """`progress` is the share of the steps that are done."""
        settings = self._settings
        scale, old = settings.kl_scale(progress), self.kl_scale
        self.kl_scale = old.fill_(scale) if isinstance(old, Tensor) else scale
        for layer in self._layers if settings.temperature else ():
            layer.temperature = settings.temperature_at(progress)
        # Each sample's backward pass adds the term, and the loss is a mean over the samples.
        weight = settings.kl_weight * scale / (self._rows * settings.num_samples)
        for layer in self._competing:
            layer.winner_kl_weight = weight

    def observe(self) -> None:
        """Notes the winners' KL of the step just taken."""
        if self._competing:
            self._winner_kl.append(torch.stack([layer.winner_kl for layer in self._competing]))

    def take_winner_kl(self) -> list[float]:
        """Its mean since the last call, alone in a list; nothing if no layer competes."""
        seen, self._winner_kl = self._winner_kl, []
        return [float(torch.stack(seen).sum()) / len(seen)] if seen else []

    def finish(self) -> None:
        """Leaves the last temperature, and the layers' own winner weights."""
        self.set(1.0)
        for layer, weight in zip(self._competing, self._own_weights, strict=True):
            layer.winner_kl_weight = weight
