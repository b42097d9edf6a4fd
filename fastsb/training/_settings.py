"""The checked settings of a fit, and its schedules: learning rate, KL weight and temperature."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb.nn import AnnealedModule, ScheduledModule, annealed, find_variational, warmed_up

DEFAULT_STEPS = 3000
_SCHEDULES = ("cosine", "constant")
_OPTIONAL = ("kl_weight", "kl_warmup", "temperature", "depth_search")


@dataclass(kw_only=True)
class Settings:
    """All that a resumed run must share with the run that wrote the checkpoint."""

    epochs: int
    batch_size: int
    num_samples: int
    lr: float
    optimizer: str = "adamw"
    weight_decay: float = 0.0
    momentum: float = 0.9
    schedule: str = "constant"
    patience: int | None = None
    kl_weight: float = 1.0
    kl_warmup: float = 0.0
    temperature: tuple[float, float] | None = None
    depth_search: bool = False

    def __post_init__(self) -> None:
        self.epochs = _checks.integer("epochs", self.epochs)
        self.num_samples = _checks.integer("num_samples", self.num_samples)
        self.optimizer = _checks.choice("optimizer", self.optimizer, ("adamw", "sgd"))
        self.lr = _checks.positive("lr", self.lr)
        self.weight_decay = _checks.number("weight_decay", self.weight_decay, 0.0)
        self.momentum = _checks.number("momentum", self.momentum, 0.0, 1.0)
        self.schedule = _checks.choice("schedule", self.schedule, _SCHEDULES)
        if self.patience is not None:
            self.patience = _checks.integer("patience", self.patience)
        self.kl_weight = _checks.number("kl_weight", self.kl_weight, 0.0)
        self.kl_warmup = _checks.share_of_run("kl_warmup", self.kl_warmup)
        if self.temperature is not None:
            self.temperature = _checks.positive_pair("temperature", self.temperature)

    def stored(self) -> dict[str, Any]:
        """As a checkpoint holds them: an optional one that is not in use is left out."""
        values = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}
        return {k: v for k, v in values.items() if k not in _OPTIONAL or v != getattr(Settings, k)}

    def learning_rate(self, progress: float) -> float:
        """`progress` is the share of the steps that are done."""
        if self.schedule == "constant":
            return self.lr
        return self.lr * (1 + math.cos(math.pi * progress)) / 2


class Annealing:
    """A compiled or captured step sees each value that `set` gives."""

    def __init__(self, model: nn.Module, settings: Settings, rows: int) -> None:
        self._settings, self._rows = settings, rows
        self._layers = find_variational(model, AnnealedModule)
        for layer in self._layers:
            layer._scale_kl(None)
        self._scheduled = find_variational(model, ScheduledModule)
        self.shared_buffers = [each for module in self._scheduled for each in module.buffers()]
        share = max((module.settles_at for module in self._scheduled), default=0.0)
        # The first epoch that ends with the final structure.
        self.settled_epoch = min(math.floor(share * settings.epochs), settings.epochs - 1)
        self._competing = [layer for layer in self._layers if layer._competes]
        self._own_weights = [layer.winner_kl_weight for layer in self._competing]
        self.winner_kl_sum: Tensor | float = 0.0  # It covers the steps of this epoch.
        # The share of the KL's weight that is in force. Only a CUDA graph needs it as a tensor.
        device = next(model.parameters()).device
        on_gpu = settings.kl_warmup and device.type == "cuda"
        self.kl_scale: Tensor | float = torch.ones((), device=device) if on_gpu else 1.0

    def set(self, progress: float) -> None:
        """`progress` is the share of the steps that are done."""
        settings = self._settings
        scale, old = warmed_up(progress, settings.kl_warmup), self.kl_scale
        self.kl_scale = old.fill_(scale) if isinstance(old, Tensor) else scale
        for module in self._scheduled:
            module.set_progress(progress)
        if settings.temperature:
            for layer in self._layers:
                layer.temperature = annealed(progress, settings.temperature)
        # Each sample's backward pass adds the term, and the loss is a mean over the samples.
        weight = settings.kl_weight * scale / (self._rows * settings.num_samples)
        for layer in self._competing:
            layer.winner_kl_weight = weight

    def observe(self) -> None:
        """Notes the winners' KL of the step just taken."""
        if self._competing:
            terms = torch.stack([layer.winner_kl for layer in self._competing])
            self.winner_kl_sum = terms.sum(dtype=torch.float64) + self.winner_kl_sum

    def take_winner_kl(self, steps: int) -> list[float]:
        """Return its mean over an epoch's steps in a list, which is empty if no layer competes."""
        total, self.winner_kl_sum = self.winner_kl_sum, 0.0
        return [float(total) / steps] if self._competing else []

    def finish(self) -> None:
        """Leaves the last temperature, and the layers' own winner weights."""
        self.set(1.0)
        for layer, weight in zip(self._competing, self._own_weights, strict=True):
            layer.winner_kl_weight = weight
