"""The schedules of SB-LWTA layers and of a converted model's gates, over a run's progress."""

from torch import nn

from fastsb import _checks
from fastsb.nn._gated import GatedLayer
from fastsb.nn._variational import ScheduledModule, find_variational


def warmed_up(progress: float, warmup: float) -> float:
    """The share of the KL's weight in force. It is never zero, so every step has the same graph."""
    return min(max(progress / warmup, 1e-9), 1.0) if warmup else 1.0


def annealed(progress: float, temperature: tuple[float, float]) -> float:
    start, end = temperature
    return start * (end / start) ** progress


class GateSchedule:
    """What `fit` does for gates, in a loop of one's own."""

    def __init__(
        self,
        model: nn.Module,
        *,
        rows: int,
        kl_weight: float,
        kl_warmup: float,
        temperature: tuple[float, float] | None,
    ) -> None:
        self._rows, self._weight = rows, _checks.number("kl_weight", kl_weight, 0.0)
        self._warmup = _checks.share_of_run("kl_warmup", kl_warmup)
        if temperature is not None:
            temperature = _checks.positive_pair("temperature", temperature)
        self._temperature = temperature
        self._layers = find_variational(model, GatedLayer)
        self._scheduled = find_variational(model, ScheduledModule)

    def __bool__(self) -> bool:
        return bool(self._layers or self._scheduled)

    def set(self, progress: float) -> None:
        weight = self._weight * warmed_up(progress, self._warmup)
        for layer in self._layers:
            layer._scale_kl(weight)
            layer.winner_kl_weight = weight / self._rows
            if self._temperature:
                layer.temperature = annealed(progress, self._temperature)
        for module in self._scheduled:
            module.set_progress(progress)
