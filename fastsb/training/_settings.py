"""The checked settings of a fit, and the schedule of its learning rate."""

import math
from dataclasses import asdict, dataclass

from fastsb import _checks
from fastsb._types import JsonObject

DEFAULT_STEPS = 3000
_SCHEDULES = ("cosine", "constant")
_OPTIONAL = ("kl_weight", "kl_warmup", "temperature", "depth_search", "decay_all")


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
    decay_all: bool = False

    def __post_init__(self) -> None:
        self.epochs = _checks.integer("epochs", self.epochs)
        self.num_samples = _checks.integer("num_samples", self.num_samples)
        self.optimizer = _checks.choice("optimizer", self.optimizer, ("adamw", "sgd"))
        self.lr = _checks.positive("lr", self.lr)
        self.weight_decay = _checks.number("weight_decay", self.weight_decay, 0.0)
        self.decay_all = _checks.boolean("decay_all", self.decay_all)
        self.momentum = _checks.number("momentum", self.momentum, 0.0, 1.0)
        self.schedule = _checks.choice("schedule", self.schedule, _SCHEDULES)
        if self.patience is not None:
            self.patience = _checks.integer("patience", self.patience)
        self.kl_weight = _checks.number("kl_weight", self.kl_weight, 0.0)
        self.kl_warmup = _checks.share_of_run("kl_warmup", self.kl_warmup)
        if self.temperature is not None:
            self.temperature = _checks.positive_pair("temperature", self.temperature)

    def stored(self) -> JsonObject:
        """Return the settings as a checkpoint holds them, without the optional ones that are not in
        use.
        """
        values = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}
        return {k: v for k, v in values.items() if k not in _OPTIONAL or v != getattr(Settings, k)}

    def learning_rate(self, progress: float) -> float:
        """Return the learning rate once the share `progress` of the steps is done."""
        if self.schedule == "constant":
            return self.lr
        return self.lr * (1 + math.cos(math.pi * progress)) / 2
