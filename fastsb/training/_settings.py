"""The checked settings of a fit, and the learning rate that they give each step."""

import math
from dataclasses import dataclass

from fastsb import _checks

_SCHEDULES = ("cosine", "constant")


@dataclass
class Settings:
    """All that a resumed run must share with the run that wrote the checkpoint."""

    epochs: int
    batch_size: int
    num_samples: int
    optimizer: str
    lr: float
    weight_decay: float
    momentum: float
    schedule: str
    patience: int | None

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

    def learning_rate(self, progress: float) -> float:
        """`progress` is the share of the steps that are done."""
        if self.schedule == "constant":
            return self.lr
        return self.lr * (1 + math.cos(math.pi * progress)) / 2
