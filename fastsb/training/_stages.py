"""The two-stage training of deep SB-LWTA networks."""

import hashlib
import os
from pathlib import Path
from typing import Any

from torch import nn

from fastsb import _checks
from fastsb.nn import set_gates
from fastsb.training._likelihood import Likelihood
from fastsb.training._loop import fit
from fastsb.training._run import History

_LONGEST_NAME = 255  # bytes


def _ungated(checkpoint: Path) -> Path:
    """A name too long for the suffix gives way to its hash."""
    name = os.fsencode(checkpoint.name)
    if len(name) + len(".ungated") <= _LONGEST_NAME:
        return Path(f"{checkpoint}.ungated")
    return checkpoint.with_name(f"{hashlib.sha256(name).hexdigest()}.ungated")


def fit_in_two_stages(
    model: nn.Module,
    likelihood: Likelihood,
    x: Any,
    y: Any = None,
    *,
    epochs: tuple[int, int],
    temperature: tuple[float, float] = (1.0, 0.5),
    checkpoint: str | os.PathLike[str] | None = None,
    **options: Any,
) -> tuple[History, History]:
    """Trains with the gates off, then fine-tunes with them on, at the last temperature.

    `epochs` has a number for each stage, and the other options go to both calls of `fit`. The first
    stage's checkpoint is beside `checkpoint`, with ".ungated" added to its name.
    """
    if not isinstance(epochs, tuple | list) or len(epochs) != 2:
        raise TypeError(f"epochs must be a pair, one number for each stage; got {epochs!r}")
    _checks.module("model", model)
    first, second = (_checks.integer("epochs", count) for count in epochs)
    start, end = _checks.positive_pair("temperature", temperature)
    path = None if checkpoint is None else _ungated(Path(checkpoint))
    modes = {module: module.training for module in model.modules()}

    def stage(*, gates: bool, **own: Any) -> History:
        set_gates(model, gates)
        for module, training in modes.items():  # the first stage leaves all in eval()
            module.training = training
        return fit(model, likelihood, x, y, **own, **options)

    ungated = stage(gates=False, epochs=first, temperature=(start, end), checkpoint=path)
    return ungated, stage(gates=True, epochs=second, temperature=(end, end), checkpoint=checkpoint)
